"""LoRA: rows are first multiplied down to the rank, and the matmul of the matrices takes those as its last steps.

The rows' gradient is the same sum with the factors transposed and swapped. The scale goes into whichever comes first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import Slices
from ...weights import LowRank, Projection
from ..runtime import cdiv, empty, launch, power_of_two, strides
from ..runtime.dependent import await_inputs
from .product import Update
from .ragged import matmul
from .stacks import Stack, load_stack
from .tiles import Tiles
from .weight_grad import empty_like, launch_weight_grad


@triton.jit
def stage_factor_kernel(Out, factor, scale, rank, width, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Neighbouring programs take neighbouring experts, which in PEFT's layout share their sectors of memory."""
    await_inputs(OVERLAP)
    expert, columns = tl.program_id(0), (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]).to(tl.int64)
    for first in range(0, rank, 16):
        ranks = first + tl.arange(0, 16)[:, None]
        exists = (ranks < rank) & (columns < width)
        tile = load_stack(factor, expert, ranks, columns, exists).to(tl.float32) * scale
        tl.store(Out + (expert.to(tl.int64) * rank + ranks) * width + columns, tile, mask=exists)


def _staged(factor: Tensor, scale: float, x: Tensor) -> Tensor:
    """A dense copy of `[experts, rank, width]` in the dtype of `x`. Matmuls read it with wide loads at any rank."""
    (n_experts, rank, width), out = factor.shape, empty(x, factor.shape)
    launch(
        stage_factor_kernel, (n_experts, cdiv(width, 256)), out, Stack(factor, *factor.stride()), scale, rank, width,
        BLOCK=256, num_warps=4,
    )  # fmt: skip
    return out


def _narrow_tiles(m: int, rank: int, k: int, x: Tensor) -> Tiles:
    """Memory bounds these products, so one choice serves every GPU."""
    return Tiles(m, min(power_of_two(rank, 16), 64), k // 2 if x.dtype == torch.float32 or rank > 32 else k, 4, 3)


def update(
    x: Tensor,
    low_rank: LowRank | None,
    slices: Slices,
    gather: Tensor | None = None,
    *,
    transposed: bool = False,
    zero_rest: bool = False,
    dtype: torch.dtype | None = None,
) -> Update | None:
    """What the adapter adds to the `matmul` of `x[gather]`, or if `transposed` to its `input_gradient`."""
    if low_rank is None:
        return None
    first, second = (low_rank.b, low_rank.a.mT) if transposed else (low_rank.a.mT, low_rank.b)
    first, second = _staged(first, low_rank.scale, x), _staged(second, 1.0, x)
    (n_experts, rank, _), n_rows = first.shape, (x if gather is None else gather).shape[0]
    tiles = _narrow_tiles(16 if n_rows <= 24 * n_experts else 64, rank, 128, x)
    return Update(
        matmul(x, Projection(first.mT), slices, gather, zero_rest=zero_rest, dtype=dtype, tiles=tiles), second
    )


@triton.jit(do_not_specialize=["n_slots"])
def weigh_rows_kernel(
    Out, Rows, RowOf, Weights, token_stride, rank_stride, n_slots, k, width, OVERLAP: tl.constexpr
):  # fmt: skip
    await_inputs(OVERLAP)
    slots = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64)[:, None]
    rows = tl.load(RowOf + slots, mask=slots < n_slots, other=-1).to(tl.int64)
    weights = tl.load(Weights + slots // k * token_stride + slots % k * rank_stride, mask=rows >= 0, other=0)
    columns = tl.program_id(1) * 16 + tl.arange(0, 16)[None, :]
    exists = (rows >= 0) & (columns < width)
    values = tl.load(Rows + rows * width + columns, mask=exists, other=0).to(tl.float32)
    tl.store(Out + rows * width + columns, values * weights.to(tl.float32), mask=exists)


def weigh_rows(rows: Tensor, row_indx: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Rank-wide `rows`, each times the routing weight of its slot. That is less work than weighing the gradient."""
    out = empty(rows, rows.shape, dtype)
    launch(
        weigh_rows_kernel, (cdiv(row_indx.numel(), 64), cdiv(rows.shape[1], 16)), out, rows, row_indx, weights,
        *strides(weights, 2), row_indx.numel(), row_indx.shape[1], rows.shape[1], num_warps=4,
    )  # fmt: skip
    return out


def factor_gradient(
    x: Tensor, gather: Tensor | None, narrow: Tensor, slices: Slices, factor: Tensor, *, transposed: bool = False
) -> Tensor:
    """`x[gather][slice].T @ narrow[slice]` for each slice, or that `transposed`, as the gradient of `factor`."""
    out, tiles = empty_like(factor), _narrow_tiles(128, int(narrow.shape[1]), 64, narrow)
    launch_weight_grad(out.mT if transposed else out, x, gather, narrow, slices, tiles)
    return out
