"""LoRA: rows are first multiplied down to the rank, and the matmul of the matrices takes those as its last steps.

The rows' gradient is the same sum with the factors transposed and swapped. The scale goes into the first product.
Without a sort, a kernel of its own makes each slot's whole update, which the matmul adds like a bias.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..weights import LowRank, Projection
from .gemm import Problem, Rows, Sorted, Unsorted, Update, run
from .gemm.gradients import empty_like
from .runtime import cdiv, empty, launch, power_of_two, strides, suits_tma
from .runtime.dependent import await_inputs
from .slots import id_scalars, load_experts
from .stacks import Stack, load_stack


@triton.jit
def copy_factor_kernel(
    Out, out_expert_stride, out_rank_stride, out_column_stride, factor, n_experts, rank, width,
    EXPERTS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    n_groups = tl.cdiv(n_experts, EXPERTS)
    experts = (tl.program_id(0) % n_groups * EXPERTS + tl.arange(0, EXPERTS)[:, None, None]).to(tl.int64)
    ranks = (tl.program_id(0) // n_groups * RANKS + tl.arange(0, RANKS)[None, :, None]).to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]).to(tl.int64)
    exists = (experts < n_experts) & (ranks < rank) & (columns < width)
    tile = load_stack(factor, experts, ranks, columns, exists).to(tl.float32)
    tl.store(Out + experts * out_expert_stride + ranks * out_rank_stride + columns * out_column_stride, tile, exists)


def _has_experts_last(factor: Tensor) -> bool:
    """As PEFT stores B. A program for one expert would use a single element of each sector of memory."""
    return factor.stride(0) == 1 and factor.shape[0] > 1


def _copy(out: Tensor, factor: Tensor) -> Tensor:
    """Write `factor`, `[experts, rank, width]`, to `out`."""
    (n_experts, rank, width), experts, ranks, columns = factor.shape, 1, 16, 256
    if _has_experts_last(factor) or _has_experts_last(out):
        experts = min(power_of_two(n_experts), 64)
        ranks, columns = 64 // experts, 64
    launch(
        copy_factor_kernel, (cdiv(n_experts, experts) * cdiv(rank, ranks), cdiv(width, columns)), out, *out.stride(),
        Stack(factor, *factor.stride()), *factor.shape, EXPERTS=experts, RANKS=ranks, COLUMNS=columns, num_warps=4,
    )  # fmt: skip
    return out


def _contiguous(factor: Tensor, x: Tensor) -> Tensor:
    """`factor` in the dtype of `x`. Most that were made for inference need no copy."""
    _, height, width = factor.shape
    if factor.dtype == x.dtype and factor.stride() == (height * width, width, 1) and suits_tma(factor):
        return factor
    return _copy(empty(x, factor.shape), factor)


def update(
    x: Rows,
    low_rank: LowRank,
    grouping: Sorted,
    *,
    transposed: bool = False,
    zero_rest: bool = False,
    dtype: torch.dtype | None = None,
) -> Update:
    """What the adapter adds to the product of `x`, or if `transposed` to its `input_gradient`."""
    first, second = (low_rank.b, low_rank.a.mT) if transposed else (low_rank.a.mT, low_rank.b)
    # The first product reads either order with wide loads, if the rank allows them.
    first = first if first.dtype == x.values.dtype and suits_tma(first.mT) else _contiguous(first, x.values)
    second = _contiguous(second, x.values)
    narrow = Problem(
        x, Projection(first.mT), grouping, dtype=dtype, zero_rest=zero_rest, is_narrow=True, scale=low_rank.scale
    )
    return Update(run(narrow).rows.values, second)


def product(update: Update, grouping: Sorted) -> Tensor:
    """An update by itself, in the dtype of its rows."""
    return run(Problem(Rows(update.rows), Projection(_contiguous(update.factor, update.rows)), grouping)).rows.values


@triton.jit(do_not_specialize=["map_length", "n_experts"])
def slot_update_kernel(
    Out, X, a, b, scale, Ids, Map, token_stride, rank_stride, map_stride, map_length, row_stride, k_stride, n_experts,
    n_in, rank, width, K: tl.constexpr, PER_ROW: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each program repeats the first product, which saves a launch. `PER_ROW` slots share a row of `X`."""
    await_inputs(OVERLAP)
    slot, columns = tl.program_id(1), tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    expert = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slot, slot >= 0, n_experts, K)
    DTYPE: tl.constexpr = X.dtype.element_ty
    Row, total = X + (slot // PER_ROW).to(tl.int64) * row_stride, tl.zeros([COLUMNS], tl.float32)
    for lowest in range(0, tl.where(expert >= 0, rank, 0), 16):
        ranks = (lowest + tl.arange(0, 16)[:, None]).to(tl.int64)
        second = load_stack(b, expert, ranks, columns[None, :], (ranks < rank) & (columns[None, :] < width))
        narrow = tl.zeros([16, 1], tl.float32)
        for k in range(0, n_in, STEP):
            ks = k + tl.arange(0, STEP)[None, :]
            first = load_stack(a, expert, ks, ranks, (ranks < rank) & (ks < n_in)).to(DTYPE).to(tl.float32)
            row = tl.load(Row + ks.to(tl.int64) * k_stride, mask=ks < n_in, other=0).to(tl.float32)
            narrow += tl.sum(first * row, 1, keep_dims=True)
        total += tl.sum(tl.where(ranks < rank, narrow * scale, 0.0) * second.to(DTYPE).to(tl.float32), 0)
    tl.store(Out + slot.to(tl.int64) * width + columns, total, mask=columns < width)


def _addends(problem: Problem, low_rank: LowRank) -> Tensor:
    (expert_ids, expert_map, _), x, (a, b, scale, _) = problem.unsorted, problem.x.values, low_rank
    out, k = empty(x, (expert_ids.numel(), problem.width), torch.float32), expert_ids.shape[1]
    launch(
        slot_update_kernel, (cdiv(problem.width, 256), expert_ids.numel()), out, x, Stack(a, *a.stride()),
        Stack(b, *b.stride()), scale, expert_ids, expert_map, *id_scalars(expert_ids, expert_map), *x.stride(),
        *a.shape, problem.width, K=k, PER_ROW=k if problem.x.of_tokens else 1,
        STEP=power_of_two(min(problem.n_in, 1024), 64), COLUMNS=256, follows=not problem.is_first_launch, num_warps=8,
    )  # fmt: skip
    return out


def with_update(problem: Problem, *, zero_rest: bool = False) -> Problem:
    """The forward product with its projection's adapter, if that has one."""
    if (low_rank := problem.projection.low_rank) is None:
        return problem
    if isinstance(problem.grouping, Unsorted):
        return problem._replace(addends=_addends(problem, low_rank))
    return problem._replace(update=update(problem.x, low_rank, problem.sorted, zero_rest=zero_rest))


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


def factor_gradient(x: Rows, narrow: Tensor, grouping: Sorted, factor: Tensor, *, transposed: bool = False) -> Tensor:
    """`x[slice].T @ narrow[slice]` for each slice, or that `transposed`, as the gradient of `factor`."""
    is_copied = _has_experts_last(factor)
    out = empty(factor, factor.shape) if is_copied else empty_like(factor)
    run(Problem(x, Projection(out.mT if transposed else out), grouping, grad=Rows(narrow), is_narrow=True))
    return _copy(empty_like(factor), out) if is_copied else out
