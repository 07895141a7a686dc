"""The products over sorted rows, and which kernel each takes: Hopper's where it suits, or else the portable one.

Given `tiles` always mean the portable kernel.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import Gate, Slices
from ..weights import Projection
from . import rows
from .gemm.gates import gate_backward, output_width
from .gemm.product import Update
from .gemm.ragged import launch_matmul
from .gemm.rounding import round_rows
from .gemm.tiles import Tiles, choose_tiles
from .gemm.unpacking import suits_unpacking, unpacked_ranges
from .gemm.weight_grad import empty_like, launch_weight_grad
from .hopper import dense
from .runtime import empty


class Order(NamedTuple):
    """How slots were sorted into rows."""

    slices: Slices
    gather: Tensor | None
    """Each row's token. Without it, each row is one."""
    row_indx: Tensor
    slots: Tensor
    """Each row's slot."""


def _run(
    out: Tensor,
    pre: Tensor | None,
    x: Tensor,
    projection: Projection,
    slices: Slices,
    gather: Tensor | None,
    gate: Gate | None,
    tiles: Tiles | None,
    update: Update | None,
    transposed: bool = False,
) -> None:
    kernel = "gated" if gate and gate.n_parts == 2 else "matmul" if gather is None else "gathered"
    n_rows, is_free = out.shape[0], tiles is None
    ranges: Iterable[tuple[int, Projection, Slices, Tiles | None]] = [(0, projection, slices, tiles)]
    if is_free and suits_unpacking(projection, n_rows):
        ranges, transposed = unpacked_ranges(kernel, x, projection, slices, n_rows, transposed), False
    for lowest, matrices, its_slices, its_tiles in ranges:
        its_update = update and update.from_expert(lowest)
        if is_free and dense.suits_matmul(slices, out, x, matrices, update):
            dense.launch_matmul(out, pre, x, matrices, its_slices, gather, gate, its_update)
        else:
            its_tiles = its_tiles or choose_tiles("transposed" if transposed else kernel, matrices, n_rows, x.dtype)
            launch_matmul(out, pre, x, matrices, its_slices, gather, gate, its_tiles, its_update, transposed)


def matmul(
    x: Tensor,
    projection: Projection,
    slices: Slices,
    gather: Tensor | None = None,
    *,
    zero_rest: bool = False,
    dtype: torch.dtype | None = None,
    tiles: Tiles | None = None,
    update: Update | None = None,
) -> Tensor:
    """Return `[rows, out]`: each slice of `x[gather]` through its expert. Other rows are zeros if `zero_rest` asks."""
    n_rows = (x if gather is None else gather).shape[0]
    out = empty(x, (n_rows, projection.shape[2]), dtype)
    if zero_rest:
        rows.zero_rest(out, slices)
    _run(out, None, round_rows(x, projection.format), projection, slices, gather, None, tiles, update)
    return out


def input_gradient(
    grad: Tensor,
    projection: Projection,
    slices: Slices,
    gather: Tensor | None = None,
    *,
    zero_rest: bool = False,
    dtype: torch.dtype | None = None,
    update: Update | None = None,
) -> Tensor:
    """Return `[rows, in]`: each slice of `grad[gather]` times its expert's transposed matrix."""
    if projection.scales is None:
        transposed = Projection(projection.values.mT)
        return matmul(grad, transposed, slices, gather, zero_rest=zero_rest, dtype=dtype, update=update)
    n_rows = (grad if gather is None else gather).shape[0]
    out = empty(grad, (n_rows, projection.shape[1]), dtype)
    if zero_rest:
        rows.zero_rest(out, slices)
    _run(out, None, grad, projection._replace(bias=None), slices, gather, None, None, update, transposed=True)
    return out


def gated_matmul(
    x: Tensor,
    projection: Projection,
    slices: Slices,
    gather: Tensor | None,
    gate: Gate,
    *,
    save: bool,
    tiles: Tiles | None = None,
    update: Update | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the activation of `matmul`, `[rows, inner]`, and with `save` its input, `[rows, width]`."""
    n_rows, width = (x if gather is None else gather).shape[0], projection.shape[2]
    out, pre = empty(x, (n_rows, output_width(width, gate))), None
    if save:
        pre = empty(x, (n_rows, width))
        rows.zero_rest(pre, slices)  # it leaves the operator
    _run(out, pre, round_rows(x, projection.format), projection, slices, gather, gate, tiles, update)
    return out, pre


def wide_dtype(x: Tensor) -> torch.dtype:
    """For a gradient that the routing weights have not yet scaled, which may be out of float16's range."""
    return torch.float32 if x.dtype == torch.float16 else x.dtype


def gate_gradient(
    grad: Tensor,
    down: Projection,
    order: Order,
    pre: Tensor,
    weights: Tensor,
    gate: Gate,
    needs: tuple[bool, bool, bool],
    bias_dots: Tensor | None = None,
    update: Update | None = None,
    weighs: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Go back through the routing weights, the projection down and the activation.

    The results, each only if `needs` asks, are the gradient of `pre`, the activation, times the routing weights if it
    `weighs`, and the gradient of `weights`, to which `bias_dots` is added. Rows in no slice are left unwritten.
    """
    if needs[0] and gate.n_parts == 2 and down.scales is None:
        transposed = Projection(down.values.mT)
        if dense.suits_matmul(order.slices, pre, grad, transposed, update):
            return dense.gate_gradient(grad, transposed, order, pre, weights, gate, needs, bias_dots, update, weighs)
    d_hidden = None
    if needs[0] or needs[2]:
        d_hidden = input_gradient(grad, down, order.slices, order.gather, dtype=wide_dtype(grad), update=update)
    return gate_backward(pre, d_hidden, weights, bias_dots, order.row_indx, gate, needs, weighs)


def weight_grad(
    x: Tensor,
    grad: Tensor,
    slices: Slices,
    like: Tensor,
    gather: Tensor | None = None,
    side: int = 0,
    *,
    tiles: Tiles | None = None,
) -> Tensor:
    """Return `x[slice].T @ grad[slice]` for each slice, laid out as `torch.empty_like(like)`.

    `gather` chooses the rows of `x` if `side` is 0, or else of `grad`.
    """
    result = out = empty_like(like)
    operands = [x, grad]
    if out.stride(2) != 1:  # the transposed product, so that stores are dense
        operands, out, side = [grad, x], out.mT, 1 - side
    is_dense = tiles is None and dense.suits_weight_grad(slices, operands[1 - side].shape[0], out, x, grad)
    # Hopper's kernel gathers again for each tile across the other operand. Past this width, one copy costs less.
    if gather is not None and (not is_dense or operands[1 - side].shape[1] > 4096):
        operands[side], gather = rows.spread(operands[side], gather, None), None
    a, b = operands
    if is_dense:
        dense.launch_weight_grad(out, a, b, gather, side, slices)
    else:
        launch_weight_grad(out, a, None, b, slices, tiles or choose_tiles("weight_grad", Projection(out), a.shape[0]))
    return result
