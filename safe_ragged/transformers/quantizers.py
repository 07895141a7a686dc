"""Loading a quantised checkpoint with its experts packed. Each parameter keeps the checkpoint's name and layout."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, SplitModulelist, WeightConverter
from transformers.integrations.compressed_tensors import get_experts_scheme
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from .experts import NAME, is_experts, up_name
from .fp8 import LINEARS, check_gate_blocks
from .linear import Int4Linear

_PACKED_ENDINGS = ("_blocks", "_scales", "_scale", "_scale_inv", "_packed", "_zero_point", "_shape")


def _experts(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if is_experts(module))


def _require_our_experts(experts: Any, arguments: Any) -> None:
    if (got := experts.config._experts_implementation) != NAME:
        raise ValueError(
            f'experts_implementation: expected "{NAME}", which alone reads these packed experts, got "{got}". '
            "Load the model again with that one."
        )


def _pack(experts: Any, layout: Any) -> None:
    """Replace each matrix by the empty tensors that `layout(out, in)` gives: `{ending: (shape, dtype)}`."""
    for name in (up_name(experts), "down_proj"):
        w = getattr(experts, name)
        n_experts, n_out, n_in = (w.mT if experts.is_transposed else w).shape
        delattr(experts, name)
        for ending, (shape, dtype) in layout(n_out, n_in).items():
            empty = w.new_empty((n_experts, *shape), dtype=dtype)
            experts.register_parameter(name + ending, nn.Parameter(empty, requires_grad=False))
    experts._is_hf_initialized = True  # the model would draw the matrices that are gone
    experts.register_forward_pre_hook(_require_our_experts)


def _require_loaded(name: str, experts: nn.Module) -> None:
    """transformers only logs a missing tensor, and leaves its memory as it finds it. An offloaded one is on "meta"."""
    for key, parameter in experts.named_parameters(name, recurse=False):
        if key.endswith(_PACKED_ENDINGS) and not (parameter.is_meta or hasattr(parameter, "_is_hf_initialized")):
            raise ValueError(
                f"{key}: expected in the checkpoint, whose quantization_config says that these experts are packed, got "
                "none. If they are not, list them among the modules that it leaves unquantised, or remove it."
            )


class _Packed:
    """What our quantizers share. They need no GPU and no kernel from the Hub."""

    is_trainable = is_compileable = True
    is_qat_trainable = True  # or else `Trainer` refuses a model that has no adapter

    @staticmethod
    def suits(config: Any) -> bool:
        return True

    def validate_environment(self, *arguments: Any, **options: Any) -> None:
        pass

    def postprocess_model(self, model: nn.Module, **options: Any) -> Any:
        for name, experts in _experts(model):
            _require_loaded(name, experts)
        result = super().postprocess_model(model, **options)  # type: ignore[misc]
        for module in model.modules():  # the loader asks for a gradient of every float, and these get none
            if isinstance(module, (Int4Linear, *LINEARS)) or is_experts(module):
                for name, parameter in module.named_parameters(recurse=False):
                    if name.endswith(_PACKED_ENDINGS) or parameter.element_size() == 1:
                        parameter.requires_grad_(False)
        return result


class PackedMxfp4(_Packed, Mxfp4HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        def layout(n_out: int, n_in: int) -> dict[str, Any]:
            return {"_blocks": ((n_out, n_in // 32, 16), torch.uint8), "_scales": ((n_out, n_in // 32), torch.uint8)}

        for name, experts in _experts(model):
            if should_convert_module(name, self.quantization_config.modules_to_not_convert):
                _pack(experts, layout)

    def get_weight_conversions(self) -> list[Any]:
        return []

    def update_weight_conversions(self, conversions: list[Any], *others: Any) -> list[Any]:
        return conversions

    def get_state_dict_and_metadata(self, model: nn.Module) -> tuple[None, dict[str, str]]:
        return None, {}


class _Unstack(SplitModulelist):
    """In transformers 5.17 its base drops every dimension of size 1, such as that of scales by channel."""

    def convert(self, input_dict: dict[str, Any], *others: Any, **options: Any) -> dict[str, Any]:
        stack = next(iter(input_dict.values()))
        shape = (stack[0] if isinstance(stack, list) else stack).shape[1:]
        return {key: part.reshape(shape) for key, part in super().convert(input_dict, *others, **options).items()}


class _Stack(MergeModulelist):
    @property
    def reverse_op(self) -> _Unstack:
        return _Unstack(self.dim)


class PackedFP8(_Packed, FineGrainedFP8HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        super()._process_model_before_weight_loading(model, **options)
        for module in model.modules():
            if type(module) in LINEARS:
                module.__class__ = LINEARS[type(module)]
                module.compute_dtype = model.config.dtype  # or else PEFT rounds an adapter to the dtype of the codes
            elif isinstance(module, FP8Experts):
                check_gate_blocks(module)

    def update_weight_conversions(self, *arguments: Any) -> list[Any]:
        conversions = super().update_weight_conversions(*arguments)
        for each in conversions:
            if isinstance(each, WeightConverter):
                each.operations = [_Stack(op.dim) if type(op) is MergeModulelist else op for op in each.operations]
        return conversions


def _is_int4(scheme: Any, config: Any) -> bool:
    """Whether a scheme of compressed-tensors is that of `from_int4`, on unrounded rows."""
    weights = scheme.weights
    return (
        (scheme.format or config.format) == "pack-quantized"
        and scheme.input_activations is None
        and scheme.output_activations is None
        and weights is not None
        and (weights.type, weights.num_bits) == ("int", 4)
        and (weights.strategy == "channel" or (weights.strategy == "group" and weights.group_size % 8 == 0))
        and weights.actorder not in ("group", "dynamic")  # these permute the columns
    )


def _has_whole_groups(scheme: Any, *widths: int) -> bool:
    return all(
        width % (scheme.weights.group_size if scheme.weights.strategy == "group" else 8) == 0 for width in widths
    )


def _stacks_experts(conversion: Any) -> bool:
    """Whether it only stacks each expert's matrices and joins gate and linear half, which suits packed ones too."""
    return (
        isinstance(conversion, WeightConverter)
        and all("experts.*." in source and source.endswith(".weight") for source in conversion.source_patterns)
        and [(type(op), getattr(op, "dim", None)) for op in conversion.operations]
        in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
    )


class PackedInt4(_Packed, CompressedTensorsHfQuantizer):
    use_fp8_kernel = has_packed_experts = False

    @staticmethod
    def suits(config: Any) -> bool:
        found = config.quantization_config
        return config.is_quantization_compressed and _is_int4(get_experts_scheme(found), found)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        from compressed_tensors.utils.match import is_match

        super()._process_model_before_weight_loading(model, **options)
        config = self.compressor.quantization_config
        for name, module in list(model.named_modules()):
            its = getattr(module, "quantization_scheme", None)
            if (
                type(module) is nn.Linear
                and its
                and _is_int4(its, config)
                and _has_whole_groups(its, module.in_features)
            ):
                model.set_submodule(name, Int4Linear(module))
        if not any(getattr(module, "quantization_scheme", None) for module in model.modules()):
            self.compressor.remove_decompression_hook(model)  # it has nothing left to do, and would break a graph

        scheme, experts = get_experts_scheme(config), dict(_experts(model))
        self.has_packed_experts = any(map(_stacks_experts, get_model_conversion_mapping(model))) and all(
            not module.is_transposed and _has_whole_groups(scheme, *module.down_proj.shape[1:])
            for module in experts.values()
        )

        def layout(n_out: int, n_in: int) -> dict[str, Any]:
            n_groups = n_in // scheme.weights.group_size if scheme.weights.strategy == "group" else 1
            zero_points = {"_zero_point": ((n_out // 8, n_groups), torch.int32)}
            packed = {"_packed": ((n_out, n_in // 8), torch.int32), "_scale": ((n_out, n_groups), None)}
            return packed | ({} if scheme.weights.symmetric else zero_points)

        for name, module in experts.items() if self.has_packed_experts else ():
            if not is_match(f"{name}.0.down_proj", module, config.ignore or ()):
                _pack(module, layout)
                # Only for `save_pretrained`: each source's (out, in), which the conversion joins as it joins the rest.
                for matrix, n_sources in ((up_name(module), 1 + module.has_gate), ("down_proj", 1)):
                    shapes = torch.empty(len(module.down_proj_packed), 2 * n_sources, dtype=torch.int64)
                    module.register_parameter(f"{matrix}_shape", nn.Parameter(shapes, requires_grad=False))

    def update_weight_conversions(self, conversions: list[Any], *others: Any) -> list[Any]:
        ours, theirs = [], []
        for old in conversions:
            if not (self.has_packed_experts and _stacks_experts(old)):
                theirs.append(old)
                continue
            for ending in ("", "_packed", "_scale", "_zero_point", "_shape"):
                # Every release drops a lookahead from a target, but only some drop a `$`.
                sources = [rf"{pattern}{ending}(?!\w)" for pattern in old.source_patterns]
                targets = [rf"{pattern}{ending}(?!\w)" for pattern in old.target_patterns]
                ours.append(new := WeightConverter(sources, targets, [_Stack(0), *old.operations[1:]]))
                new.scope_prefix, new.base_model_prefix = old.scope_prefix, old.base_model_prefix
        return ours + super().update_weight_conversions(theirs, *others)


_QUANTIZERS: dict[Any, Any] = {
    Mxfp4HfQuantizer: PackedMxfp4,
    FineGrainedFP8HfQuantizer: PackedFP8,
    CompressedTensorsHfQuantizer: PackedInt4,
}
_get_hf_quantizer = modeling_utils.get_hf_quantizer


def get_hf_quantizer(config: Any, quantization_config: Any, device_map: Any, *others: Any, **options: Any) -> Any:
    """As transformers' function, which decides unless the load asks for our experts and one of our formats."""
    text_config = config.get_text_config(decoder=True)
    saved = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
    is_sharded = getattr(config, "distributed_config", None) is not None
    if text_config._experts_implementation == NAME and saved and not is_sharded:
        method = saved.get("quant_method") if isinstance(saved, dict) else saved.quant_method
        if kind := _QUANTIZERS.get(AUTO_QUANTIZER_MAPPING.get(method)):
            merged = AutoHfQuantizer.merge_quantization_configs(saved, quantization_config)
            if not merged.dequantize and kind.suits(merged):
                config.quantization_config = merged
                return kind(merged, pre_quantized=True), config, device_map
    return _get_hf_quantizer(config, quantization_config, device_map, *others, **options)
