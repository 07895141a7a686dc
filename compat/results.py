"""The tensors that upstream's functions allocate and return, worked out without running them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .installation import Arguments

MX_BLOCK_SIZE = 32


def reduction(fused: Any) -> int:
    """How many columns a fused function turns into one."""
    return 1 if fused is None else fused.specs.reduction_n


def columns_of(b: Any) -> int:
    """Upstream reads bare bytes as FP4, two to a byte along the first dimension of stride 1."""
    if isinstance(b, Tensor) and b.dtype == torch.uint8 and not any(stride == 1 for stride in b.stride()[:-1]):
        return 2 * b.shape[-1]
    return b.shape[-1]


def empty_reduce(arguments: Arguments) -> list[Tensor]:
    """The sum unless the caller gave a buffer, then its MX scales if it has any."""
    x = arguments["x"]
    rows, columns = (size for dim, size in enumerate(x.shape) if dim != arguments["dim"] % 3)
    columns //= reduction(arguments.get("postprocess_fn1"))
    results = []
    if "y" not in arguments:
        packed = columns // arguments.get("y_value_pack_factor", 1)
        results.append(x.new_empty((rows, packed), dtype=arguments.get("y_dtype", x.dtype)))
    if arguments.get("y_has_mx", "x_mxscale" in arguments):
        block = arguments.get("y_microblock_size", MX_BLOCK_SIZE)
        n_blocks = (columns + block - 1) // block
        results.append(x.new_empty((rows, n_blocks), dtype=arguments.get("y_mx_scale_dtype", torch.uint8)))
    return results


def empty_swiglu(arguments: Arguments) -> list[Tensor]:
    """The one result."""
    a = arguments["a"]
    return [a.new_empty((*a.shape[:-1], a.shape[-1] // 2))]
