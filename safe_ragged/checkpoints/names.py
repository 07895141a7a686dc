"""Which of a file's tensors make up one quantised matrix, by the names that publishers give them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

from .headers import Header

Role = Literal[
    "values", "scales", "zero_points", "factors", "divisors", "input_scales", "bias", "shape", "groups", "unused"
]
"""What a tensor is to its matrix. NVFP4's last scale is a factor in ModelOpt, and a divisor in compressed-tensors."""

# What follows the name of a linear layer, and a dot.
_ENDINGS: dict[str, Role] = {
    **dict.fromkeys(("weight", "weight_packed", "qweight"), "values"),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scales", "scale", "qscale_weight"), "scales"),
    **dict.fromkeys(("weight_zero_point", "qzeros"), "zero_points"),
    **dict.fromkeys(("input_scale", "activation_scale", "input_global_scale"), "input_scales"),
    **dict.fromkeys(("g_idx", "weight_g_idx"), "groups"),
    "weight_scale_2": "factors",
    "weight_global_scale": "divisors",
    "weight_shape": "shape",
    "input_zero_point": "unused",
    "bias": "bias",
}
# What follows the name of a tensor that holds all experts, such as `gate_up_proj`.
_FUSED_ENDINGS: dict[str, Role] = {
    **dict.fromkeys(("", "_blocks", "_packed"), "values"),
    **dict.fromkeys(("_scales", "_scale", "_scale_inv", "_weight_scale"), "scales"),
    **dict.fromkeys(("_activation_scale", "_input_scale"), "input_scales"),
    "_zero_point": "zero_points",
    "_weight_scale_2": "factors",
    "_global_scale": "divisors",
    "_shape": "unused",
}
OF_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.weight")
"""The experts, the index of one, and its projection."""
_TELLING = re.compile(
    r"(?:^|\.)(?:qweight|qzeros|qscale_weight|g_idx|pre_quant_scale|SCB|absmax|input_(?:global_)?scale|activation_scale"
    r"|(?:weight|\w+_proj)_(?:packed|blocks|shape|zero_point|g_idx|offset|\w*scale\w*))$"
)
_CACHE_SCALE = re.compile(r"\.(?:[qkv]|kv|prob)_(?:scale|zero_point)$|\.[kv]_proj\.[kv]_bias$")


class Group(NamedTuple):
    """The tensors that bear one matrix's name."""

    name: str
    dense_key: str
    """The key that the matrix would have if it were not quantised."""
    tensors: list[tuple[Role | None, str]]
    """Each key with its role, or with None if it belongs to the matrix in a way that we do not know."""


def is_quantized_dtype(dtype: torch.dtype) -> bool:
    return dtype == torch.int32 or (dtype.itemsize == 1 and dtype != torch.bool)


def looks_quantized(key: str) -> bool:
    """Whether only a part of a quantised matrix has such a name."""
    return _TELLING.search(key) is not None


def is_cache_scale(key: str) -> bool:
    """Whether it serves to round the keys and values of attention, which stay unrounded here."""
    return _CACHE_SCALE.search(key) is not None


def find_matrices(headers: Mapping[str, Header]) -> list[Group]:
    """Every matrix that has a quantised tensor, whole or not."""
    endings: dict[str, list[str]] = defaultdict(list)
    layers: dict[str, None] = {}
    fused: dict[str, None] = {}
    for key, (shape, dtype) in headers.items():
        name, _, ending = key.rpartition(".")
        endings[name].append(ending)
        has_codes = is_quantized_dtype(dtype) and len(shape) >= 2
        if ending in _ENDINGS:
            if (has_codes and _ENDINGS[ending] == "values") or (_ENDINGS[ending] == "scales" and looks_quantized(key)):
                layers[name] = None
        elif has_codes and len(shape) >= 3 and not re.search("scale|zero_point", ending):
            fused[re.sub("_(blocks|packed)$", "", key)] = None

    def of_layer(name: str) -> Group:
        own = [e for e in endings[name] if e in _ENDINGS or e.startswith("weight_") or looks_quantized(e)]
        return Group(name, f"{name}.weight", [(_ENDINGS.get(ending), f"{name}.{ending}") for ending in own])

    def of_fused(name: str) -> Group:
        return Group(name, name, [(role, name + e) for e, role in _FUSED_ENDINGS.items() if name + e in headers])

    return [*map(of_layer, layers), *map(of_fused, fused)]
