"""The ragged matmul, with an optional gather on the way in and a gated activation on the way out."""

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import store_ragged

from ...._core.layouts import BLOCK_SIZES, n_blocks
from ...gates import gated, output_width
from ...operands import halves, locate, precision
from ...rounding import round_rows
from ...rows import slice_span
from ...runtime import cdiv, launch, ragged_descriptor, suits_tma
from ...runtime.dependent import await_inputs
from ..kernel import Kernel, Tiles
from ..problem import Kind, Problem, Result
from . import table
from .mainloop import add_bias, add_update, product_arguments, tile_product


@triton.jit
def _store(Out, tile, start, height, n, n_end, row_stride, TMA: tl.constexpr):
    if TMA:
        store_ragged(Out, start, height, [0, n], tile.to(Out.dtype))
    else:
        rows, columns = tl.arange(0, tile.shape[0])[:, None], n + tl.arange(0, tile.shape[1])[None, :]
        tl.store(Out + (start + rows).to(tl.int64) * row_stride + columns, tile, (rows < height) & (columns < n_end))


@triton.jit
def _store_half(Out, Pre, half, start, height, n, n_out, GATE: tl.constexpr, TMA: tl.constexpr):
    """Where a column makes one output. Finishing one half of a tile before the other saves registers."""
    if Pre is not None:
        _store(Pre, half, start, height, n, n_out, n_out, TMA)
    if GATE is not None:
        half = gated(half, 0.0, 0.0, GATE, "none")
    _store(Out, half, start, height, n, n_out, n_out, TMA)


@triton.jit(do_not_specialize=["n_matrices", "max_blocks", "n_rows", "n_sources"])
def matmul_kernel(
    Out, Pre, X, Matrices, w, x_row_stride, x_k_stride, n_in, n_out, alpha, limit,
    update, scale, Gather, Sizes, Offs, Schedule, n_matrices, max_blocks, n_rows, n_sources,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GATE: tl.constexpr, PAIRING: tl.constexpr,
    EVEN_K: tl.constexpr, PRECISION: tl.constexpr, K_MAJOR: tl.constexpr, PACKING: tl.constexpr,
    GROUP: tl.constexpr, PERSISTENT: tl.constexpr, FLATTEN: tl.constexpr, X_TMA: tl.constexpr, OUT_TMA: tl.constexpr,
    RANK: tl.constexpr, UPDATE_PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`n_out` is the width of `Out`. With pairs, `w` and `Pre` have twice that, and a tile has `BN // 2` outputs."""
    await_inputs(OVERLAP)
    HALF: tl.constexpr = BN // 2
    OUT_BN: tl.constexpr = BN if PAIRING == "none" else HALF
    tiles_n = tl.cdiv(n_out, OUT_BN)

    if PERSISTENT:
        scheduled = tl.zeros([1024], tl.int32)
        for lowest in range(0, max_blocks, 1024):
            blocks = lowest + tl.arange(0, 1024)
            scheduled += (tl.load(Schedule + blocks, mask=blocks < max_blocks, other=-1) != -1).to(tl.int32)
        tiles_m = tl.sum(scheduled, 0)
        end = tiles_m * tiles_n
    else:
        tiles_m = max_blocks
        own_block, _ = locate(tl.program_id(0), tiles_m, tiles_n, GROUP)
        end = tl.where(tl.load(Schedule + own_block) == -1, 0, tl.program_id(0) + 1)

    for tile in tl.range(tl.program_id(0), end, tl.num_programs(0), flatten=FLATTEN):
        block, column = locate(tile, tiles_m, tiles_n, GROUP)
        entry = tl.load(Schedule + block)
        has_matrix = (entry & 0xFFFF) < n_matrices
        expert, skipped = tl.where(has_matrix, entry & 0xFFFF, 0), ((entry >> 16) & 0xFFFF) * BM
        size = tl.where(has_matrix, tl.minimum(tl.load(Sizes + expert) - skipped, BM), 0)
        start, height = slice_span(tl.load(Offs + expert) + skipped, size, n_rows)
        n = column * OUT_BN
        if PAIRING == "halves" and OUT_TMA and Pre is not None:
            # TMA would let the gate run on into the second half of `Pre`. So the last tile moves left, and the
            # columns that it shares with its neighbour get the same values twice.
            n = tl.minimum(n, n_out - HALF)

        sources, is_row = start + tl.arange(0, BM), tl.arange(0, BM) < height
        if Gather is not None:
            sources = tl.load(Gather + sources, mask=is_row, other=-1)
            is_row = (sources >= 0) & (sources < n_sources)
        total = tile_product(
            X, Matrices, w, x_row_stride, x_k_stride, n_in, n_out, start, height, sources, is_row, expert, n,
            BN, BK, PAIRING, EVEN_K, PRECISION, K_MAJOR, PACKING, X_TMA,
        )  # fmt: skip
        if scale is not None:
            total *= scale
        if update is not None:
            total = add_update(total, update, start, height, expert, n, n_out, RANK, PAIRING, UPDATE_PRECISION)
        total = add_bias(total, w, expert, n, n_out, PAIRING)
        left, right = halves(total)
        if PAIRING == "none":
            _store_half(Out, Pre, left, start, height, n, n_out, GATE, OUT_TMA)
            _store_half(Out, Pre, right, start, height, n + HALF, n_out, GATE, OUT_TMA)
        else:
            if Pre is not None:
                if PAIRING == "interleaved":
                    left_at, left_end, right_at = 2 * n, 2 * n_out, 2 * n + HALF
                else:
                    left_at, left_end, right_at = n, n_out, n_out + n
                _store(Pre, left, start, height, left_at, left_end, 2 * n_out, OUT_TMA)
                _store(Pre, right, start, height, right_at, 2 * n_out, 2 * n_out, OUT_TMA)
            _store(Out, gated(total, alpha, limit, GATE, PAIRING), start, height, n, n_out, n_out, OUT_TMA)


def write(result: Result, problem: Problem, tiles: Tiles) -> None:
    """Into tensors that exist, from rows that are rounded already."""
    x, update, gather, slices = problem.x.values, problem.update, problem.gather, problem.sorted.slices
    out, pre = result.rows.values, result.saved
    (n_rows, n_out), n_matrices, half = out.shape, problem.projection.shape[0], tiles.n // 2
    if n_matrices == 0:
        return
    if n_rows > 2**16 * tiles.m:  # an entry of the schedule has 16 bits for its block
        message = f"metadata: expected at most {2**16 * tiles.m} rows in a slice, got more"
        torch.ops.aten._assert_async.msg(slices.sizes.max() <= 2**16 * tiles.m, message)
    if update is not None:  # with a second product in a flattened loop, ptxas would wait for each instruction
        tiles = tiles._replace(flatten=False)
    max_blocks = n_blocks(n_matrices, n_rows, tiles.m)
    x_tma = tiles.tma > 0 and gather is None and suits_tma(x)
    out_tma = tiles.tma > 1 and out.dtype == x.dtype and suits_tma(out) and n_out >= half
    outputs = [ragged_descriptor(t, tiles.m, half) if out_tma and t is not None else t for t in (out, pre)]
    arguments, constants = product_arguments(x, problem, tiles)
    launch(
        matmul_kernel, (tiles.grid_size(max_blocks * cdiv(n_out, output_width(tiles.n, problem.gate)), x), 1),
        *outputs, ragged_descriptor(x, tiles.m, tiles.k) if x_tma else x, *arguments,
        update, problem.scale, gather, slices.sizes, slices.offs, slices.schedule.select(0, BLOCK_SIZES.index(tiles.m)),
        n_matrices, max_blocks, n_rows, x.shape[0], BM=tiles.m, GROUP=tiles.group, PERSISTENT=tiles.occupancy > 0,
        FLATTEN=tiles.flatten, X_TMA=x_tma, OUT_TMA=out_tma, RANK=update.rows.shape[1] if update else 0,
        UPDATE_PRECISION=precision(x, update.rows if update else None), **constants,
    )  # fmt: skip


def with_rounded_rows(problem: Problem) -> Problem:
    """A gradient goes straight through the rounding."""
    rows = problem.x.values if problem.transposed else round_rows(problem.x.values, problem.projection.format)
    return problem._replace(x=problem.x._replace(values=rows))


def _launch(problem: Problem, tiles: Tiles) -> Result:
    write(result := problem.allocate(), with_rounded_rows(problem), tiles)
    return result


KERNEL = Kernel("portable", (Kind.SORTED,), lambda problem: None, table.tiles, table.choices, _launch)
