"""Hands a model with our experts to `safe_ragged.peft` when it gets an adapter. PEFT is not imported before then."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

from torch import nn
from transformers.integrations.peft import PeftAdapterMixin

from .experts import NAME, is_experts
from .imports import when_imported


def _has_our_quantizer(model: nn.Module) -> bool:
    quantizers = (vars(module).get("hf_quantizer") for module in model.modules())
    return any(type(quantizer).__module__.startswith("safe_ragged.") for quantizer in quantizers)


def is_ours(model: Any) -> bool:
    """Whether the model names our experts, or was loaded packed, whatever it names by now."""
    experts = filter(is_experts, model.modules())
    return any(module.config._experts_implementation == NAME for module in experts) or _has_our_quantizer(model)


def _hooks_for(model: nn.Module) -> ModuleType | None:
    if not is_ours(model):
        return None
    try:
        return importlib.import_module("safe_ragged.peft.hooks")
    except ImportError:
        if _has_our_quantizer(model):
            raise
        return None  # an older PEFT still adapts dense experts, by merging


def _hook_injection(tuners_utils: ModuleType) -> None:
    """Every loader, for every kind of adapter that changes layers, comes through `BaseTuner.inject_adapter`."""
    own = tuners_utils.BaseTuner.inject_adapter

    @functools.wraps(own)
    def inject_adapter(tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if hooks := _hooks_for(model):
            with hooks.injecting(model):
                return own(tuner, model, *args, **kwargs)
        return own(tuner, model, *args, **kwargs)

    tuners_utils.BaseTuner.inject_adapter = inject_adapter


@functools.cache
def hook_adapters() -> None:
    own = PeftAdapterMixin.load_adapter

    @functools.wraps(own)
    def load_adapter(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if hooks := _hooks_for(model):
            return hooks.load_adapter(own, model, *args, **kwargs)
        return own(model, *args, **kwargs)

    PeftAdapterMixin.load_adapter = load_adapter
    when_imported("peft.tuners.tuners_utils", _hook_injection)
