"""Hopper's Gluon kernels for packed weights: a candidate for the fused layer's inference.

Gluon has no interpreter. So these kernels reach matrices and rows only through TMA descriptors, and scales and biases
only through clamped indices. Every call that they do not suit goes to their portable twins in `gemm`.

The kernels for 16-bit matrices are in `dense`, with rules of their own.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from ...formats import MAX_HOPPER_SLOTS, Gate
from ...weights import Projection
from ..runtime import hardware, is_aligned, suits_tma

# Gluon changes between releases. Before you add one, run tests/kernels/test_hopper*.py with it on a GPU.
KNOWN_RELEASES = ("3.6", "3.7", "3.8", "3.9")
IS_KNOWN_RELEASE = ".".join(triton.__version__.split(".")[:2]) in KNOWN_RELEASES


def takes(rows: Tensor) -> bool:
    """Whether Gluon kernels can run on these rows at all: the Triton, the GPU and the dtype."""
    return IS_KNOWN_RELEASE and hardware(rows).table == "sm90" and rows.element_size() == 2


def _reads(projection: Projection, dtype: torch.dtype) -> bool:
    """Whether the kernels read this projection: dense stacks with widths that fill the hardware's units."""
    values, format, scales = projection.values, projection.format, projection.scales
    n_experts, n_in, n_out = projection.shape
    if scales is None or not suits_tma(values) or n_experts * n_out >= 2**31 - 2**10 or scales.stride(2) != 1:
        return False
    if values.stride() != (n_out * values.shape[2], values.shape[2], 1):
        return False
    if format.name == "fp8":
        return format.block == (128, 128) and format.input_block == 128 and n_in % 128 == 0
    if format.name == "mxfp4":  # two scales are one load
        even = scales.stride(0) % 2 == scales.stride(1) % 2 == 0 and is_aligned(scales)
        return dtype == torch.bfloat16 and not format.input_block and n_in % 64 == 0 and even
    if format.name != "int4" or format.input_block:
        return False
    group = format.block[1]
    # A step that passes the last input must end a group there, or that group's scale would reach the padding.
    return scales.dtype == dtype and n_in % 32 == 0 and ((group in (32, 64, 128) and group < n_in) or group % 256 == 0)


def suits(x: Tensor, expert_ids: Tensor, up: Projection, down: Projection, gate: Gate) -> bool:
    if up.scales is None or not takes(x):
        return False
    if not (0 < expert_ids.numel() <= MAX_HOPPER_SLOTS and expert_ids.shape[1] <= 32) or gate.n_parts != 2:
        return False
    # The gate's epilogue writes what the projection down reads, and a scale of FP8 covers one side of a tile.
    if (up.format.name == "fp8" or down.format.name == "fp8") and (up.format is not down.format or gate.interleaved):
        return False
    return _reads(up, x.dtype) and _reads(down, x.dtype)


def experts(*arguments: Any) -> Tensor:
    """`layer.experts`. Gluon is imported only for a call that it suits."""
    from . import layer

    return layer.experts(*arguments)
