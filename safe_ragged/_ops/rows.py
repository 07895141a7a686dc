"""From tokens to their rows, and the weighted sum back."""

from __future__ import annotations

from torch import Tensor

from .backend import backend_for
from .registration import define, define_backward


def combine(rows: Tensor, weights: Tensor, scatter_indx: Tensor, gather_indx: Tensor, row_indx: Tensor) -> Tensor:
    return backend_for(rows).combine(rows, row_indx, weights)


def _combine_fake(rows: Tensor, weights: Tensor) -> Tensor:
    return rows.new_empty((weights.shape[0], rows.shape[1]))


def _combine_backward(
    grad: Tensor, rows: Tensor, weights: Tensor, scatter_indx: Tensor, gather_indx: Tensor, row_indx: Tensor,
    needs: list[bool],
) -> list[Tensor]:  # fmt: skip
    backend, grad = backend_for(rows), grad.contiguous()  # other strides, as after `sum`, would compile other kernels
    (need_rows, need_weights), gradients = needs, []
    if need_rows:
        gradients.append(backend.spread(grad, gather_indx, weights.reshape(-1)[scatter_indx.clamp(min=0)]))
    if need_weights:
        gradients.append(backend.slot_dots(grad, rows, row_indx).to(weights.dtype))
    return gradients


_COMBINE_BACKWARD = define_backward("combine_backward", _combine_backward, ("rows", "weights"))
define("combine", combine, _combine_fake, backward=_COMBINE_BACKWARD)


def spread(x: Tensor, gather_indx: Tensor, row_indx: Tensor) -> Tensor:
    return backend_for(x).spread(x, gather_indx, None)


def _spread_fake(x: Tensor, gather_indx: Tensor) -> Tensor:
    return x.new_empty((gather_indx.shape[0], x.shape[1]))


def _spread_backward(grad: Tensor, row_indx: Tensor) -> Tensor:
    return backend_for(grad).combine(grad, row_indx, None)


def _spread_backward_fake(grad: Tensor, row_indx: Tensor) -> Tensor:
    return grad.new_empty((row_indx.shape[0], grad.shape[1]))


_SPREAD_BACKWARD = define_backward("spread_backward", _spread_backward, ("x",), fake=_spread_backward_fake)
define("spread", spread, _spread_fake, backward=_SPREAD_BACKWARD)
