"""The expert layer as an experts implementation of transformers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .activations import Activation, ClampedSwiGLU
from .checks import FLOATS
from .moe import run_experts
from .routing import route

try:
    import transformers

    if tuple(int(part) for part in transformers.__version__.split(".")[:2]) < (5, 17):
        raise ImportError(f"found transformers {transformers.__version__}")
except ImportError as error:
    raise ImportError(f"safe_ragged.transformers needs transformers 5.17 or later: {error}") from error

from transformers import activations
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

__all__ = ["register"]

_NAME = "safe_ragged"


def _is_clamped_swiglu(apply_gate: Callable[[Any, Tensor], Tensor]) -> bool:
    """Try a gate on values both sides of its limit, since a release or a user's patch may have changed it."""
    values = torch.linspace(-9, 9, 13, dtype=torch.float64, device="cpu")
    pre = torch.cartesian_prod(values, values).view(13, 26)
    try:
        return torch.allclose(apply_gate(SimpleNamespace(alpha=1.5, limit=4.0), pre), ClampedSwiGLU(1.5, 4.0)(pre))
    except (AttributeError, RuntimeError):  # it takes more than these two constants, or has another shape
        return False


_CLAMPED_GATE = GptOssExperts._apply_gate if _is_clamped_swiglu(GptOssExperts._apply_gate) else None


def _is_modified(module: nn.Module) -> bool:
    """Whether a call may compute something other than the forward of the module's class."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    # On a GPU, recent releases of transformers load a Hub kernel for the same function in its place, and mark it so.
    return "forward" in module.__dict__ and "_kernel_repo" not in module.__dict__


def _fused_name(act_fn: Any) -> Activation | None:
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


def _interleaved_gate(act_fn: Callable[[Tensor], Tensor], pre: Tensor) -> Tensor:
    return act_fn(pre[:, 0::2]) * pre[:, 1::2]


def _activation(experts: Any) -> Activation:
    """Return a fused activation where it is the same function as the module's own, and else that function."""
    if not experts.has_gate:
        return experts.act_fn
    if "_apply_gate" not in experts.__dict__:
        apply_gate = type(experts)._apply_gate
        if apply_gate is _CLAMPED_GATE:
            return ClampedSwiGLU(experts.alpha, experts.limit)
        if apply_gate is _default_apply_gate:
            if not experts.is_concatenated:  # the default gate takes halves, whatever the class declares
                return partial(_interleaved_gate, experts.act_fn)
            return _fused_name(experts.act_fn) or experts._apply_gate
    return experts._apply_gate


def _norm(experts: Any, expert_ids: Tensor, n_experts: int) -> Callable[[Tensor], Tensor] | None:
    """Return the norm after the experts, as a function of the sorted rows."""
    if not getattr(experts, "has_post_expert_norm", False):  # declared from transformers 5.20
        return None
    if not hasattr(experts, "_apply_post_expert_norm"):  # and told each row's expert from 5.26
        return experts.post_expert_norm
    slots = route(expert_ids, n_experts).scatter_indx
    # Rows after the last kept one are never summed, but their ids must still index the norm's weights.
    row_ids = expert_ids.reshape(-1)[slots.clamp(min=0)].long().clamp(0, n_experts - 1)
    return lambda rows: experts._apply_post_expert_norm(rows, row_ids)


def _cannot_serve(experts: Any, name: str, got: str) -> TypeError:
    return TypeError(
        f'{type(experts).__name__}.{name}: experts_implementation="{_NAME}" expected a plain tensor in bfloat16, '
        f"float16 or float32, got {got}. It serves neither quantised experts nor shards that the parallel plan leaves "
        "as DTensors. Load the model dequantised, or choose another experts_implementation."
    )


def _projection(experts: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """Return a view of the weights as `[experts, in, out]`, and their bias."""
    w = getattr(experts, name)
    # A wrapper subclass reports a float dtype whatever it stores.
    if not isinstance(w, Tensor) or hasattr(type(w), "__tensor_flatten__"):
        raise _cannot_serve(experts, name, f"a {type(w).__name__}")
    if w.dtype not in FLOATS and w.dtype != torch.float64:
        raise _cannot_serve(experts, name, str(w.dtype))
    bias = getattr(experts, name + "_bias").to(w.dtype) if experts.has_bias else None
    return w if experts.is_transposed else w.mT, bias


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """`[tokens, hidden]` to the same shape and dtype. Expert parallelism's ids past the end drop their slots."""
    w_up, b_up = _projection(experts, "gate_up_proj" if experts.has_gate else "up_proj")
    w_down, b_down = _projection(experts, "down_proj")
    x = hidden_states
    # Some models keep the norm before the experts in float32.
    if x.dtype != w_up.dtype and (x.is_meta or not torch.is_autocast_enabled(x.device.type)):
        x = x.to(w_up.dtype)
    norm = _norm(experts, top_k_index, w_up.shape[0])
    out = run_experts(x, top_k_index, top_k_weights, w_up, w_down, b_up, b_down, _activation(experts), after=norm)
    return out.to(hidden_states.dtype)


def _refuse_fp8(experts: Any, *arguments: Any, **options: Any) -> Tensor:
    raise _cannot_serve(experts, "down_proj", "weights quantised to FP8 or FP4")


def register() -> None:
    """Make `experts_implementation="safe_ragged"` known to transformers. A second call changes nothing.

    >>> from transformers import AutoModelForCausalLM, MixtralConfig
    >>> register()
    >>> config = MixtralConfig(vocab_size=10, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    >>> model = AutoModelForCausalLM.from_config(config, experts_implementation="safe_ragged")
    >>> tuple(model(torch.tensor([[1, 2, 3]])).logits.shape)
    (1, 3, 10)
    """
    ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)
    # FP8 experts have a registry of their own, which would only say that the name is unknown.
    ALL_FP8_EXPERTS_FUNCTIONS.register(_NAME, _refuse_fp8)
