"""The ragged matmul, and a linear map whose sums have the same order at any token count."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.dispatch import autocast, require
from ..weights import Projection, rebuild
from . import flops
from .autograd import Backward, present
from .backend import backend_for
from .registration import define, define_backward


def _as_int32(gather_indx: Tensor | None) -> Tensor | None:
    if gather_indx is not None and gather_indx.dtype != torch.int32:
        gather_indx = gather_indx.long().clamp(-1, 2**31 - 1).int()
    return None if gather_indx is None else gather_indx.contiguous()


def ragged_matmul(
    x: Tensor, w: Tensor, bias: Tensor | None,
    slice_sizes: Tensor, slice_offs: Tensor, block_schedule: Tensor,
    gather_indx: Tensor | None, row_indx: Tensor | None,
    scales: Tensor | None = None, zero_points: Tensor | None = None, scheme: str = "dense",
) -> Tensor:  # fmt: skip
    """`row_indx` is the inverse of `gather_indx`, where the caller has it. It saves the backward pass a sort.

    `block_schedule` is not read: a schedule that disagreed with the sizes would leave rows unwritten.
    """
    if w.shape[0] < slice_sizes.shape[0]:
        message = "w: expected a matrix for every slice that has rows, got fewer"
        require((slice_sizes[w.shape[0] :] <= 0).all(), message, may_wait=False)
    slices = slice_sizes[: w.shape[0]].contiguous(), slice_offs.contiguous()
    projection = rebuild(w, bias, scales, zero_points, scheme)
    return backend_for(x).ragged_matmul(x, projection, *slices, _as_int32(gather_indx))


def _ragged_matmul_fake(
    x: Tensor, w: Tensor, gather_indx: Tensor | None, scales: Tensor | None, zero_points: Tensor | None, scheme: str
) -> Tensor:
    n_rows = (x if gather_indx is None else gather_indx).shape[0]
    return x.new_empty((n_rows, rebuild(w, None, scales, zero_points, scheme).shape[2]))


def _ragged_matmul_backward(
    grad: Tensor, x: Tensor, w: Tensor, bias: Tensor | None,
    slice_sizes: Tensor, slice_offs: Tensor, block_schedule: Tensor,
    gather_indx: Tensor | None, row_indx: Tensor | None,
    needs: list[bool],
    scales: Tensor | None = None, zero_points: Tensor | None = None, scheme: str = "dense",
) -> list[Tensor]:  # fmt: skip
    backend, gather_indx = backend_for(x), _as_int32(gather_indx)
    slices = slice_sizes[: w.shape[0]].contiguous(), slice_offs.contiguous()
    projection = rebuild(w, bias, scales, zero_points, scheme)
    d_x, *others = backend.ragged_matmul_backward(grad.contiguous(), x, projection, *slices, gather_indx, tuple(needs))
    if d_x is not None and row_indx is not None:
        d_x = backend.combine(d_x, row_indx, None)
    elif d_x is not None and gather_indx is not None:
        d_x = backend.sum_into_sources(d_x, gather_indx, x.shape[0])
    return present((d_x, *others))


_DIFFERENTIABLE = "x", "w", "bias"
_BACKWARD = define_backward(
    "ragged_matmul_backward", _ragged_matmul_backward, _DIFFERENTIABLE, flops=flops.matmul_backward
)
define("ragged_matmul", ragged_matmul, _ragged_matmul_fake, flops=flops.matmul, backward=_BACKWARD)


def _invariant_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return backend_for(x).invariant_linear(x.contiguous(), Projection(w.T[None], None if bias is None else bias[None]))


def _invariant_linear_fake(x: Tensor, w: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], w.shape[0]))


def _linear_backward(grad: Tensor, needs: list[bool], x: Tensor, w: Tensor) -> list[Tensor]:
    need_x, need_w, need_bias = needs
    return present((grad @ w if need_x else None, grad.T @ x if need_w else None, grad.sum(0) if need_bias else None))


_LINEAR_BACKWARD = Backward(_linear_backward, _DIFFERENTIABLE, run=_linear_backward)
define("invariant_linear", _invariant_linear, _invariant_linear_fake, flops=flops.matmul, backward=_LINEAR_BACKWARD)


def invariant_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` in the dtype of `x`, `[tokens, in]`, or in autocast's. Each row's bits depend on that row alone."""
    (x,) = autocast(x)
    return torch.ops.safe_ragged.invariant_linear(x, w.to(x.dtype), None if bias is None else bias.to(x.dtype))
