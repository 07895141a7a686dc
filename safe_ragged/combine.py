"""From tokens to their rows, and the weighted sum back, as differentiable operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ._core.checks import FLOATS, check_devices, check_size, check_tensor, floats_for
from ._core.dispatch import can_skip_operator
from ._ops.backend import backend_for
from ._ops.registration import define, fake_gradients, place_gradients
from .routing import Routing


def row_weights(weights: Tensor, scatter_indx: Tensor) -> Tensor:
    """`[rows]`: each row's routing weight. After the last kept row the values mean nothing."""
    return weights.reshape(-1)[scatter_indx.clamp(min=0)]


def fill_unused(rows: Tensor, is_kept: Tensor) -> Tensor:
    """Give a caller's function ordinary values in the rows where `is_kept`, `[rows, 1]`, is false.

    Their gradient is 0, but on a row of zeros a norm's derivative is NaN, and would reach the function's parameters.
    """
    ramp = 0.25 + torch.arange(rows.shape[1], device=rows.device) % 7 / 14  # if the first row is not kept
    # Inductor in PyTorch 2.11 cannot slice a length that depends on data.
    first = slice(1) if guard_or_false(rows.shape[0] > 0) else torch.zeros_like(is_kept[:, 0], dtype=torch.int64)
    return torch.where(is_kept, rows, torch.where(is_kept[first], rows.detach()[first], ramp.type_as(rows)))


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
    backend, grad = backend_for(rows), grad.contiguous()  # other strides, as after `sum`, would compile other kernels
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
    """`weighted_sum` for checked arguments. The rows and their indices may end at the last kept one."""
    tensors = rows, weights, routing.scatter_indx, routing.gather_indx, routing.row_indx
    return (_combine if can_skip_operator(*tensors) else torch.ops.safe_ragged.combine)(*tensors)


def weighted_sum(rows: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """Sum each token's rows by its weights, in float32 and in a fixed order. Differentiable in both.

    Args:
        rows: `[tokens * k, width]`, in the order of `routing`. Those after the last kept one are not read.
        weights: `[tokens, k]`. A dropped slot adds nothing, whatever its weight.
        routing: From `route` or `topk_route`.

    Returns:
        `[tokens, width]`, in the dtype of `rows`.

    >>> from safe_ragged import route
    >>> weighted_sum(torch.tensor([[10.0], [20.0]]), torch.tensor([[0.75, 0.25]]), route(torch.tensor([[1, 0]]), 2))
    tensor([[17.5000]])
    """
    if not isinstance(routing, Routing):
        raise TypeError(f"routing: expected a Routing, got {type(routing).__name__}")
    check_tensor("rows", rows, ("tokens * k", "width"), floats_for(rows))
    check_tensor("weights", weights, ("tokens", "k"), FLOATS if rows.dtype in FLOATS else floats_for(rows))
    indices = {"scatter_indx": routing.scatter_indx, "gather_indx": routing.gather_indx}
    check_tensor("routing.row_indx", routing.row_indx, ("tokens", "k"), (torch.int32,))
    for dim in (0, 1):
        check_size("weights", weights, dim, routing.row_indx.shape[dim], "as in routing.row_indx")
    check_size("rows", rows, 0, weights.shape[0] * weights.shape[1], "tokens * k")
    for name, index in indices.items():
        check_tensor(f"routing.{name}", index, ("tokens * k",), (torch.int32,))
        check_size(f"routing.{name}", index, 0, rows.shape[0], "tokens * k")
    check_devices("rows", rows, weights=weights, routing=routing.row_indx, **indices)
    return combine(rows, weights, routing)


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
