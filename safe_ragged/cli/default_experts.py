"""Makes our experts transformers' default, for `safe-ragged run`.

This is loaded by its path, amid transformers' own imports. It imports `safe_ragged` only once a model needs it.
"""

from __future__ import annotations

import copy
import functools
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_NAME = "safe_ragged"
_loading: ContextVar[type[PreTrainedModel] | None] = ContextVar(
    "the class whose from_pretrained is running", default=None
)


def _register() -> None:
    from safe_ragged.transformers import register

    register()


def _experts(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


def _names(config: PreTrainedConfig) -> set[str | None]:
    return {getattr(each, "_experts_implementation", None) for each in (config, config.get_text_config(decoder=True))}


def _will_have_experts(model_class: type[PreTrainedModel] | None, config: PreTrainedConfig) -> bool:
    """Only the model knows: some families have experts in some of their sizes, or in one of their parts."""
    from transformers.utils import ContextManagers

    if model_class is None or "expert" not in config.to_json_string(use_diff=False):
        return False
    config = copy.deepcopy(config)
    config._attn_implementation = config._experts_implementation = "eager"
    with ContextManagers(model_class.get_init_context(torch.float32, True, False, None)):  # on the meta device
        return bool(_experts(model_class(config)))


def _hook_loading(modeling_utils: Any) -> None:
    """A checkpoint stays packed only if the choice is made before its quantizer is, and so before there is a model."""
    base = modeling_utils.PreTrainedModel
    own_from_pretrained, own_get_hf_quantizer = base.from_pretrained.__func__, modeling_utils.get_hf_quantizer

    @functools.wraps(own_from_pretrained)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> PreTrainedModel:
        token = _loading.set(cls)
        try:
            return own_from_pretrained(cls, *args, **kwargs)
        finally:
            _loading.reset(token)

    @functools.wraps(own_get_hf_quantizer)
    def get_hf_quantizer(config: PreTrainedConfig, *args: Any, **kwargs: Any) -> Any:
        is_unregistered = modeling_utils.get_hf_quantizer is get_hf_quantizer
        if _names(config) == {None} and _will_have_experts(_loading.get(), config):
            config._experts_implementation = _NAME
        elif not (_NAME in _names(config) and is_unregistered):
            return own_get_hf_quantizer(config, *args, **kwargs)
        _register()  # it puts its own function in front of this one, so the call starts again from there
        return modeling_utils.get_hf_quantizer(config, *args, **kwargs)

    base.from_pretrained, modeling_utils.get_hf_quantizer = classmethod(from_pretrained), get_hf_quantizer


def _hook_construction(base: type[PreTrainedModel]) -> None:
    """A constructor replaces None by transformers' default at its start, and has its experts at its end."""
    own_check, own_post_init = base.get_correct_experts_implementation, base.post_init

    @functools.wraps(own_check)
    def check(model: PreTrainedModel, requested_experts: str | None) -> str:
        if requested_experts == _NAME:
            _register()
        elif requested_experts is None:
            model._names_no_experts_implementation = True
        return own_check(model, requested_experts)

    @functools.wraps(own_post_init)
    def post_init(model: PreTrainedModel) -> None:
        if vars(model).pop("_names_no_experts_implementation", False):
            for config in (experts.config for experts in _experts(model)):
                if config is model.config or config._experts_implementation is None:
                    config._experts_implementation_internal = check(model, _NAME)
        own_post_init(model)

    base.get_correct_experts_implementation, base.post_init = check, post_init


def install(modeling_utils: ModuleType) -> None:
    # A subprocess may be a Python with an older transformers, which has no implementations to choose from.
    if hasattr(modeling_utils.PreTrainedModel, "get_correct_experts_implementation"):
        _hook_loading(modeling_utils)
        _hook_construction(modeling_utils.PreTrainedModel)
