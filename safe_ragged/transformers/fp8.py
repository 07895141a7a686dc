"""transformers' FP8 modules: experts in FP8 or FP4, and linear layers, under either activation scheme."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8GroupedLinear, FP8Linear

from ..activations import Activation
from ..combine import combine, fill_unused
from ..matmul import ragged_matmul
from ..moe import run_experts
from ..routing import route
from ..weights import LoRA, QuantizedWeights
from ..weights.formats import E4M3_MAX
from .experts import OPTIONS, experts_of_rows, fused_name, norm_after, up_name, without_gate
from .linear import add_bias, grouped_linear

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
    return experts._apply_gate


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


def _round_static(rows: Tensor, scales: Tensor) -> Tensor:
    """`rows / scales` as e4m3, which every dtype holds exactly. The gradient goes straight through the rounding."""
    scaled = rows.float() / scales
    codes = scaled.detach().clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float()
    return (codes + (scaled - scaled.detach())).to(rows.dtype)


def _scaled_product(rows: Tensor, scales: Tensor, multiply: Any) -> Tensor:
    """`multiply(rows)` under the static scheme. The codes reach 448, so float16 borrows the range of float32."""
    scales = scales.detach().float()
    codes = _round_static(rows.float() if rows.dtype == torch.float16 else rows, scales)
    return (multiply(codes) * scales).to(rows.dtype)


def _static_forward(experts: Any, x: Tensor, expert_ids: Tensor, weights: Tensor, up: Any, down: Any) -> Tensor:
    """Each expert rounds its rows by a scale of its own, so the rows are gathered first. `up` and `down`: (w, LoRA)."""
    n_experts = up[0].shape[0]
    routing = route(expert_ids, n_experts)
    is_kept = (routing.scatter_indx >= 0)[:, None]
    row_ids = experts_of_rows(expert_ids, routing.scatter_indx, n_experts)

    def project(rows: Tensor, name: str, w: QuantizedWeights, lora: LoRA | None) -> Tensor:
        scales = getattr(experts, f"{name}_activation_scale").reshape(n_experts, 1)[row_ids]
        out = _scaled_product(rows, scales, lambda codes: ragged_matmul(codes, w, routing.metadata))
        if lora is None:
            return out
        narrow = ragged_matmul(rows, lora.a.to(rows.dtype), routing.metadata)
        return out + lora.scale * ragged_matmul(narrow, lora.b.to(rows.dtype), routing.metadata)

    pre = project(x[routing.gather_indx.clamp(min=0)], "gate_up_proj", *up)
    hidden = (experts._apply_gate if experts.has_gate else experts.act_fn)(fill_unused(pre, is_kept))
    rows, norm = project(hidden, "down_proj", *down), norm_after(experts, expert_ids, n_experts)
    return combine(rows if norm is None else norm(fill_unused(rows, is_kept)).to(x.dtype), weights, routing)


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
    if experts.activation_scheme == "static":
        if OPTIONS["batch_invariant"]:
            raise ValueError(
                "batch_invariant: expected the dynamic activation_scheme, which is fused, got the static one"
            )
        return _static_forward(experts, *routed, (w_up, lora_up), (w_down, lora_down))
    norm = norm_after(experts, top_k_index, w_up.shape[0])
    arguments = *routed, w_up, w_down, None, None, _activation(experts)
    return run_experts(*arguments, after=norm, lora_up=lora_up, lora_down=lora_down, **OPTIONS).to(hidden_states.dtype)


def _linear(module: Any, x: Tensor, n_groups: int) -> Tensor:
    """`[..., groups, in]` to `[..., groups, out]`."""
    scales = torch.atleast_2d(module.weight_scale_inv)
    scales = scales.expand(n_groups, 1, 1) if module.block_size is None else scales.unflatten(0, (n_groups, -1))
    w = _weights(module, module.weight.unflatten(0, (n_groups, -1)), scales)
    if module.activation_scheme == "static":
        return add_bias(_scaled_product(x, module.activation_scale, lambda x: grouped_linear(x, w)), module.bias)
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
