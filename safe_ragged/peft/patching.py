"""Which of PEFT's wrappers become ours, and when."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

from peft.tuners import lora
from torch import nn

from ..transformers import register
from ..transformers.experts import NAME, is_experts, up_name
from .packed import as_if_dense, is_packed
from .wrapper import ParamWrapper

_Model = TypeVar("_Model", bound=nn.Module)

_BEFORE = "_implementation_before_safe_ragged"
"""The attribute that marks patched experts. It holds what `unpatch` switches back to."""


def _modules(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return list(model.modules())


def _adapts_experts(wrapper: Any) -> bool:
    base = wrapper.get_base_layer()
    return is_experts(base) and wrapper.parameter_name in (up_name(base), "down_proj")


def _why_merged(wrapper: Any) -> str | None:
    if not _adapts_experts(wrapper):
        return "it is not a matrix of experts that follow experts_implementation"
    if type(wrapper) is not lora.ParamWrapper:
        return f"its wrapper is a {type(wrapper).__name__}, and not PEFT's own"
    if "forward" in vars(wrapper):
        return "its wrapper's forward has been replaced, as accelerate's hooks do"
    return None


def _take_over_wrappers(model: nn.Module) -> None:
    messages = set()
    for wrapper in model.modules():
        if isinstance(wrapper, lora.ParamWrapper) and not isinstance(wrapper, ParamWrapper):
            if reason := _why_merged(wrapper):
                name = f"{type(wrapper.get_base_layer()).__name__}.{wrapper.parameter_name}"
                messages.add(f"PEFT still merges the adapter of {name} on each call, since {reason}")
            else:
                wrapper.__class__ = ParamWrapper
    for message in sorted(messages):
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _is_patched(model: nn.Module) -> bool:
    return any(hasattr(module, _BEFORE) for module in model.modules())


_own_inject_adapter, _own_check_merge_allowed = lora.LoraModel.inject_adapter, lora.LoraModel._check_merge_allowed


def _inject_adapter(tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Every way to add a LoRA adapter comes through here. Models that were not patched are left alone."""
    if not _is_patched(model):
        return _own_inject_adapter(tuner, model, *args, **kwargs)
    with as_if_dense(model):
        _own_inject_adapter(tuner, model, *args, **kwargs)
    _take_over_wrappers(model)


def _check_merge_allowed(tuner: Any) -> None:
    """PEFT asks first. By the time it reaches a packed layer, it has merged and dropped the adapters before that."""
    adapted = [module for module in tuner.modules() if isinstance(module, lora.LoraLayer)]
    if _is_patched(tuner) and any(map(_adapts_packed, adapted)):
        raise ValueError(
            "model: expected dense matrices to merge an adapter into, got packed ones. Save the adapter, load it onto "
            "the dequantised model, and merge it there."
        )
    _own_check_merge_allowed(tuner)


def _adapts_packed(layer: Any) -> bool:
    base = layer.get_base_layer()
    return _adapts_packed_experts(layer) if is_experts(base) else is_packed(base)


def _adapts_packed_experts(module: Any) -> bool:
    return isinstance(module, lora.ParamWrapper) and _adapts_experts(module) and is_packed(module.get_base_layer())


def patch(model: _Model) -> _Model:
    """Make the LoRA adapters on the experts' matrices run unmerged, those that are added later too. Return the model.

    It switches the experts to `experts_implementation="safe_ragged"`. Patch a model with packed experts before it gets
    an adapter, since PEFT cannot see their matrices until then. A second call changes nothing.

    Warns:
        RuntimeWarning: For each kind of parameter whose adapter PEFT goes on merging.
    """
    modules = _modules(model)
    all_experts = list(filter(is_experts, modules))
    if any(_adapts_packed_experts(module) and not isinstance(module, ParamWrapper) for module in modules):
        raise ValueError(
            "model: expected packed experts without an adapter, got some with one that PEFT made for their codes, in "
            "the codes' dtype and shape. Call patch(model) before get_peft_model or PeftModel.from_pretrained."
        )
    if not all_experts:
        message = f"{type(model).__name__} has no experts that follow experts_implementation, so patch changes nothing"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return model
    register()
    lora.LoraModel.inject_adapter, lora.LoraModel._check_merge_allowed = _inject_adapter, _check_merge_allowed
    for experts in all_experts:
        vars(experts).setdefault(_BEFORE, experts.config._experts_implementation)
    for experts in all_experts:  # in a second pass, since they share their config
        experts.config._experts_implementation = NAME
    _take_over_wrappers(model)
    return model


def unpatch(model: _Model) -> _Model:
    """Give the adapters back to PEFT, and the experts to the implementation that they had. Return the model."""
    modules = _modules(model)
    if any(_adapts_packed_experts(module) and isinstance(module, ParamWrapper) for module in modules):
        raise ValueError("model: expected no adapter on packed experts, which PEFT cannot run. Call unload() first.")
    for module in modules:
        if type(module) is ParamWrapper:
            module.__class__ = lora.ParamWrapper
        elif hasattr(module, _BEFORE):
            module.config._experts_implementation = vars(module).pop(_BEFORE)
    return model
