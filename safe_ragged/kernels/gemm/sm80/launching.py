"""The kernels, in which each program finds its one tile, and their launch."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._core.layouts import BLOCK_SIZES, n_blocks
from ...formats import packing_of
from ...gates import gate_constants, gate_variant, pairing_of
from ...operands import locate
from ...rows import slice_span
from ...runtime import as_constants, cdiv, launch
from ...slots import id_scalars, load_experts
from ..kernel import Tiles
from ..portable.ragged import with_rounded_rows
from ..problem import Kind, Problem, Result
from ..weights import kernel_weights
from .forward import forward_tile
from .transposed import transposed_tile
from .variant import Rows, Tile, Variant


@gluon.jit(do_not_specialize=["n_matrices", "max_blocks", "n_rows", "n_sources"])
def sorted_mma_matmul_kernel(
    Out, Pre, X, w, x_stride, n_in, n_out, alpha, limit, update, Gather, Sizes, Offs, Schedule, n_matrices, max_blocks,
    n_rows, n_sources, P: gl.constexpr,
):  # fmt: skip
    COLUMNS: gl.constexpr = P.n if P.pairing == "none" else P.n // 2
    block, column = locate(gl.program_id(0), max_blocks, gl.cdiv(n_out, COLUMNS), 8)
    entry = gl.load(Schedule + block)
    expert, skipped = entry & 0xFFFF, ((entry >> 16) & 0xFFFF) * P.m
    if (entry != -1) & (expert < n_matrices):
        size = gl.minimum(gl.load(Sizes + expert) - skipped, P.m)
        start, height = slice_span(gl.load(Offs + expert) + skipped, size, n_rows)
        rows, tile = Rows(X, x_stride, Gather, start, n_sources), Tile(expert, start, height, column * COLUMNS)
        if P.transposed:
            transposed_tile(Out, rows, w, update, tile, n_in, n_out, P)
        else:
            forward_tile(Out, Pre, rows, w, update, tile, n_in, n_out, alpha, limit, P)


@gluon.jit(do_not_specialize=["map_length", "n_experts"])
def slot_mma_matmul_kernel(
    Out, RowOf, X, w, x_stride, n_in, n_out, alpha, limit, Ids, Map, token_stride, rank_stride, map_stride, map_length,
    n_experts, K: gl.constexpr, P: gl.constexpr,
):  # fmt: skip
    """With a gate, `X` has a row for each token. Without, it has one for each slot, and `RowOf` is written."""
    column, slot = gl.program_id(0), gl.program_id(1)
    expert = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slot, slot >= 0, n_experts, K)
    if P.gate is None:
        gl.store(RowOf + slot, gl.where(expert >= 0, slot, -1), mask=column == 0)
    if expert >= 0:
        source = slot if P.gate is None else slot // K
        tile = Tile(expert, slot, gl.to_tensor(1), column * (P.n if P.pairing == "none" else P.n // 2))
        forward_tile(
            Out, None, Rows(X, x_stride, None, source, source + 1), w, None, tile, n_in, n_out, alpha, limit, P
        )


def launch_product(problem: Problem, tiles: Tiles) -> Result:
    result, x, projection = problem.allocate(), with_rounded_rows(problem).x.values, problem.projection
    packing, gate, update = packing_of(projection, 32, problem.transposed), problem.gate, problem.update
    assert packing is not None
    variant = Variant(
        packing.format, projection.format.bits, packing.block_out, packing.block_in, int(packing.extra_out),
        problem.transposed, gate_variant(gate), pairing_of(gate), int(update.rows.shape[1]) if update else 0,
        tiles.m, tiles.n, tiles.k, tiles.warps, tiles.stages,
    )  # fmt: skip
    variant, w = as_constants(variant), kernel_weights(projection, problem.addends)
    shared = x, w, x.stride(0), problem.n_in, problem.n_out, *gate_constants(gate)
    n_experts, n_rows, tiles_n = projection.shape[0], problem.grouping.n_rows, cdiv(problem.width, tiles.n)
    if problem.kind is Kind.BY_SLOT:
        expert_ids, expert_map, _ = problem.unsorted
        launch(
            slot_mma_matmul_kernel, (tiles_n, n_rows), result.rows.values, result.row_indx, *shared, expert_ids,
            expert_map, *id_scalars(expert_ids, expert_map), n_experts, K=expert_ids.shape[1], P=variant,
            num_warps=tiles.warps,
        )  # fmt: skip
    else:
        slices, max_blocks = problem.sorted.slices, n_blocks(n_experts, n_rows, tiles.m)
        launch(
            sorted_mma_matmul_kernel, (max_blocks * tiles_n, 1), result.rows.values, result.saved, *shared, update,
            problem.gather, slices.sizes, slices.offs, slices.schedule.select(0, BLOCK_SIZES.index(tiles.m)),
            n_experts, max_blocks, n_rows, x.shape[0], P=variant, num_warps=tiles.warps,
        )  # fmt: skip
    return result
