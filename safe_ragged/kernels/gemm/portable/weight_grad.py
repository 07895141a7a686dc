"""The gradient of the weights: for each slice, the product of two row blocks, summed over its rows."""

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged

from ...operands import halves, locate, multiply, precision
from ...rows import slice_span
from ...runtime import cdiv, launch, ragged_descriptor, suits_tma, whole_descriptor
from ...runtime.dependent import await_inputs
from ..kernel import Kernel, Tiles
from ..problem import Kind, Problem, Result, Rows
from . import table


@triton.jit
def _load_rows(
    X, Gather, start, size, first, column, row_stride, column_stride, n_columns,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """`ROWS` rows of a slice from its row `first` on, and zeros past its end."""
    if TMA:
        tile = load_ragged(X, start, size, [first, column])
    else:
        rows, columns = first + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        sources = start + rows if Gather is None else tl.load(Gather + start + rows, mask=rows < size, other=0)
        at = sources.to(tl.int64) * row_stride + columns.to(tl.int64) * column_stride
        tile = tl.load(X + at, mask=(rows < size) & (columns < n_columns), other=0)
    return tile


@triton.jit
def _store(Out, tile, expert, m, n, expert_stride, m_stride, n_stride, n_in, n_out, TMA: tl.constexpr):
    if TMA:
        Out.store([expert, m, n], tl.reshape(tile.to(Out.dtype), [1, tile.shape[0], tile.shape[1]]))
    else:
        rows, columns = m + tl.arange(0, tile.shape[0])[:, None], n + tl.arange(0, tile.shape[1])[None, :]
        at = expert.to(tl.int64) * expert_stride + rows.to(tl.int64) * m_stride + columns.to(tl.int64) * n_stride
        tl.store(Out + at, tile, mask=(rows < n_in) & (columns < n_out))


@triton.jit(do_not_specialize=["n_matrices", "n_rows"])
def weight_grad_kernel(
    Out, A, Gather, B, Sizes, Offs, out_expert_stride, out_m_stride, out_n_stride,
    a_row_stride, a_column_stride, b_row_stride, b_column_stride, n_matrices, n_rows, n_in, n_out,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr, FLATTEN: tl.constexpr,
    PRECISION: tl.constexpr, IN_TMA: tl.constexpr, OUT_TMA: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    tiles_m, tiles_n = tl.cdiv(n_in, BM), tl.cdiv(n_out, BN)
    per_matrix = tiles_m * tiles_n
    for tile in tl.range(tl.program_id(0), n_matrices * per_matrix, tl.num_programs(0), flatten=FLATTEN):
        expert = tl.cast(tile // per_matrix, tl.int32)
        row, column = locate(tile % per_matrix, tiles_m, tiles_n, GROUP)
        m, n = row * BM, column * BN
        start, size = slice_span(tl.load(Offs + expert), tl.load(Sizes + expert), n_rows)
        steps = tl.maximum(tl.cdiv(size, BK), 1)
        tl.assume(steps > 0)
        total = tl.zeros([BM, BN], tl.float32)
        for step in range(steps):
            a = _load_rows(A, Gather, start, size, step * BK, m, a_row_stride, a_column_stride, n_in, BK, BM, IN_TMA)
            b = _load_rows(B, None, start, size, step * BK, n, b_row_stride, b_column_stride, n_out, BK, BN, IN_TMA)
            total = multiply(a.T.to(b.dtype), b, total, PRECISION)
        left, right = halves(total)
        _store(Out, left, expert, m, n, out_expert_stride, out_m_stride, out_n_stride, n_in, n_out, OUT_TMA)
        _store(Out, right, expert, m, n + BN // 2, out_expert_stride, out_m_stride, out_n_stride, n_in, n_out, OUT_TMA)


def _launch(problem: Problem, tiles: Tiles) -> Result:
    assert problem.grad is not None
    out, slices, b = problem.projection.values, problem.sorted.slices, problem.gathered(problem.grad)
    # A wide gradient would gather again for each of its many columns of tiles, so one copy costs less.
    a, gather = (problem.x.values, problem.gather) if problem.is_narrow else (problem.gathered(problem.x), None)
    (n_matrices, n_in, n_out), n_rows = out.shape, b.shape[0]
    in_tma = tiles.tma > 0 and gather is None and suits_tma(a) and suits_tma(b)
    out_tma = tiles.tma > 1 and suits_tma(out)
    launch(
        weight_grad_kernel, (tiles.grid_size(n_matrices * cdiv(n_in, tiles.m) * cdiv(n_out, tiles.n), out), 1),
        whole_descriptor(out, [1, tiles.m, tiles.n // 2]) if out_tma else out,
        ragged_descriptor(a, tiles.k, tiles.m) if in_tma else a, gather,
        ragged_descriptor(b, tiles.k, tiles.n) if in_tma else b,
        slices.sizes, slices.offs, *out.stride(), *a.stride(), *b.stride(), n_matrices, n_rows, n_in, n_out,
        BM=tiles.m, BN=tiles.n, BK=tiles.k, GROUP=tiles.group, FLATTEN=tiles.flatten, PRECISION=precision(a, b),
        IN_TMA=in_tma, OUT_TMA=out_tma, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return Result(Rows(out))


KERNEL = Kernel("portable gradient", (Kind.WEIGHT_GRADIENT,), lambda problem: None, table.tiles, table.choices, _launch)
