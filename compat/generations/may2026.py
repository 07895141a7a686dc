"""Triton's main branch of May 2026, between 3.7 and 3.8: MX blocks have a size, and a result can be packed FP4."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..installation import Arguments, data_of
from ..results import MX_BLOCK_SIZE
from .triton37 import Triton37


def _pack_factor(config: Any, epilogue: Any) -> int:
    """How many values of a matmul's result share one element."""
    quantizes = config is not None and config.c_mx_scale is not None and epilogue is not None
    return 2 if quantizes and epilogue.specs.name in ("QUANTIZE_MXFP4", "QUANTIZE_NVFP4") else 1


def complete_config(config: Any, epilogue: Any) -> None:
    """Set the block size and the packing of the result, as upstream's matmul does."""
    packed = _pack_factor(config, epilogue)
    if getattr(config, "c_value_pack_factor", 1) != packed:
        config.c_value_pack_factor = packed
    if config.c_mx_scale is not None and config.c_microblock_size is None:
        config.c_microblock_size = config.a_microblock_size or config.b_microblock_size or MX_BLOCK_SIZE


class May2026(Triton37):
    title = "with ragged metadata and `matmul` (between Triton 3.7 and 3.8)"
    mark = "matmul", "c_microblock_size"

    def matmul_shape(self, arguments: Arguments) -> list[int]:
        *rows, columns = super().matmul_shape(arguments)
        return [*rows, columns // _pack_factor(arguments.get("precision_config"), arguments.get("epilogue"))]

    def update_config(self, config: Any, epilogue: Any) -> None:
        complete_config(config, epilogue)
        if not isinstance(config.c_mx_scale, (Tensor, type(None))):
            config.c_mx_scale = data_of(config.c_mx_scale)
