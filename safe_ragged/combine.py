"""From tokens to their rows, and the weighted sum back, as differentiable operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .backend import backend_for
from .dispatch import can_skip_operator
from .operators import define, fake_gradients, place_gradients
from .routing import Routing


def row_weights(weights: Tensor, scatter_indx: Tensor) -> Tensor:
    """`[rows]`: each row's routing weight. After the last kept row the values mean nothing."""
    return weights.reshape(-1)[scatter_indx.clamp(min=0)]


def fill_unused(rows: Tensor, is_kept: Tensor) -> Tensor:
    """Give a caller's function ordinary values in the rows where `is_kept`, `[rows, 1]`, is false.

    Their gradient is 0, but on a row of zeros a norm's derivative is NaN, and would reach the function's parameters.
    """
    ramp = 0.25 + torch.arange(rows.shape[1], device=rows.device) % 7 / 14  # if the first row is not kept
    return torch.where(is_kept, rows, torch.where(is_kept[:1], rows[:1].detach(), ramp.to(rows.dtype)))


def _combine(rows: Tensor, weights: Tensor, scatter_indx: Tensor, gather_indx: Tensor, row_indx: Tensor) -> Tensor:
    return backend_for(rows).combine(rows, row_indx, weights)


def _combine_fake(rows: Tensor, weights: Tensor, *indices: Tensor) -> Tensor:
    return rows.new_empty((weights.shape[0], rows.shape[1]))


def _combine_backward(
    grad: Tensor,
    rows: Tensor,
    weights: Tensor,
    scatter_indx: Tensor,
    gather_indx: Tensor,
    row_indx: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    backend = backend_for(rows)
    gradients = []
    if needs[0]:
        gradients.append(backend.spread(grad, gather_indx, row_weights(weights, scatter_indx)))
    if needs[1]:
        gradients.append(backend.slot_dots(grad, rows, row_indx).to(weights.dtype))
    return gradients


def _combine_backward_fake(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments[:2], arguments[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:2])
    return place_gradients(torch.ops.safe_ragged.combine_backward(grad, *inputs, needs), needs, len(inputs))


define("combine", _combine, _combine_fake, _gradients, _save)
define("combine_backward", _combine_backward, _combine_backward_fake)


def combine(rows: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """Sum `rows`, `[rows, width]`, by `weights`, `[tokens, k]`, to `[tokens, width]`."""
    tensors = rows, weights, routing.scatter_indx, routing.gather_indx, routing.row_indx
    return (_combine if can_skip_operator(*tensors) else torch.ops.safe_ragged.combine)(*tensors)


def _spread(x: Tensor, gather_indx: Tensor, row_indx: Tensor) -> Tensor:
    return backend_for(x).spread(x, gather_indx, None)


def _spread_backward(grad: Tensor, row_indx: Tensor) -> Tensor:
    return backend_for(grad).combine(grad, row_indx, None)


def _rows_fake(x: Tensor, indices: Tensor, *others: Tensor) -> Tensor:
    return x.new_empty((indices.shape[0], x.shape[1]))


def _save_spread(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[2])


def _spread_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.safe_ragged.spread_backward(grad, *ctx.saved_tensors), None, None


define("spread", _spread, _rows_fake, _spread_gradients, _save_spread)
define("spread_backward", _spread_backward, _rows_fake)


def spread(x: Tensor, routing: Routing) -> Tensor:
    """`x[routing.gather_indx]`, with a backward pass that sums in a fixed order, where PyTorch's uses atomics."""
    tensors = x, routing.gather_indx, routing.row_indx
    return (_spread if can_skip_operator(*tensors) else torch.ops.safe_ragged.spread)(*tensors)
