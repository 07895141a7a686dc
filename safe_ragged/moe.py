"""The expert layer: route, project up, activate, project down, and sum."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .activations import Activation, fused_gate
from .checks import FLOATS, check_count, check_devices, check_size, check_tensor
from .combine import combine
from .dispatch import autocast
from .formats import MAX_SLICES
from .fused import fused_experts
from .matmul import check_activations, project
from .reference.gates import apply_gate
from .routing import Routing, check_route_arguments, route
from .weights import QuantizedWeights, check_projection


def _check_rows(name: str, result: Tensor, x: Tensor, n_rows: int, width: int) -> Tensor:
    """Check what a caller's function returned, and bring it to the layer's dtype."""
    check_tensor(name, result, ("rows", "width"), (*FLOATS, torch.float64))
    check_size(name, result, 0, n_rows, "tokens * k")
    check_size(name, result, 1, width, "the width that the next step takes")
    check_devices("x", x, **{name: result})
    return result.to(x.dtype)


def _fill_unused(rows: Tensor, routing: Routing) -> Tensor:
    """Give a caller's function ordinary values in the rows after the last kept one.

    Their gradient is 0, but on a row of zeros a norm's derivative is NaN, and would reach the function's parameters.
    """
    is_kept = (routing.scatter_indx >= 0)[:, None]
    ramp = 0.25 + torch.arange(rows.shape[1], device=rows.device) % 7 / 14  # if no row is kept
    return torch.where(is_kept, rows, torch.where(is_kept[:1], rows[:1].detach(), ramp.to(rows.dtype)))


def run_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_up: Tensor | QuantizedWeights,
    w_down: Tensor | QuantizedWeights,
    b_up: Tensor | None,
    b_down: Tensor | None,
    activation: Activation,
    expert_map: Tensor | None = None,
    after: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`moe_experts`, with a function `after` on the experts' output rows, before they are weighted."""
    x, w_up, w_down, b_up, b_down = autocast(x, w_up, w_down, b_up, b_down)
    check_activations("x", x, ("tokens", "hidden"))
    check_route_arguments(expert_ids, expert_map)
    check_size("expert_ids", expert_ids, 0, x.shape[0], "the tokens of x")
    check_tensor("weights", weights, ("tokens", "k"), (*FLOATS, x.dtype) if x.dtype not in FLOATS else FLOATS)
    check_size("weights", weights, 0, x.shape[0], "the tokens of x")
    check_size("weights", weights, 1, expert_ids.shape[1], "the k of expert_ids")
    check_devices("x", x, expert_ids=expert_ids, weights=weights)
    up = check_projection("w_up", w_up, "b_up", b_up, x)
    down = check_projection("w_down", w_down, "b_down", b_down, x)
    n_experts = check_count("len(w_up), the expert count", w_up.shape[0], 1, MAX_SLICES)
    check_size("w_up", w_up, 1, x.shape[1], "the width of x")
    check_size("w_down", w_down, 0, n_experts, "the experts of w_up")
    check_size("w_down", w_down, 2, x.shape[1], "the width of x")

    gate = fused_gate(activation)
    if gate is not None:
        check_size("w_up", w_up, 2, 2 * w_down.shape[1], "twice the inner width of w_down")
        if after is None:
            return fused_experts(x, expert_ids, weights, up, down, expert_map, gate)

    routing = route(expert_ids, n_experts, expert_map=expert_map)
    rows = project(x, up, routing.metadata, routing.gather_indx, routing.row_indx)
    n_rows = rows.shape[0]
    if gate is not None:
        rows = apply_gate(rows, gate).to(x.dtype)
    elif callable(activation):
        rows = activation(_fill_unused(rows, routing))
        rows = _check_rows("the result of activation", rows, x, n_rows, w_down.shape[1])
    rows = project(rows, down, routing.metadata)
    if after is not None:
        rows = after(_fill_unused(rows, routing))
        rows = _check_rows("the result of the norm after the experts", rows, x, n_rows, x.shape[1])
    return combine(rows, weights, routing)


def moe_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_up: Tensor | QuantizedWeights,
    w_down: Tensor | QuantizedWeights,
    *,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    activation: Activation = "swiglu",
    expert_map: Tensor | None = None,
) -> Tensor:
    """Send each token through its experts, and sum their outputs by `weights`.

    Differentiable in `x`, `weights`, both biases, and each matrix that is not quantised.

    Args:
        x: `[tokens, hidden]`, in bfloat16, float16 or float32.
        expert_ids: `[tokens, k]`, as `route` takes them. A dropped slot adds nothing, whatever its weight.
        weights: `[tokens, k]`, in any of the three dtypes.
        w_up: `[experts, hidden, 2 * inner]`, in any strides, or quantised. With a callable, as wide as that takes.
        w_down: `[experts, inner, hidden]`, in any strides, or quantised.
        b_up: `[experts, 2 * inner]`.
        b_down: `[experts, hidden]`.
        activation: "swiglu", "geglu" or "geglu_tanh", with the gate in the first half, or a `ClampedSwiGLU`: these are
            fused. Any other callable maps `[tokens * k, width of w_up]` to `[tokens * k, inner]`, row by row.
        expert_map: As in `route`. The matrices and biases then hold the local experts.

    Returns:
        `[tokens, hidden]`, in the dtype of `x`, or in autocast's.

    >>> x, w_up, w_down = torch.ones(1, 1), torch.ones(2, 1, 1), torch.tensor([[[10.0]], [[20.0]]])
    >>> moe_experts(x, torch.tensor([[0, 1]]), torch.tensor([[0.75, 0.25]]), w_up, w_down, activation=torch.relu)
    tensor([[12.5000]])
    """
    return run_experts(x, expert_ids, weights, w_up, w_down, b_up, b_down, activation, expert_map)
