"""The ragged matmul: each slice of the rows times its own matrix."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._core.checks import INTEGERS, check_count, check_devices, check_size, check_tensor, floats_for
from ._core.dispatch import autocast, can_skip_operator, require
from ._core.limits import MAX_SLOTS
from ._ops.backend import backend_for
from ._ops.registration import define, fake_gradients, place_gradients
from .metadata import RaggedTensorMetadata, check_metadata
from .weights import Projection, QuantizedWeights, check_projection, flatten_packing, rebuild


def _as_int32(gather_indx: Tensor | None) -> Tensor | None:
    if gather_indx is not None and gather_indx.dtype != torch.int32:
        gather_indx = gather_indx.long().clamp(-1, 2**31 - 1).int()
    return None if gather_indx is None else gather_indx.contiguous()


def _ragged_matmul(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    slice_sizes: Tensor,
    slice_offs: Tensor,
    block_schedule: Tensor,
    gather_indx: Tensor | None,
    row_indx: Tensor | None,
    scales: Tensor | None = None,
    zero_points: Tensor | None = None,
    scheme: str = "dense",
) -> Tensor:
    """`row_indx` is the inverse of `gather_indx`, where the caller has it. It saves the backward pass a sort.

    `block_schedule` is not read: a schedule that disagreed with the sizes would leave rows unwritten.
    """
    if w.shape[0] < slice_sizes.shape[0]:
        message = "w: expected a matrix for every slice that has rows, got fewer"
        require((slice_sizes[w.shape[0] :] <= 0).all(), message, may_wait=False)
    slices = slice_sizes[: w.shape[0]].contiguous(), slice_offs.contiguous()
    projection = rebuild(w, bias, scales, zero_points, scheme)
    return backend_for(x).ragged_matmul(x, projection, *slices, _as_int32(gather_indx))


def _ragged_matmul_fake(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    gather_indx = others[4]
    n_out = rebuild(w, None, *others[6:]).shape[2]
    return x.new_empty(((x if gather_indx is None else gather_indx).shape[0], n_out))


def _ragged_matmul_backward(
    grad: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    slice_sizes: Tensor,
    slice_offs: Tensor,
    block_schedule: Tensor,
    gather_indx: Tensor | None,
    row_indx: Tensor | None,
    needs: list[bool],
    scales: Tensor | None = None,
    zero_points: Tensor | None = None,
    scheme: str = "dense",
) -> list[Tensor]:
    backend, gather_indx = backend_for(x), _as_int32(gather_indx)
    slices = slice_sizes[: w.shape[0]].contiguous(), slice_offs.contiguous()
    projection = rebuild(w, bias, scales, zero_points, scheme)
    d_x, *others = backend.ragged_matmul_backward(grad.contiguous(), x, projection, *slices, gather_indx, tuple(needs))
    if d_x is not None and row_indx is not None:
        d_x = backend.combine(d_x, row_indx, None)
    elif d_x is not None and gather_indx is not None:
        d_x = backend.sum_into_sources(d_x, gather_indx, x.shape[0])
    return [gradient for gradient in (d_x, *others) if gradient is not None]


def _ragged_matmul_backward_fake(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments[:3], arguments[8])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scheme = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    packing = () if ctx.scheme == "dense" else (*inputs[8:], ctx.scheme)
    gradients = torch.ops.safe_ragged.ragged_matmul_backward(grad, *inputs[:8], needs, *packing)
    return place_gradients(gradients, needs, len(inputs) + 1)


define("ragged_matmul", _ragged_matmul, _ragged_matmul_fake, _gradients, _save)
define("ragged_matmul_backward", _ragged_matmul_backward, _ragged_matmul_backward_fake)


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
    packing: tuple[Any, ...] = () if projection.scales is None else flatten_packing(projection)
    run = _ragged_matmul if can_skip_operator(*tensors, *packing[:2]) else torch.ops.safe_ragged.ragged_matmul
    return run(*tensors, *packing)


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
