"""From tokens to their rows, and the weighted sum back."""

from __future__ import annotations

import torch
from torch import Tensor

from ._core.checks import FLOATS, check_devices, check_size, check_tensor, floats_for
from ._core.dispatch import can_skip_operator
from ._ops import rows as operators
from .routing import Routing


def combine(rows: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """`weighted_sum` for checked arguments. The rows and their indices may end at the last kept one."""
    tensors = rows, weights, routing.scatter_indx, routing.gather_indx, routing.row_indx
    return (operators.combine if can_skip_operator(*tensors) else torch.ops.safe_ragged.combine)(*tensors)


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


def spread(x: Tensor, routing: Routing) -> Tensor:
    """`x[routing.gather_indx]`, with a backward pass that sums in a fixed order, where PyTorch's uses atomics."""
    tensors = x, routing.gather_indx, routing.row_indx
    return (operators.spread if can_skip_operator(*tensors) else torch.ops.safe_ragged.spread)(*tensors)
