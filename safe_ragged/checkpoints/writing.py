"""Dense matrices, quantised into the tensors and the config of compressed-tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..weights import quantize
from ..weights.formats import format_for
from ..weights.quantized import FormatName
from .layouts import join_words, unsigned

_LAYOUTS = {
    "fp8": "float-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "int4": "pack-quantized",
    "int8": "pack-quantized",
}


def config_for(format: FormatName, options: Mapping[str, Any], targets: Sequence[str]) -> dict[str, Any]:
    """The `quantization_config` of what `quantize(w, format, **options)` makes."""
    group = options.get("group_size")
    trial = quantize(torch.ones(1, group if isinstance(group, int) and group > 0 else 256, 8), format, **options)
    height, width = format_for(trial.scheme).block
    weights: dict[str, Any] = {
        "type": "int" if format.startswith("int") else "float",
        "num_bits": int(format[-1]),
        "symmetric": not options.get("zero_points"),
        "dynamic": False,
    }
    if format == "int8" and group is None:
        weights |= {"strategy": "channel"}
    elif height > 1:
        weights |= {"strategy": "block", "block_structure": [height, width]}
    else:
        weights |= {"strategy": "tensor_group" if format == "nvfp4" else "group", "group_size": width}
    if format.endswith("fp4"):
        weights["scale_dtype"] = str(trial.scales.dtype)
    rows = None
    if rounding := options.get("quantize_input"):
        rows = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": True, "strategy": "token"}
        if rounding != "token":
            rows |= {"strategy": "group", "group_size": format_for(trial.scheme).input_block}
        if rounding == "e8m0":
            rows["scale_dtype"] = "torch.uint8"
    scheme = {"targets": list(targets), "weights": weights, "input_activations": rows, "format": _LAYOUTS[format]}
    return {
        "quant_method": "compressed-tensors",
        "format": _LAYOUTS[format],
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": [],
    }


def tensors_for(parts: Sequence[Tensor], format: FormatName, options: Mapping[str, Any]) -> list[dict[str, Tensor]]:
    """For a matrix, `[out, in]`, or for the gate's and the linear half's: the tensors of each, by their endings."""
    if format == "nvfp4":  # the two share their last scale, since vLLM reads only the gate's
        w = quantize(torch.cat(list(parts)).T[None], format, **options)
        pairs = zip(w.values[0].chunk(len(parts)), w.scales[0].chunk(len(parts)), strict=True)
        divisor = w.extra.flatten().reciprocal().clamp(max=torch.finfo(torch.float32).max)  # type: ignore[union-attr]
        return [{"weight_packed": v, "weight_scale": s, "weight_global_scale": divisor} for v, s in pairs]
    return [_tensors(part, format, options) for part in parts]


def _tensors(matrix: Tensor, format: FormatName, options: Mapping[str, Any]) -> dict[str, Tensor]:
    w = quantize(matrix.T[None], format, **options)
    values = w.values[0]
    if format == "int8":
        if values.shape[1] % 4:
            raise ValueError(f"w: expected an input width that is a multiple of 4, got {values.shape[1]}")
        values = unsigned(values).view(torch.int32)
    tensors = {"weight" if format == "fp8" else "weight_packed": values, "weight_scale": w.scales[0]}
    if format.startswith("int"):
        tensors["weight_shape"] = torch.tensor(matrix.shape, device="cpu")
    if w.zero_points is not None:
        zeros = w.zero_points[0]
        tensors["weight_zero_point"] = zeros if format == "int4" else join_words(unsigned(zeros).T, 8).T
    return tensors
