"""The ragged matmul: each slice of the rows times its own matrix."""

from __future__ import annotations

import torch
from torch import Tensor

from ._core.checks import INTEGERS, check_count, check_devices, check_size, check_tensor, floats_for
from ._core.dispatch import autocast, can_skip_operator
from ._core.limits import MAX_SLOTS
from ._ops import matmul as operators
from .metadata import RaggedTensorMetadata, check_metadata
from .weights import Projection, QuantizedWeights, check_projection, flatten_packing


def project(
    x: Tensor,
    projection: Projection,
    metadata: RaggedTensorMetadata,
    gather_indx: Tensor | None = None,
    row_indx: Tensor | None = None,
) -> Tensor:
    """`ragged_matmul` for checked arguments."""
    slices = metadata.slice_sizes, metadata.slice_offs, metadata.block_schedule_data
    tensors = (x, projection.values, projection.bias, *slices, gather_indx, row_indx)
    packing = () if projection.scales is None else flatten_packing(projection)
    is_direct = can_skip_operator(*tensors, projection.scales, projection.extra)
    return (operators.ragged_matmul if is_direct else torch.ops.safe_ragged.ragged_matmul)(*tensors, *packing)


def ragged_matmul(
    x: Tensor,
    w: Tensor | QuantizedWeights,
    metadata: RaggedTensorMetadata,
    *,
    bias: Tensor | None = None,
    gather_indx: Tensor | None = None,
) -> Tensor:
    """Multiply slice `i` of the rows by `w[i]`. Differentiable in `x`, `bias`, and `w` unless it is quantised.

    Args:
        x: `[rows, in]`; with `gather_indx`, `[tokens, in]`.
        w: `[slices, in, out]`, in any strides, or quantised. With remapped metadata it may end at the largest id that
            is in use.
        metadata: The slices. One is cut at the last row, and where another starts.
        bias: `[slices, out]`, added to each row of its slice.
        gather_indx: `[rows]`: row `r` is `x[gather_indx[r]]`, or zeros for an index outside `x`.

    Returns:
        `[rows, out]`. A row in no slice is zeros.

    >>> from safe_ragged import make_ragged_tensor_metadata
    >>> metadata = make_ragged_tensor_metadata(torch.tensor([1, 2]), 4)
    >>> ragged_matmul(torch.ones(4, 1), torch.tensor([[[2.0]], [[3.0]]]), metadata).tolist()
    [[2.0], [3.0], [3.0], [0.0]]
    """
    x, w, bias = autocast(x, w, bias)
    check_tensor("x", x, ("rows", "in"), floats_for(x))
    projection = check_projection("w", w, "bias", bias, x)
    check_size("w", w, 1, x.shape[1], "the width of x")
    check_metadata("metadata", metadata)
    n_slices = metadata.slice_sizes.shape[0]
    if w.shape[0] > n_slices:
        raise ValueError(f"w: expected at most {n_slices} matrices, one for each slice, got {list(w.shape)}")
    check_count("len(x)", x.shape[0], 0, MAX_SLOTS)
    if gather_indx is not None:
        check_tensor("gather_indx", gather_indx, ("rows",), INTEGERS)
        check_count("len(gather_indx)", gather_indx.shape[0], 0, MAX_SLOTS)
    check_devices("x", x, metadata=metadata.slice_sizes, gather_indx=gather_indx)
    return project(x, projection, metadata, gather_indx)
