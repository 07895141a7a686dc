"""Our places in `from_pretrained` and `save_pretrained`. Each leaves alone a model that does not name our experts."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel, core_model_loading, modeling_utils
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file

from ..checkpoints import SIDECAR, is_readable, read_recipe, read_sidecar
from . import audit, saving
from .callers import caller_locals
from .experts import NAME, is_experts
from .on_load import ExpertsQuantizer, QuantizeExperts
from .quantizer import Deferred, PackedQuantizer, SavedConfig, headers_of, tensors_in

_get_hf_quantizer, _load_pretrained_model = modeling_utils.get_hf_quantizer, PreTrainedModel._load_pretrained_model


def _fields(config: Any) -> Mapping[str, Any]:
    return config or {} if config is None or isinstance(config, Mapping) else config.to_dict() | _dequantize(config)


def _dequantize(config: Any) -> dict[str, bool]:
    return {"dequantize": True} if getattr(config, "dequantize", False) else {}


def _sidecar() -> Mapping[str, Any] | None:
    """That of the folder or the repository which `from_pretrained` is reading."""
    load = caller_locals(modeling_utils.__name__, "download_kwargs")
    if (source := load.get("pretrained_model_name_or_path")) is None or os.path.isfile(source):
        return None
    # With the commit, which transformers 5.17 keeps apart, the cache remembers that there is no such file.
    options = load.get("download_kwargs_with_commit", load["download_kwargs"])
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return read_sidecar(path) if (path := cached_file(source, SIDECAR, **options, **quiet)) else None


def _saved_fields(config: Any) -> Mapping[str, Any]:
    text_config = config.get_text_config(decoder=True)
    saved = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
    return _fields(saved or _sidecar())


def get_hf_quantizer(config: Any, quantization_config: Any, device_map: Any, *others: Any, **options: Any) -> Any:
    """As transformers' function. A registered quantizer would not learn which experts the load has asked for."""

    def theirs() -> Any:
        return _get_hf_quantizer(config, quantization_config, device_map, *others, **options)

    def ours(quantizer: PackedQuantizer) -> Any:
        config.quantization_config = quantizer.quantization_config
        return quantizer, config, device_map

    named = config.get_text_config(decoder=True)._experts_implementation
    is_sharded = getattr(config, "distributed_config", None) is not None
    if isinstance(quantization_config, QuantizeExperts):
        if named is None:
            config._experts_implementation = named = NAME
        quantization_config.check_load(named, _saved_fields(config), is_sharded)
        return ours(ExpertsQuantizer(quantization_config))
    if named != NAME or not (saved := _saved_fields(config)):
        return theirs()
    if not is_readable(saved) and AutoHfQuantizer.supports_quant_method(saved):
        return theirs()
    read_recipe(saved)  # transformers would ignore a method or a field that it does not know
    asked = _fields(quantization_config)
    expands = asked.get("dequantize", False) if asked else saved.get("dequantize", False)
    method = saved.get("quant_method")
    if not expands and asked.get("quant_method", method) not in (method, "fp8" if method == "mxfp8" else method):
        raise ValueError(
            f"quantization_config: expected none, or the checkpoint's {method}, got {asked['quant_method']}"
        )
    if is_sharded and method in ("fp8", "mxfp8") and not expands:
        result = theirs()  # transformers shards FP8 as it is, on a GPU that has FP8
        if not result[0].quantization_config.dequantize:
            return result
    fields = {name: value for name, value in saved.items() if name != "dequantize"}
    return ours(PackedQuantizer(SavedConfig(**fields, **({"dequantize": True} if expands or is_sharded else {}))))


def _load_and_audit(
    model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
) -> Any:
    quantizer, conversions = load_config.hf_quantizer, load_config.weight_mapping or []
    is_ours = isinstance(quantizer, PackedQuantizer)
    is_named = any(is_experts(m) and m.config._experts_implementation == NAME for m in model.modules())
    if expected_keys is not None or not (is_ours or is_named):  # only an adapter comes with its keys
        return _load_pretrained_model(model, state_dict, checkpoint_files, load_config, expected_keys)
    if is_ours and quantizer.placement is None:  # transformers shows a quantizer files, but no `state_dict`
        quantizer.prepare(model, conversions, headers_of(state_dict))
    headers = {}
    if not is_ours:
        headers = headers_of(
            tensors_in(checkpoint_files, load_config.weights_only) if state_dict is None else state_dict
        )
    if quantizer is None:  # the dtypes are final, so this need not wait for the load
        audit.check_codes(model, conversions, headers)
    shapes = audit.expert_shapes(model)
    report, offloaded = _load_pretrained_model(model, state_dict, checkpoint_files, load_config)
    audit.check_fit(model, report.mismatched_keys, report.conversion_errors)
    if not report.conversion_errors:  # transformers raises the others itself
        audit.check_keys(model, report.missing_keys, report.unexpected_keys, quantizer is not None)
    if not is_ours and quantizer is not None and quantizer.pre_quantized:
        audit.check_codes(model, conversions, headers, report.unexpected_keys)
        audit.check_shapes(model, shapes)
    return report, offloaded


def _convert_and_load(model: Any, state_dict: Any, load_config: Any, **options: Any) -> Any:
    quantizer = load_config.hf_quantizer
    if isinstance(quantizer, PackedQuantizer):
        dtypes = load_config.dtype_plan
        if quantizer.placement is not None:
            # Shards are cut on the host, from whole tensors.
            device_map = None if load_config.device_mesh is not None else load_config.device_map
            state_dict = quantizer.substitute(model, state_dict, device_map)
            ours = {key: tensor.header.dtype for key, tensor in state_dict.items() if isinstance(tensor, Deferred)}
            if index := options.get("disk_offload_index"):  # accelerate reads these from the file, as they are there
                is_as_in_file = state_dict.keys() - ours.keys()
                options["disk_offload_index"] = {k: v for k, v in index.items() if v["weight_name"] in is_as_in_file}
            if dtypes:  # a layer that the model keeps in float32 may be packed
                is_listed = core_model_loading.build_glob_alternation(list(dtypes))[0].search
                dtypes = {
                    k: dtype for k, dtype in ours.items() if not dtype.is_floating_point and is_listed(k)
                } | dtypes
        # Beside a quantizer of packed files, transformers 5.17 checks no shape, and casts no tensor that it renames.
        shown = None if quantizer.pre_quantized else quantizer
        load_config = dataclasses.replace(load_config, hf_quantizer=shown, dtype_plan=dtypes)
    return core_model_loading.convert_and_load_state_dict_in_model(model, state_dict, load_config, **options)


def _cast(refusing: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    """transformers refuses `half` and `float` for every quantised model. Ours take no harm."""

    def cast(model: Any, *arguments: Any) -> Any:
        is_ours = isinstance(getattr(model, "hf_quantizer", None), PackedQuantizer)
        return model.to(dtype) if is_ours else refusing(model, *arguments)

    return cast


_half, _float = _cast(PreTrainedModel.half, torch.float16), _cast(PreTrainedModel.float, torch.float32)


def hook_loading() -> None:
    PreTrainedModel._load_pretrained_model = staticmethod(_load_and_audit)
    PreTrainedModel.half, PreTrainedModel.float = _half, _float
    modeling_utils.convert_and_load_state_dict_in_model = _convert_and_load
    modeling_utils.revert_weight_conversion = saving.revert_weight_conversion
