"""The producer of Hopper's kernel for packed matrices: one warp, which finds the tiles and starts their copies."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ....operands import locate
from ....rows import slice_span
from ....runtime.dependent import await_inputs
from ....slots import load_experts
from ..pipeline import Tile, advance, claim_tile, first_cursor, publish_end, publish_tile, tma_load
from .variant import row_pointers, weight_rows


class Blocks(NamedTuple):
    """Sorted rows, in blocks of a tile's height, or of half that. The schedule is the library's own."""

    schedule: Tensor
    sizes: Tensor
    offs: Tensor
    total: Tensor
    """The number of blocks. The producer has no registers to spare for computing its address."""


class Slots(NamedTuple):
    """Without a sort, each slot is a block of one row. These are the first arguments of `load_experts`."""

    ids: Tensor
    expert_map: Tensor | None
    token_stride: int
    rank_stride: int
    map_stride: int
    map_length: int


@gluon.jit
def _find_tile(blocks, block, column, n_experts, n_rows, P: gl.constexpr):
    """A dropped slot's tile has no rows. Nor has that of a block which is the lower half of another."""
    if P.top_k:
        Ids, Map, token_stride, rank_stride, map_stride, map_length = blocks
        expert = load_experts(
            Ids, Map, token_stride, rank_stride, map_stride, map_length, block, block >= 0, n_experts, P.top_k
        )
        start, height = block, (expert >= 0).to(gl.int32)
    else:
        entry = gl.load(blocks.schedule + block)
        expert, skipped = entry & 0xFFFF, ((entry >> 16) & 0xFFFF) * (P.m // P.span)
        size = gl.where(skipped % P.m == 0, gl.minimum(gl.load(blocks.sizes + expert) - skipped, P.m), 0)
        start, height = slice_span(gl.load(blocks.offs + expert) + skipped, size, n_rows)
    return Tile(expert, start, height, column * P.n)


@gluon.jit
def _prefetch_scales(w, tile, P: gl.constexpr):
    """The consumers load the scales themselves. Running ahead of them, this brings them into L2."""
    CODE: gl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    LAST: gl.constexpr = (P.n_in - 1) // P.block_in
    APART: gl.constexpr = 1024 // w.scales.start.dtype.element_ty.primitive_bitwidth
    lanes = gl.arange(0, P.side if P.block_out == 1 else 32, gl.BlockedLayout([1], [32], [1], [0]))
    for side in gl.static_range(2):
        Scales = row_pointers(w.scales, tile.expert, weight_rows(tile.column, lanes, side, P) // P.block_out)
        for first in range(0, LAST + APART, APART):
            gl.inline_asm_elementwise(CODE, "=r,l", [Scales + gl.minimum(first, LAST)], gl.int32, False, 1)


@gluon.jit
def _corner(tile, step, BOX: gl.constexpr, UNITS: gl.constexpr, IS_PAIR: gl.constexpr, P: gl.constexpr):
    """Where a box lies in the descriptor of the matrices. It is `UNITS` wide there."""
    if P.consumer == "transposed":
        corner = [tile.expert, step * P.k, (tile.column // P.box + BOX) * UNITS]
    elif P.pairing == "interleaved":  # a row of the descriptor has a gate and then its linear partner
        corner = [
            tile.expert * P.n_out + tile.column + BOX // 2 * P.box,
            step * UNITS + BOX % 2 * P.n_in * UNITS // P.k,
        ]
    elif IS_PAIR:  # each side has a descriptor
        corner = [tile.expert * P.n_out + tile.column + BOX // 2 * P.box, step * UNITS]
    elif P.pairing == "halves":
        corner = [tile.expert * P.width + tile.column + (BOX // 2 * P.box + BOX % 2 * P.n_out), step * UNITS]
    else:
        first = tile.expert * P.width + tile.column * (P.width // P.n_out)
        corner = [first + (BOX // 2 * P.box + BOX % 2 * P.side), step * UNITS]
    return corner


@gluon.jit
def _load_tile(X, Matrices, Linear, w, pipeline, opened, at, tile, P: gl.constexpr, OVERLAP: gl.constexpr):
    if P.consumer != "transposed":
        _prefetch_scales(w, tile, P)
    for step in range(P.steps):
        mbarrier.wait(pipeline.empty.index(at.stage), at.phase)
        if step == 0:
            publish_tile(pipeline, at, tile)
        full = pipeline.full.index(at.stage)
        if P.gathers:
            mbarrier.arrive(opened.index(at.stage))
        mbarrier.expect(full, (0 if P.gathers else X.block_type.nbytes) + 2 * P.boxes * Matrices.block_type.nbytes)
        for i in gl.static_range(2 * P.boxes):
            corner = _corner(tile, step, i, Matrices.block_type.shape[-1], Linear is not None, P)
            box = pipeline.weights.index(at.stage * (2 * P.boxes) + i)
            tma_load(Matrices if Linear is None or i % 2 == 0 else Linear, corner, full, box)
        if step == 0:
            await_inputs(OVERLAP)
        if not P.gathers:
            tma_load(X, [tile.start, step * P.k], full, pipeline.rows.index(at.stage))
        at = advance(pipeline, at)
    return at


@gluon.jit
def produce(
    X, Matrices, Linear, w, pipeline, opened, blocks, Counter, n_experts, n_rows, P: gl.constexpr, OVERLAP: gl.constexpr
):
    """A number from the counter stands for a column of `P.span` blocks. Mostly one tile starts in those."""
    n_blocks = n_rows if P.top_k else gl.load(blocks.total)
    at, number, n_spans = first_cursor(True), gl.program_id(0), (n_blocks + (P.span - 1)) // P.span
    while number < n_spans * P.tiles_n:
        span, column = locate(number, n_spans, P.tiles_n, P.group)
        for i in gl.static_range(P.span):
            if i == 0 or span * P.span + i < n_blocks:
                tile = _find_tile(blocks, span * P.span + i, column, n_experts, n_rows, P)
                if tile.height > 0:
                    at = _load_tile(X, Matrices, Linear, w, pipeline, opened, at, tile, P, OVERLAP)
                else:
                    await_inputs(OVERLAP)
        number = claim_tile(Counter)
    await_inputs(OVERLAP)
    publish_end(pipeline, at)
    if P.gathers:
        mbarrier.arrive(opened.index(at.stage))
