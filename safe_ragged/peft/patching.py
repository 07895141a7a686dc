"""Which of PEFT's wrappers become ours, and when."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

from peft.tuners import lora
from torch import nn

from ..transformers import register
from ..transformers.experts import NAME, is_experts
from .packed import adapts_packed
from .wrapper import ParamWrapper, adapts_experts

_Model = TypeVar("_Model", bound=nn.Module)

_BEFORE = "_implementation_before_safe_ragged"
"""The attribute that marks patched experts. It holds what `unpatch` switches back to."""


def _modules(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return list(model.modules())


def _why_merged(wrapper: lora.ParamWrapper) -> str | None:
    if not adapts_experts(wrapper):
        return "it is not a matrix of experts that follow experts_implementation"
    if type(wrapper) is not lora.ParamWrapper:
        return f"its wrapper is a {type(wrapper).__name__}, and not PEFT's own"
    if "forward" in vars(wrapper):
        return "its wrapper's forward has been replaced, as accelerate's hooks do"
    return None


def _pefts_wrappers(model: nn.Module) -> list[lora.ParamWrapper]:
    return [m for m in model.modules() if isinstance(m, lora.ParamWrapper) and not isinstance(m, ParamWrapper)]


def take_over_wrappers(model: nn.Module) -> None:
    for wrapper in _pefts_wrappers(model):
        if not _why_merged(wrapper):
            wrapper.__class__ = ParamWrapper


def warn_of_merging(model: nn.Module) -> None:
    names = {
        (f"{type(w.get_base_layer()).__name__}.{w.parameter_name}", _why_merged(w)) for w in _pefts_wrappers(model)
    }
    for name, reason in sorted(names):
        message = f"PEFT still merges the adapter of {name} on each call, since {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def is_patched(model: nn.Module) -> bool:
    return any(hasattr(module, _BEFORE) for module in model.modules())


def _adapts_packed_experts(module: nn.Module) -> bool:
    return adapts_experts(module) and adapts_packed(module)


def patch(model: _Model) -> _Model:
    """Switch a model to `experts_implementation="safe_ragged"`, with the adapters that it has already. Return it.

    A model that was loaded with that implementation needs no call. A second call changes nothing.

    Warns:
        RuntimeWarning: For each kind of parameter whose adapter PEFT goes on merging.
    """
    modules = _modules(model)
    all_experts = list(filter(is_experts, modules))
    if any(_adapts_packed_experts(module) and not isinstance(module, ParamWrapper) for module in modules):
        raise ValueError(
            "model: expected packed experts without an adapter, got some with one that PEFT made for their codes, in "
            'the codes\' dtype and shape. Load the model with experts_implementation="safe_ragged".'
        )
    if not all_experts:
        message = f"{type(model).__name__} has no experts that follow experts_implementation, so patch changes nothing"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return model
    register()
    for experts in all_experts:
        vars(experts).setdefault(_BEFORE, experts.config._experts_implementation)
    for experts in all_experts:  # in a second pass, since they share their config
        experts.config._experts_implementation = NAME
    take_over_wrappers(model)
    warn_of_merging(model)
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
