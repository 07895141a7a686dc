"""Which kernels a call of the fused expert layer takes, forward and backward. `reference.fused` has the shapes."""

from typing import Any

import torch
from torch import Tensor

from ..formats import Gate, Slices, layout_for_rows
from ..weights import Projection
from . import hopper
from .decoding import decode, suits_decode
from .low_rank import factor_gradient, update, weigh_rows
from .products import Order, gate_gradient, gated_matmul, input_gradient, matmul, weight_grad, wide_dtype
from .routing import route
from .rows import combine, slice_sum, slot_dots, spread_tokens
from .runtime import empty, replayed


def sort(expert_ids: Tensor, n_experts: int, expert_map: Tensor | None) -> Order:
    base, scatter_indx, gather_indx, row_indx = route(expert_ids, n_experts, expert_map)
    sizes, offs, block_offs, schedule = layout_for_rows(n_experts, expert_ids.numel()).views(base)
    return Order(Slices(sizes, offs, schedule, block_offs), gather_indx, row_indx, scatter_indx)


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
    invariant: bool,
) -> tuple[Tensor, ...]:
    """Tensor cores sum in one order whatever the tile, so an `invariant` call only avoids the matrix-vector kernels."""
    pre, kept, is_plain_inference = None, [], not (save or up.low_rank or down.low_rank)
    if is_plain_inference and hopper.suits(x, expert_ids, up, down, gate):
        out = hopper.experts(x, expert_ids, weights, up, down, expert_map, gate, invariant)
    elif is_plain_inference and suits_decode(x, expert_ids, up, down, invariant):
        out = decode(x, expert_ids, weights, up, down, expert_map, gate, invariant)
    else:
        slices, gather_indx, row_indx, _ = sort(expert_ids, up.shape[0], expert_map)
        up_update = update(x, up.low_rank, slices, gather_indx, zero_rest=save)
        hidden, pre = gated_matmul(x, up, slices, gather_indx, gate, save=save, update=up_update)
        down_update = update(hidden, down.low_rank, slices, zero_rest=save)
        out = combine(matmul(hidden, down, slices, update=down_update), row_indx, weights)
        kept = [its.rows for its in (up_update, down_update) if its and save]
    return out, empty(x, (0, up.shape[2])) if pre is None else pre, *kept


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
    need_x, need_weights, need_w_up, need_w_down, need_b_up, need_b_down = needs[:6]
    need_up_a, need_up_b, need_down_a, need_down_b = needs[6:] or (False,) * 4
    need_pre = need_x or need_w_up or need_b_up or need_up_a or need_up_b
    slices, gather_indx, row_indx, _ = order = sort(expert_ids, up.shape[0], expert_map)
    d_x = d_w_up = d_w_down = d_b_up = d_b_down = d_weights = d_up_a = d_up_b = d_down_a = d_down_b = None
    d_pre: Any = None
    hidden: Any = None
    lora_up: Any = up.low_rank
    lora_down: Any = down.low_rank

    # The routing weights may scale the activation or the gradient. The first saves a pass over the rows, but in float16
    # it could leave the range, and a bias needs the second. A frozen bias counts too, so that freezing changes no bits.
    weighs = x.dtype != torch.float16 and down.bias is None
    down_back: Any = None
    if need_pre or need_weights or need_down_a:
        down_back = update(grad, lora_down, slices, gather_indx, transposed=True, dtype=wide_dtype(x))
    if need_pre or need_weights or need_w_down or need_down_a:
        if pre.shape[0] != row_indx.numel():
            pre = matmul(x, up, slices, gather_indx)
        dots = slot_dots(grad, down.bias, expert_ids, expert_map) if need_weights and down.bias is not None else None
        wanted = need_pre, need_w_down or need_down_a, need_weights
        d_pre, hidden, d_weights = gate_gradient(grad, down, order, pre, weights, gate, wanted, dots, down_back, weighs)
    if weighs and need_w_down:
        d_w_down = weight_grad(hidden, grad, slices, down.values, gather_indx, side=1)
    elif need_w_down or need_b_down:
        grad_rows = spread_tokens(grad, row_indx, weights)
        d_w_down = weight_grad(hidden, grad_rows, slices, down.values) if need_w_down else None
        d_b_down = slice_sum(grad_rows, slices.sizes, slices.offs, None) if need_b_down else None
        del grad_rows
    if need_down_a:
        narrow = down_back.rows if weighs else weigh_rows(down_back.rows, row_indx, weights, x.dtype)
        d_down_a = factor_gradient(hidden, None, narrow, slices, lora_down.a)
    if need_down_b:
        narrow = weigh_rows(lora_down.rows, row_indx, weights, wide_dtype(x))
        d_down_b = factor_gradient(grad, gather_indx, narrow, slices, lora_down.b, transposed=True)
    del hidden  # before the next rows of that size are allocated

    up_back: Any = update(d_pre, lora_up, slices, transposed=True) if need_x or need_up_a else None
    if need_up_a:
        d_up_a = factor_gradient(x, gather_indx, up_back.rows, slices, lora_up.a)
    if need_up_b:
        d_up_b = factor_gradient(d_pre, None, lora_up.rows, slices, lora_up.b, transposed=True)
    if need_x:
        d_x = combine(input_gradient(d_pre, up, slices, update=up_back), row_indx, None)
    if need_w_up:
        d_w_up = weight_grad(x, d_pre, slices, up.values, gather_indx)
    if need_b_up:
        d_b_up = slice_sum(d_pre, slices.sizes, slices.offs, None)
    return (d_x, d_weights, d_w_up, d_w_down, d_b_up, d_b_down, d_up_a, d_up_b, d_down_a, d_down_b)[: len(needs)]
