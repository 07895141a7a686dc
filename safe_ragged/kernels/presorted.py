"""Which kernels the fused experts take on sorted rows. `reference.presorted` has the shapes.

They are those of the whole layer, with each row as a token of its own, and without the kernels that move rows.
"""

import torch
from torch import Tensor

from ..formats import Gate, Slices, layout_for_rows
from ..weights import Projection
from .metadata.make import make_metadata
from .products import Order, gate_gradient, gated_matmul, input_gradient, matmul, weight_grad
from .rows import slice_sum
from .runtime import empty, replayed


def _slices(counts: Tensor, n_rows: int) -> Slices:
    sizes, offs, block_offs, schedule = layout_for_rows(counts.shape[0], n_rows).views(make_metadata(counts, n_rows))
    return Slices(sizes, offs, schedule, block_offs)


def _identity(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0], dtype=torch.int32, device=x.device)


@replayed
def _forward(
    x: Tensor, counts: Tensor, up: Projection, down: Projection, gate: Gate, save: bool, rows: Tensor
) -> tuple[Tensor, Tensor]:
    slices = _slices(counts, x.shape[0])
    hidden, pre = gated_matmul(x, up, slices, rows, gate, save=save)
    return matmul(hidden, down, slices, zero_rest=True), empty(x, (0, up.shape[2])) if pre is None else pre


def sorted_experts(
    x: Tensor, counts: Tensor, up: Projection, down: Projection, gate: Gate, save: bool
) -> tuple[Tensor, Tensor]:
    return _forward(x, counts, up, down, gate, save, _identity(x))


@replayed
def _backward(
    grad: Tensor,
    x: Tensor,
    counts: Tensor,
    up: Projection,
    down: Projection,
    pre: Tensor,
    gate: Gate,
    needs: tuple[bool, ...],
    row_indx: Tensor,
    ones: Tensor,
) -> tuple[Tensor | None, ...]:
    need_x, need_w_up, need_w_down, need_b_up, need_b_down = needs
    need_pre, slices = need_x or need_w_up or need_b_up, _slices(counts, x.shape[0])
    d_x = d_w_up = d_w_down = d_b_up = d_b_down = d_pre = hidden = None
    if need_pre or need_w_down:
        if pre.shape[0] != x.shape[0]:
            pre = matmul(x, up, slices)
        order = Order(slices, None, row_indx, row_indx.select(1, 0))
        d_pre, hidden, _ = gate_gradient(grad, down, order, pre, ones, gate, (need_pre, need_w_down, False))
    if hidden is not None:
        d_w_down = weight_grad(hidden, grad, slices, down.values)
    del hidden
    if need_b_down:
        d_b_down = slice_sum(grad, slices.sizes, slices.offs, None)
    if d_pre is not None:
        d_x = input_gradient(d_pre, up, slices, zero_rest=True) if need_x else None
        d_w_up = weight_grad(x, d_pre, slices, up.values) if need_w_up else None
        d_b_up = slice_sum(d_pre, slices.sizes, slices.offs, None) if need_b_up else None
    return d_x, d_w_up, d_w_down, d_b_up, d_b_down


def sorted_experts_backward(
    grad: Tensor,
    x: Tensor,
    counts: Tensor,
    up: Projection,
    down: Projection,
    pre: Tensor,
    gate: Gate,
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    return _backward(grad, x, counts, up, down, pre, gate, needs, _identity(x)[:, None], x.new_ones((x.shape[0], 1)))
