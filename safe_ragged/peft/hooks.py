"""What happens around PEFT's and transformers' own steps, for a model with our experts. Other models pass through."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from peft import PeftConfig
from peft.tuners import ia3, lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import transformers_weight_conversion as conversion
from torch import Tensor, nn
from transformers.modeling_utils import PreTrainedModel, load_state_dict

from ..transformers.adapters import is_ours
from ..transformers.trl import is_preparing_for_vllm
from .files import check_keys, stack_factors, take_scales
from .packed import adapts_packed, as_if_dense, is_packed, merge_refusal
from .patching import is_patched, take_over_wrappers, warn_of_merging
from .wrapper import adapts_experts


def _check_packed_targets(model: nn.Module) -> None:
    """Only layers that add to their base layer's result are right there. The others would take codes for weights."""
    for name, layer in model.named_modules():
        if not (isinstance(layer, BaseTunerLayer) and adapts_packed(layer)):
            continue
        if isinstance(layer, lora.ParamWrapper) and not adapts_experts(layer):
            raise ValueError(
                f"target_parameters: expected dense parameters or the experts' matrices, got {name}."
                f"{layer.parameter_name}, which is packed. Name a packed linear layer in target_modules."
            )
        if not isinstance(layer, (lora.LoraLayer, ia3.IA3Layer)):
            raise ValueError(
                f"peft_config: expected LoRA or IA3 for {name}, which is packed, got {type(layer).__module__}. "
                "Leave that layer out, or load the model dequantised."
            )
        if is_preparing_for_vllm():
            raise ValueError(
                f"use_vllm: expected dense matrices, since TRL merges the adapter into them for vLLM, got {name}, "
                "which is packed. Load the model dequantised."
            )


@contextmanager
def injecting(model: nn.Module) -> Iterator[None]:
    """PEFT puts in its layers within this. A refusal takes them out again, so that none can run."""
    children = [(module, dict(module._modules)) for module in model.modules()]
    try:
        with as_if_dense(model):
            yield
        _check_packed_targets(model)
    except Exception:
        for module, own in children:
            module._modules.clear()
            module._modules.update(own)
        raise
    take_over_wrappers(model)
    if is_patched(model):
        warn_of_merging(model)


def load_adapter(own: Callable[..., Any], model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """transformers' `load_adapter`, which reads a file by itself and not through PEFT."""
    call = inspect.signature(own).bind(model, *args, **kwargs)
    adapter = call.arguments.get("adapter_name") or "default"
    if (config := call.arguments.get("load_config")) and any(map(is_packed, model.modules())):
        # These two are for the tensors of the base checkpoint.
        call.arguments["load_config"] = dataclasses.replace(config, hf_quantizer=None, weight_mapping=None)
    load, is_hotswap = model._load_pretrained_model, adapter in getattr(model, "peft_config", ())

    def load_and_check(
        model: PreTrainedModel,
        state_dict: dict[str, Tensor] | None,
        checkpoint_files: list[str],
        load_config: Any,
        **others: Any,
    ) -> Any:
        if state_dict is None:
            state_dict = {key: value for file in checkpoint_files for key, value in load_state_dict(file).items()}
        if is_hotswap:  # transformers swaps only the factors
            source, options = load_config.pretrained_model_name_or_path, load_config.download_kwargs
            take_scales(
                model, adapter, call.arguments.get("peft_config") or PeftConfig.from_pretrained(source, **options)
            )
        report, offloaded = load(
            model, stack_factors(model, adapter, state_dict), checkpoint_files, load_config, **others
        )
        check_keys(model, adapter, missing=report.missing_keys, unused=report.unexpected_keys)
        return report, offloaded

    model._load_pretrained_model = load_and_check  # it is called once the adapter's layers are in place
    try:
        return own(*call.args, **call.kwargs)
    finally:
        del model._load_pretrained_model


_own_convert = conversion.convert_peft_adapter_state_dict_for_transformers
_own_remap = lora.LoraModel._remap_adapter_state_dict_for_load.__func__
_own_check_merge_allowed = BaseTuner._check_merge_allowed


def _convert(
    model: PreTrainedModel,
    peft_config: PeftConfig,
    adapter_state_dict: dict[str, Tensor],
    adapter_name: str = "default",
) -> dict[str, Tensor]:
    """The first step of `set_peft_model_state_dict`, on the keys of the file."""
    if is_ours(model):
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        adapter_state_dict = stack_factors(base, adapter_name, adapter_state_dict)
    return _own_convert(model, peft_config, adapter_state_dict, adapter_name)


def _remap(
    tuner: type, model: nn.Module, config: PeftConfig, adapter_name: str, state_dict: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Its last step, which gives the keys of the model."""
    state_dict = _own_remap(tuner, model, config, adapter_name, state_dict)
    if is_ours(model):
        own, prefix = set(model.state_dict()), "base_model.model."
        given = {key if key in own else key.removeprefix(prefix) for key in state_dict}
        check_keys(model, adapter_name, missing=own - given, unused=given - own)
    return state_dict


def _check_merge_allowed(tuner: BaseTuner) -> None:
    """PEFT asks first. By the time it reaches a packed layer, it has merged and dropped the adapters before that."""
    layers = (module for module in tuner.modules() if isinstance(module, BaseTunerLayer))
    if is_ours(tuner) and any(map(adapts_packed, layers)):
        raise merge_refusal()
    _own_check_merge_allowed(tuner)


conversion.convert_peft_adapter_state_dict_for_transformers = _convert
lora.LoraModel._remap_adapter_state_dict_for_load = classmethod(_remap)
BaseTuner._check_merge_allowed = _check_merge_allowed
