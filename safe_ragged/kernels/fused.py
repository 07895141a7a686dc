"""Which kernels a call of the fused expert layer takes, forward and backward. `reference.fused` has the shapes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..formats import Gate, Slices, layout_for_rows
from ..weights import Projection
from . import hopper
from .decoding import decode, suits_decode
from .gemm.gates import gate_backward
from .gemm.ragged import gated_matmul, input_gradient, matmul
from .gemm.weight_grad import weight_grad
from .routing import route
from .rows import combine, slice_sum, slot_dots, spread_tokens
from .runtime import empty, replayed
from .runtime.dependent import side_by_side

# What the backward pass may add to its peak memory, to move rows beside its matmuls.
_MOST_BYTES_FOR_OVERLAP = 2**28


def sort(expert_ids: Tensor, n_experts: int, expert_map: Tensor | None) -> tuple[Slices, Tensor, Tensor]:
    """The slices, `gather_indx` and `row_indx`."""
    base, _, gather_indx, row_indx = route(expert_ids, n_experts, expert_map)
    sizes, offs, block_offs, schedule = layout_for_rows(n_experts, expert_ids.numel()).views(base)
    return Slices(sizes, offs, schedule, block_offs), gather_indx, row_indx


@replayed
def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    gate: Gate,
    save: bool,
) -> tuple[Tensor, Tensor]:
    pre = None
    if not save and hopper.suits(x, expert_ids, up, down, gate):
        out = hopper.experts(x, expert_ids, weights, up, down, expert_map, gate)
    elif not save and suits_decode(x, expert_ids, up, down):
        out = decode(x, expert_ids, weights, up, down, expert_map, gate)
    else:
        slices, gather_indx, row_indx = sort(expert_ids, up.shape[0], expert_map)
        hidden, pre = gated_matmul(x, up, slices, gather_indx, gate, save=save)
        out = combine(matmul(hidden, down, slices), row_indx, weights)
    return out, empty(x, (0, up.shape[2])) if pre is None else pre


def _both(product: Any, mover: Any, needs: tuple[bool, bool]) -> tuple[Any, Any]:
    """The results of a matmul and of an independent move of rows, each only if `needs` asks."""
    if all(needs):
        return side_by_side(product, mover)
    return product() if needs[0] else None, mover() if needs[1] else None


def _back_through_up(
    d_pre: Tensor, x: Tensor, up: Projection, slices: Slices, row_indx: Tensor, need_x: bool, need_w_up: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `x` and `w_up`. Each takes `[rows, hidden]` on the way, and together they hold both at once."""
    d_rows, x_rows = _both(
        partial(input_gradient, d_pre, up, slices), partial(spread_tokens, x, row_indx, None), (need_x, need_w_up)
    )
    d_w_up, d_x = _both(
        partial(weight_grad, x_rows, d_pre, slices, up.values),
        partial(combine, d_rows, row_indx, None),
        (need_w_up, need_x),
    )
    return d_x, d_w_up


@replayed
def experts_backward(
    grad: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    pre: Tensor,
    gate: Gate,
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    need_x, need_weights, need_w_up, need_w_down, need_b_up, need_b_down = needs
    need_pre = need_x or need_w_up or need_b_up
    slices, gather_indx, row_indx = sort(expert_ids, up.shape[0], expert_map)
    d_w_down = d_b_up = d_b_down = bias_dots = d_weights = None
    d_pre: Any = None
    hidden: Any = None

    # The routing weights scale the gradient, as in a loop over experts: in float16 they could take the activation out
    # of range. The activation's own gradient is needed before they apply, and so gets float32's range.
    wide = torch.float32 if x.dtype == torch.float16 else x.dtype
    d_hidden, grad_rows = _both(
        partial(input_gradient, grad, down, slices, gather_indx, dtype=wide),
        partial(spread_tokens, grad, row_indx, weights),
        (need_pre or need_weights, need_w_down or need_b_down),
    )
    if need_weights and down.bias is not None:
        bias_dots = slot_dots(grad, down.bias, expert_ids, expert_map)
    if need_pre or need_weights or need_w_down:
        if pre.shape[0] != gather_indx.shape[0]:
            pre = matmul(x, up, slices, gather_indx)
        wanted = need_pre, need_w_down, need_weights
        d_pre, hidden, d_weights = gate_backward(pre, d_hidden, weights, bias_dots, row_indx, gate, wanted)
    if need_w_down:
        d_w_down = weight_grad(hidden, grad_rows, slices, down.values)
    if need_b_down:
        d_b_down = slice_sum(grad_rows, slices.sizes, slices.offs, None)
    del grad_rows, d_hidden, hidden  # before the next rows of that size are allocated

    back = partial(_back_through_up, d_pre, x, up, slices, row_indx)
    if row_indx.numel() * x.shape[1] * x.element_size() <= _MOST_BYTES_FOR_OVERLAP:
        d_x, d_w_up = back(need_x, need_w_up)
    else:
        d_x, d_w_up = back(need_x, False)[0], back(False, need_w_up)[1]
    if need_b_up:
        d_b_up = slice_sum(d_pre, slices.sizes, slices.offs, None)
    return d_x, d_weights, d_w_up, d_w_down, d_b_up, d_b_down
