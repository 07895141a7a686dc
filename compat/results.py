"""The tensors that upstream's functions allocate and return, worked out without running them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .upstream import data_of

MX_BLOCK_SIZE = 32

Arguments = dict[str, Any]


def _reduction(fused: Any) -> int:
    """How many columns a fused function turns into one."""
    return 1 if fused is None else fused.specs.reduction_n


def _columns(b: Any) -> int:
    """Upstream reads bare bytes as FP4, two to a byte along the first dimension of stride 1."""
    if isinstance(b, Tensor) and b.dtype == torch.uint8 and not any(stride == 1 for stride in b.stride()[:-1]):
        return 2 * b.shape[-1]
    return b.shape[-1]


def pack_factor(config: Any, epilogue: Any) -> int:
    """How many values of a matmul's result share one element."""
    quantizes = config is not None and config.c_mx_scale is not None and epilogue is not None
    return 2 if quantizes and epilogue.specs.name in ("QUANTIZE_MXFP4", "QUANTIZE_NVFP4") else 1


def matmul_shape(arguments: Arguments) -> list[int]:
    """`[rows, columns]`, or `[batch, rows, columns]` for batched operands and a ragged inner dimension."""
    a, b = arguments["a"], arguments["b"]
    packed = pack_factor(arguments.get("precision_config"), arguments.get("epilogue"))
    index = arguments.get("scatter_indx", arguments.get("gather_indx"))
    rows = a.shape[-2] if index is None else index.shape[0]
    columns = _columns(b) // _reduction(arguments.get("fused_activation")) // packed
    if "b_ragged_metadata" in arguments:
        return [arguments["b_ragged_metadata"].n_slices, rows, columns]
    if a.ndim == 3 or (b.ndim == 3 and "a_ragged_metadata" not in arguments and not guard_or_false(b.shape[0] == 1)):
        return [b.shape[0], rows, columns]
    return [rows, columns]


def _matmul(arguments: Arguments) -> list[Tensor]:
    from triton_kernels.tensor import dtype_to_torch_dtype

    if "c" in arguments:
        return []
    dtype = getattr(arguments.get("precision_config"), "out_dtype", None) or arguments["a"].dtype
    return [data_of(arguments["a"]).new_empty(matmul_shape(arguments), dtype=dtype_to_torch_dtype(dtype))]


def _reduce(arguments: Arguments) -> list[Tensor]:
    x = arguments["x"]
    rows, columns = (size for dim, size in enumerate(x.shape) if dim != arguments["dim"] % 3)
    columns //= _reduction(arguments.get("postprocess_fn1"))
    results = []
    if "y" not in arguments:
        packed = columns // arguments.get("y_value_pack_factor", 1)
        results.append(x.new_empty((rows, packed), dtype=arguments.get("y_dtype", x.dtype)))
    if arguments.get("y_has_mx", "x_mxscale" in arguments):
        block = arguments.get("y_microblock_size", MX_BLOCK_SIZE)
        n_blocks = (columns + block - 1) // block
        results.append(x.new_empty((rows, n_blocks), dtype=arguments.get("y_mx_scale_dtype", torch.uint8)))
    return results


def _swiglu(arguments: Arguments) -> list[Tensor]:
    a = arguments["a"]
    return [a.new_empty((*a.shape[:-1], a.shape[-1] // 2))]


EMPTY_RESULTS: dict[str, Callable[[Arguments], list[Tensor]]] = {
    "matmul": _matmul,
    "reduce": _reduce,
    "swiglu": _swiglu,
}
"""For each function, its results without None and without a caller's buffer."""
