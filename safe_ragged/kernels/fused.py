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
from .gemm.low_rank import factor_gradient, update, weigh_rows
from .gemm.product import Update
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
    invariant: bool,
) -> tuple[Tensor, ...]:
    """Tensor cores sum in one order whatever the tile, so an `invariant` call only avoids the matrix-vector kernels."""
    pre, kept, is_plain_inference = None, [], not (save or up.low_rank or down.low_rank)
    if is_plain_inference and hopper.suits(x, expert_ids, up, down, gate):
        out = hopper.experts(x, expert_ids, weights, up, down, expert_map, gate, invariant)
    elif is_plain_inference and suits_decode(x, expert_ids, up, down, invariant):
        out = decode(x, expert_ids, weights, up, down, expert_map, gate, invariant)
    else:
        slices, gather_indx, row_indx = sort(expert_ids, up.shape[0], expert_map)
        up_update = update(x, up.low_rank, slices, gather_indx, zero_rest=save)
        hidden, pre = gated_matmul(x, up, slices, gather_indx, gate, save=save, update=up_update)
        down_update = update(hidden, down.low_rank, slices, zero_rest=save)
        out = combine(matmul(hidden, down, slices, update=down_update), row_indx, weights)
        kept = [its.rows for its in (up_update, down_update) if its and save]
    return out, empty(x, (0, up.shape[2])) if pre is None else pre, *kept


def _both(product: Any, move_rows: Any, needs: tuple[bool, bool]) -> tuple[Any, Any]:
    """The results of a matmul and of an independent move of rows, each only if `needs` asks."""
    if all(needs):
        return side_by_side(product, move_rows)
    return product() if needs[0] else None, move_rows() if needs[1] else None


def _back_through_up(
    d_pre: Tensor,
    x: Tensor,
    up: Projection,
    back: Update | None,
    slices: Slices,
    row_indx: Tensor,
    need_x: bool,
    need_w_up: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `x` and `w_up`. Each takes `[rows, hidden]` on the way, and together they hold both at once."""
    d_rows, x_rows = _both(
        partial(input_gradient, d_pre, up, slices, update=back),
        partial(spread_tokens, x, row_indx, None),
        (need_x, need_w_up),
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
    need_x, need_weights, need_w_up, need_w_down, need_b_up, need_b_down = needs[:6]
    need_up_a, need_up_b, need_down_a, need_down_b = needs[6:] or (False,) * 4
    need_pre = need_x or need_w_up or need_b_up or need_up_a or need_up_b
    slices, gather_indx, row_indx = sort(expert_ids, up.shape[0], expert_map)
    d_w_down = d_b_up = d_b_down = bias_dots = d_weights = d_up_a = d_up_b = d_down_a = d_down_b = None
    d_pre: Any = None
    hidden: Any = None
    lora_up: Any = up.low_rank
    lora_down: Any = down.low_rank

    # The routing weights scale the gradient, as in a loop over experts: in float16 they could take the activation out
    # of range. The activation's own gradient is needed before they apply, and so gets float32's range.
    wide = torch.float32 if x.dtype == torch.float16 else x.dtype
    down_back: Any = update(grad, lora_down, slices, gather_indx, transposed=True, dtype=wide)
    d_hidden, grad_rows = _both(
        partial(input_gradient, grad, down, slices, gather_indx, dtype=wide, update=down_back),
        partial(spread_tokens, grad, row_indx, weights),
        (need_pre or need_weights, need_w_down or need_b_down),
    )
    if need_weights and down.bias is not None:
        bias_dots = slot_dots(grad, down.bias, expert_ids, expert_map)
    if need_pre or need_weights or need_w_down or need_down_a:
        if pre.shape[0] != gather_indx.shape[0]:
            pre = matmul(x, up, slices, gather_indx)
        wanted = need_pre, need_w_down or need_down_a, need_weights
        d_pre, hidden, d_weights = gate_backward(pre, d_hidden, weights, bias_dots, row_indx, gate, wanted)
    if need_w_down:
        d_w_down = weight_grad(hidden, grad_rows, slices, down.values)
    if need_b_down:
        d_b_down = slice_sum(grad_rows, slices.sizes, slices.offs, None)
    if need_down_a:
        narrow = weigh_rows(down_back.rows, row_indx, weights, x.dtype)
        d_down_a = factor_gradient(hidden, None, narrow, slices, lora_down.a)
    if need_down_b:
        narrow = weigh_rows(lora_down.rows, row_indx, weights, wide)
        d_down_b = factor_gradient(grad, gather_indx, narrow, slices, lora_down.b, transposed=True)
    del grad_rows, d_hidden, hidden  # before the next rows of that size are allocated

    up_back: Any = update(d_pre, lora_up, slices, transposed=True) if need_x or need_up_a else None
    if need_up_a:
        d_up_a = factor_gradient(x, gather_indx, up_back.rows, slices, lora_up.a)
    if need_up_b:
        d_up_b = factor_gradient(d_pre, None, lora_up.rows, slices, lora_up.b, transposed=True)
    back = partial(_back_through_up, d_pre, x, up, up_back, slices, row_indx)
    if row_indx.numel() * x.shape[1] * x.element_size() <= _MOST_BYTES_FOR_OVERLAP:
        d_x, d_w_up = back(need_x, need_w_up)
    else:
        d_x, d_w_up = back(need_x, False)[0], back(False, need_w_up)[1]
    if need_b_up:
        d_b_up = slice_sum(d_pre, slices.sizes, slices.offs, None)
    return (d_x, d_weights, d_w_up, d_w_down, d_b_up, d_b_down, d_up_a, d_up_b, d_down_a, d_down_b)[: len(needs)]
