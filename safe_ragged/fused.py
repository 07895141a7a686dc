"""The expert layer as one operator, for the activations that the kernels know.

The backward pass keeps only the inputs and the pre-activation. It sorts the slots again, recomputes the activation,
and takes the gradient of the routing weights at the inner width, so the experts' outputs are never saved.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .checks import is_exporting
from .combine import row_weights
from .dispatch import backend_for, can_skip_operator, needs_grad, replayed
from .formats import Gate, Slices, layout_for_rows
from .operators import define, fake_gradients, place_gradients
from .reference.routing import local_ids

_N_DIFFERENTIABLE = 6
# What the backward pass may add to its peak memory, to move rows beside its matmuls.
_MOST_BYTES_FOR_OVERLAP = 2**28


def _sort(
    backend: Any, expert_ids: Tensor, n_experts: int, expert_map: Tensor | None
) -> tuple[Slices, Tensor, Tensor, Tensor]:
    base, scatter_indx, gather_indx, row_indx = backend.route(expert_ids, n_experts, expert_map)
    sizes, offs, _, schedule = layout_for_rows(n_experts, expert_ids.numel()).views(base)
    return Slices(sizes, offs, schedule), scatter_indx, gather_indx, row_indx


@replayed
def _experts(
    x: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
    alpha: float,
    limit: float,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the pre-activation, which has no rows unless `save` asks for it."""
    backend, gate = backend_for(x), Gate(activation, alpha, limit)
    pre = None
    if not save and backend.NAME == "triton" and backend.suits_decode(expert_ids, w_up):
        out = backend.decode(x, expert_ids, weights, w_up, w_down, b_up, b_down, expert_map, gate)
    else:
        slices, _, gather_indx, row_indx = _sort(backend, expert_ids, w_up.shape[0], expert_map)
        hidden, pre = backend.gated_matmul(x, w_up, slices, b_up, gather_indx, gate, save=save)
        out = backend.combine(backend.matmul(hidden, w_down, slices, b_down), row_indx, weights)
    return out, x.new_empty((0, w_up.shape[2])) if pre is None else pre


def _experts_fake(x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    n_rows = weights.shape[0] * weights.shape[1] if others[-1] else 0
    return x.new_empty((x.shape[0], w_down.shape[2])), x.new_empty((n_rows, w_up.shape[2]))


def _both(
    backend: Any, matmul: Callable[[], Tensor], mover: Callable[[], Tensor], needs: tuple[bool, bool]
) -> tuple[Any, Any]:
    """The results of two independent steps, each only if `needs` asks."""
    if all(needs) and backend.NAME == "triton":
        return backend.side_by_side(matmul, mover)
    return matmul() if needs[0] else None, mover() if needs[1] else None


def _back_through_up(
    backend: Any, d_pre: Any, x: Tensor, w_up: Tensor, slices: Slices, row_indx: Tensor, need_x: bool, need_w_up: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `x` and `w_up`. Each takes `[rows, hidden]` on the way, and together they hold both at once."""
    d_rows, x_rows = _both(
        backend,
        partial(backend.matmul, d_pre, w_up.mT, slices),
        partial(backend.spread_tokens, x, row_indx),
        (need_x, need_w_up),
    )
    d_w_up, d_x = _both(
        backend,
        partial(backend.weight_grad, x_rows, d_pre, slices, w_up),
        partial(backend.combine, d_rows, row_indx),
        (need_w_up, need_x),
    )
    return d_x, d_w_up


@replayed
def _experts_backward(
    grad: Tensor,
    x: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    pre: Tensor,
    activation: str,
    alpha: float,
    limit: float,
    needs: list[bool],
) -> list[Tensor]:
    backend, gate, n_experts = backend_for(x), Gate(activation, alpha, limit), w_up.shape[0]
    need_x, need_weights, need_w_up, need_w_down, need_b_up, need_b_down = needs
    need_pre = need_x or need_w_up or need_b_up
    slices, scatter_indx, gather_indx, row_indx = _sort(backend, expert_ids, n_experts, expert_map)
    d_w_down = d_b_up = d_b_down = d_pre = d_weights = weighted = None
    if grad.stride(1) != 1:  # as after `sum`; the matmul would load it element by element
        grad = grad.contiguous()

    d_hidden, grad_rows = _both(
        backend,
        partial(backend.matmul, grad, w_down.mT, slices, None, gather_indx),
        partial(backend.spread_tokens, grad, row_indx),
        (need_pre or need_weights, need_w_down or need_b_down),
    )
    if need_pre or need_weights or need_w_down:
        if pre.shape[0] != gather_indx.shape[0]:  # an exported program saves nothing
            pre = backend.matmul(x, w_up, slices, b_up, gather_indx)
        wanted = need_pre, need_w_down, need_weights
        dtype = weights.dtype if b_down is None else torch.promote_types(x.dtype, torch.float32)
        d_pre, weighted, d_weights = backend.gate_backward(
            pre.contiguous(), d_hidden, weights, row_indx, gate, wanted, dtype
        )
    if d_weights is not None and b_down is not None:
        d_weights += backend.slot_dots(grad, b_down, local_ids(expert_ids, n_experts, expert_map).int())
        d_weights = d_weights.to(weights.dtype)
    if need_w_down:
        d_w_down = backend.weight_grad(weighted, grad_rows, slices, w_down)
    if need_b_down:
        d_b_down = backend.slice_sum(grad_rows, slices.sizes, slices.offs, scale=row_weights(weights, scatter_indx))
    del grad_rows, d_hidden, weighted  # before the next rows of that size are allocated

    back = partial(_back_through_up, backend, d_pre, x, w_up, slices, row_indx)
    if backend.NAME == "triton" and x.nbytes * row_indx.shape[1] <= _MOST_BYTES_FOR_OVERLAP:
        d_x, d_w_up = back(need_x, need_w_up)
    else:
        d_x, d_w_up = back(need_x, False)[0], back(False, need_w_up)[1]
    if need_b_up:
        d_b_up = backend.slice_sum(d_pre, slices.sizes, slices.offs)
    return [gradient for gradient in (d_x, d_weights, d_w_up, d_w_down, d_b_up, d_b_down) if gradient is not None]


def _experts_backward_fake(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments[:_N_DIFFERENTIABLE], arguments[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, activation, alpha, limit, _ = inputs
    ctx.gate, ctx.n_inputs = (activation, alpha, limit), len(inputs)
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, unused: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * ctx.n_inputs
    needs = list(ctx.needs_input_grad[:_N_DIFFERENTIABLE])
    gradients = torch.ops.safe_ragged.experts_backward(grad, *ctx.saved_tensors, *ctx.gate, needs)
    return place_gradients(gradients, needs, ctx.n_inputs)


define("experts", _experts, _experts_fake, _gradients, _save)
define("experts_backward", _experts_backward, _experts_backward_fake)


def fused_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    expert_map: Tensor | None,
    gate: Gate,
) -> Tensor:
    """`moe_experts` for checked arguments and a fused activation."""
    tensors = x, weights, w_up, w_down, b_up, b_down, expert_ids, expert_map
    # A program is mostly exported for inference, though its parameters ask for gradients.
    save = needs_grad(*tensors) and not is_exporting()
    run = _experts if can_skip_operator(*tensors) else torch.ops.safe_ragged.experts
    return run(*tensors, gate.kind, gate.alpha, gate.limit, save)[0]
