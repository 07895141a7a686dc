"""The forward pass of transformers' experts modules, with dense or packed matrices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

from .._core.checks import FLOATS
from ..activations import Activation
from ..moe import run_experts
from ..routing import route
from ..weights import LoRA, QuantizedWeights
from .clamps import clamped_gate
from .packed import packed_weights, static_scales
from .static import Step, experts_of_rows, static_experts

NAME = "safe_ragged"
# What `register` has set. Dynamo guards on it, so a compiled model follows a change.
OPTIONS: dict[str, Any] = {"batch_invariant": False}


def _is_modified(module: nn.Module) -> bool:
    """Whether a call may compute something other than the forward of the module's class."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    # On a GPU, recent releases of transformers load a Hub kernel for the same function in its place, and mark it so.
    return "forward" in module.__dict__ and "_kernel_repo" not in module.__dict__


def fused_name(act_fn: Any) -> Activation | None:
    """Name the fused activation that is `act_fn(gate) * linear`. A subclass may compute something else."""
    if not isinstance(act_fn, nn.Module):
        return "swiglu" if act_fn is nn.functional.silu else None
    if _is_modified(act_fn):
        return None
    kind = type(act_fn)
    if kind is activations.SiLUActivation or kind is nn.SiLU:
        return "swiglu"
    if kind is activations.GELUActivation:
        return "geglu"
    if kind is activations.GELUTanh or kind is activations.NewGELUActivation:
        return "geglu_tanh"
    return None


def without_gate(act_fn: Any) -> Activation:
    """The activation of experts that have no gate, by its name if it is fused."""
    return "relu2" if type(act_fn) is activations.ReLUSquaredActivation and not _is_modified(act_fn) else act_fn


def _interleaved_gate(act_fn: Callable[[Tensor], Tensor], pre: Tensor) -> Tensor:
    return act_fn(pre[:, 0::2]) * pre[:, 1::2]


def custom_gate(experts: Any) -> Activation:
    """A gate other than the default one: as a `ClampedSwiGLU` if it is that, and else as it is."""
    has_silu = fused_name(getattr(experts, "act_fn", None)) == "swiglu"
    gate = None if "_apply_gate" in experts.__dict__ else clamped_gate(experts, has_silu)
    return experts._apply_gate if gate is None else gate


def _activation(experts: Any) -> Activation:
    """Return a fused activation where it is the same function as the module's own, and else that function."""
    if not experts.has_gate:
        return without_gate(experts.act_fn)
    if "_apply_gate" in experts.__dict__ or type(experts)._apply_gate is not _default_apply_gate:
        return custom_gate(experts)
    if not experts.is_concatenated:  # the default gate takes halves, whatever the class declares
        return partial(_interleaved_gate, experts.act_fn)
    return fused_name(experts.act_fn) or experts._apply_gate


def own_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """The same function, unfused."""
    activation = _activation(experts)
    if isinstance(activation, str):
        return experts._apply_gate if experts.has_gate else experts.act_fn
    return activation


def norm_after(experts: Any, expert_ids: Tensor, n_experts: int) -> Callable[[Tensor], Tensor] | None:
    """Return the norm after the experts, as a function of the sorted rows."""
    if not getattr(experts, "has_post_expert_norm", False):  # declared from transformers 5.20
        return None
    if not hasattr(experts, "_apply_post_expert_norm"):  # and told each row's expert from 5.26
        return experts.post_expert_norm
    row_ids = experts_of_rows(expert_ids, route(expert_ids, n_experts).scatter_indx, n_experts)
    return lambda rows: experts._apply_post_expert_norm(rows, row_ids)


def _cannot_serve(experts: Any, name: str, got: str) -> TypeError:
    return TypeError(
        f'{type(experts).__name__}.{name}: experts_implementation="{NAME}" expected a plain tensor in bfloat16, '
        f"float16 or float32, got {got}. It serves no experts that another library has quantised, and no shards "
        "that the parallel plan leaves as DTensors. Load the model dequantised, or choose another "
        "experts_implementation."
    )


def is_experts(module: nn.Module) -> bool:
    """Whether it takes its forward pass from `experts_implementation`."""
    return hasattr(module, "is_concatenated")


def up_name(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def require_our_experts(experts: Any, arguments: object) -> None:
    """The hook that runs before packed experts do."""
    if (got := experts.config._experts_implementation) != NAME:
        raise ValueError(
            f'experts_implementation: expected "{NAME}", which alone reads these packed experts, got "{got}". '
            "Load the model again with that one."
        )


def _projection(experts: Any, name: str, x: Tensor) -> tuple[Tensor | QuantizedWeights, Tensor | None]:
    """Return a view of the weights as `[experts, in, out]`, and their bias."""
    w = getattr(experts, name, None)
    if w is None:
        bias = getattr(experts, name + "_bias").to(x.dtype) if experts.has_bias else None
        return packed_weights(experts, name), bias
    # A wrapper subclass reports a float dtype whatever it stores.
    if not isinstance(w, Tensor) or hasattr(type(w), "__tensor_flatten__"):
        raise _cannot_serve(experts, name, f"a {type(w).__name__}")
    if w.dtype not in FLOATS and w.dtype != torch.float64:
        raise _cannot_serve(experts, name, str(w.dtype))
    bias = getattr(experts, name + "_bias").to(w.dtype) if experts.has_bias else None
    return w if experts.is_transposed else w.mT, bias


def forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    lora_up: LoRA | None = None,
    lora_down: LoRA | None = None,
) -> Tensor:
    """`[tokens, hidden]` to the same shape and dtype. Expert parallelism's ids past the end drop their slots."""
    x = hidden_states
    w_up, b_up = _projection(experts, up_name(experts), x)
    w_down, b_down = _projection(experts, "down_proj", x)
    # Some models keep the norm before the experts in float32.
    dtype = w_up.dtype if isinstance(w_up, Tensor) else w_down.dtype if isinstance(w_down, Tensor) else x.dtype
    if x.dtype != dtype and (x.is_meta or not torch.is_autocast_enabled(x.device.type)):
        x = x.to(dtype)
        b_up, b_down = (None if bias is None else bias.to(dtype) for bias in (b_up, b_down))
    norm = norm_after(experts, top_k_index, w_up.shape[0])
    up_scales, down_scales = static_scales(experts, up_name(experts)), static_scales(experts, "down_proj")
    if up_scales is not None or down_scales is not None:
        steps = Step(w_up, b_up, up_scales, lora_up), Step(w_down, b_down, down_scales, lora_down)
        out = static_experts(x, top_k_index, top_k_weights, *steps, own_activation(experts), norm, **OPTIONS)
    else:
        arguments = x, top_k_index, top_k_weights, w_up, w_down, b_up, b_down, _activation(experts)
        out = run_experts(*arguments, after=norm, lora_up=lora_up, lora_down=lora_down, **OPTIONS)
    return out.to(hidden_states.dtype)
