"""The weighted sum of each token's rows, as a differentiable operator."""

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
    """Sum `rows`, `[tokens * k, width]`, by `weights`, `[tokens, k]`, to `[tokens, width]`."""
    tensors = rows, weights, routing.scatter_indx, routing.gather_indx, routing.row_indx
    return (_combine if can_skip_operator(*tensors) else torch.ops.safe_ragged.combine)(*tensors)
