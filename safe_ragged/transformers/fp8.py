"""transformers' own FP8 modules, which it builds when it quantises or shards a model, and which older pickles hold."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8GroupedLinear, FP8Linear

from ..activations import Activation
from ..moe import run_experts
from ..weights import LoRA, QuantizedWeights
from .experts import OPTIONS, custom_gate, fused_name, norm_after, own_activation, up_name, without_gate
from .linear import add_bias, grouped_linear
from .static import Step, scaled_product, static_experts

_GATE = FP8Experts._apply_gate
_GATE_OPTIONS = ("swiglu_alpha", "limit", "gate_softcap")


def _is_plain_without_options() -> bool:
    """Try the gate, since a release may have given it another option."""
    pre = torch.linspace(-99, 99, 12, device="cpu").view(2, 6)
    try:
        got = _GATE(SimpleNamespace(act_fn=torch.sin, **dict.fromkeys(_GATE_OPTIONS)), pre)
    except AttributeError:
        return False
    return torch.equal(got, pre[:, :3].sin() * pre[:, 3:])


_PLAIN_GATE = _GATE if _is_plain_without_options() else None


def _activation(experts: Any) -> Activation:
    if not experts.has_gate:
        return without_gate(experts.act_fn)
    is_known = "_apply_gate" not in experts.__dict__ and type(experts)._apply_gate is _PLAIN_GATE
    if is_known and all([getattr(experts, option, None) is None for option in _GATE_OPTIONS]):
        return fused_name(experts.act_fn) or experts._apply_gate
    return custom_gate(experts)


def _weights(module: Any, values: Tensor, scales: Tensor) -> QuantizedWeights:
    """Both are 3-D. Under the dynamic scheme, the rows' scales are powers of two where those of the weights are."""
    rounding: Any = module.activation_scheme == "dynamic"
    if rounding and scales.dtype in (torch.float8_e8m0fnu, torch.uint8):
        rounding = "e8m0"
    if values.dtype != torch.float8_e4m3fn and values.dtype.itemsize == 1:
        return QuantizedWeights.from_mxfp4(values, scales, quantize_input=rounding)
    # Without blocks, a scale serves a whole matrix, or the gate's half of it.
    block = module.block_size or (values.shape[1] // scales.shape[1], values.shape[2])
    return QuantizedWeights.from_fp8(values, scales, block=block, quantize_input=rounding)


def fp8_weights(experts: Any, name: str) -> QuantizedWeights:
    return _weights(experts, getattr(experts, name), getattr(experts, f"{name}_scale_inv"))


def check_gate_blocks(experts: Any) -> None:
    """Checkpoints quantise the gate and the linear half apart, so no block of the joined matrix may span both."""
    if experts.has_gate and experts.block_size and experts.gate_up_proj.dtype == torch.float8_e4m3fn:
        inner, height = experts.gate_up_proj.shape[1] // 2, experts.block_size[0]
        if inner % height != 0:
            raise ValueError(
                f"FP8Experts.gate_up_proj: expected an inner width that is a multiple of the block's {height} rows, "
                f"got {inner}. The scales of its two halves cannot be told apart."
            )


def fp8_forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    lora_up: LoRA | None = None,
    lora_down: LoRA | None = None,
) -> Tensor:
    """`[tokens, hidden]` to the same shape and dtype."""
    check_gate_blocks(experts)
    w_up, w_down = fp8_weights(experts, up_name(experts)), fp8_weights(experts, "down_proj")
    routed = hidden_states, top_k_index, top_k_weights
    norm = norm_after(experts, top_k_index, w_up.shape[0])
    if experts.activation_scheme == "static":
        up = Step(w_up, None, experts.gate_up_proj_activation_scale, lora_up)
        down = Step(w_down, None, experts.down_proj_activation_scale, lora_down)
        return static_experts(*routed, up, down, own_activation(experts), norm, **OPTIONS)
    arguments = *routed, w_up, w_down, None, None, _activation(experts)
    return run_experts(*arguments, after=norm, lora_up=lora_up, lora_down=lora_down, **OPTIONS).to(hidden_states.dtype)


def _linear(module: Any, x: Tensor, n_groups: int) -> Tensor:
    """`[..., groups, in]` to `[..., groups, out]`."""
    scales = torch.atleast_2d(module.weight_scale_inv)
    scales = scales.expand(n_groups, 1, 1) if module.block_size is None else scales.unflatten(0, (n_groups, -1))
    w = _weights(module, module.weight.unflatten(0, (n_groups, -1)), scales)
    if module.activation_scheme == "static":
        return add_bias(scaled_product(x, module.activation_scale, lambda x: grouped_linear(x, w)), module.bias)
    return add_bias(grouped_linear(x, w), module.bias)


class PackedFP8Linear(FP8Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.weight.element_size() > 1:  # the checkpoint left this one unquantised
            return super().forward(input)
        return _linear(self, input.unsqueeze(-2), 1).squeeze(-2)


class PackedFP8GroupedLinear(FP8GroupedLinear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.weight.element_size() > 1 else _linear(self, x, self.n_groups)


LINEARS: dict[type[nn.Module], type[nn.Module]] = {FP8Linear: PackedFP8Linear, FP8GroupedLinear: PackedFP8GroupedLinear}
