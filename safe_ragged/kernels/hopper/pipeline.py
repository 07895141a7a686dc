"""Hopper's main loop: a persistent, warp-specialised matmul that a format completes with its `consume` function.

One warp, the producer, draws tiles from a counter, and copies their rows and packed weights into a ring of stages with
TMA. One or two warp groups, the consumers, multiply them. The weights of a tile come as two sides: gate and linear, or
without a gate just two runs of outputs. A `Variant` is all that a kernel is compiled for.

The kernel before it must be one of ours that writes only rows and the counter. The routing is older, and so the
producer reads that and the first weights before it waits.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma
from triton.tools.ragged_tma import to_ragged_indices

from ..gemm.operands import locate
from ..rows import slice_span
from ..runtime.dependent import await_inputs
from ..slots import load_experts

_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
if _RELEASE < (3, 8):
    tma_load, tma_store = tma.async_copy_global_to_shared, tma.async_copy_shared_to_global
    copy_async = async_copy.async_copy_global_to_shared
else:
    tma_load, tma_store, copy_async = tma.async_load, tma.async_store, async_copy.async_load
reinterpret = gl.shared_memory_descriptor._reinterpret if _RELEASE < (3, 9) else gl.shared_memory_descriptor.reinterpret


class Variant(NamedTuple):
    format: str
    block_out: int
    block_in: int
    power_of_two: bool
    """Whether the scales of rounded rows are powers of two."""
    is_float16: bool
    gate: str | None
    pairing: str
    n_in: int
    n_out: int
    """The width of the result, after the gate."""
    m: int
    n: int
    """A tile of the result is `m` by `n`, and is summed in `steps` of `k`."""
    k: int
    steps: int
    tiles_n: int
    side: int
    """The outputs on each side of a tile. They come in `boxes` copies, of `box` outputs each."""
    boxes: int
    box: int
    consumers: int
    stages: int
    consumer_registers: int
    producer_registers: int
    least_m: int
    """A short block of four-bit weights is multiplied with fewer rows than `m`, down to so many."""
    group: int
    top_k: int
    """For `Slots`. It is 0 for `Blocks`."""


class Blocks(NamedTuple):
    """The blocks of rows for one block size, from the library's own sort."""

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
def _find_tile(blocks, n_blocks, n_experts, n_rows, tile, P: gl.constexpr):
    """A tile's place: its expert, first row, row count and first column. A dropped slot has no rows."""
    block, column = locate(tile, n_blocks, P.tiles_n, P.group)
    if P.top_k:
        Ids, Map, token_stride, rank_stride, map_stride, map_length = blocks
        expert = load_experts(
            Ids, Map, token_stride, rank_stride, map_stride, map_length, block, block >= 0, n_experts, P.top_k
        )
        start, height = block, (expert >= 0).to(gl.int32)
    else:
        entry = gl.load(blocks.schedule + block)
        expert, skipped = entry & 0xFFFF, ((entry >> 16) & 0xFFFF) * P.m
        size = gl.minimum(gl.load(blocks.sizes + expert) - skipped, P.m)
        start, height = slice_span(gl.load(blocks.offs + expert) + skipped, size, n_rows)
    return expert, start, height, column * P.n


@gluon.jit
def draw_tile(Counter):
    return gl.num_programs(0) + gl.atomic_add(Counter, 1, sem="relaxed")


@gluon.jit
def post_place(ring, stage, place):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    for i in gl.static_range(4):
        ring[4].index(4 * stage + i).store(gl.full([1], place[i], gl.int32, LAYOUT))


@gluon.jit
def next_place(ring, stage, phase):
    """For a consumer: wait for a tile's first stage, and return the place that came with it. The last has no rows."""
    mbarrier.wait(ring[2].index(stage), phase)
    return [gl.max(ring[4].index(4 * stage + i).load(gl.BlockedLayout([1], [32], [4], [0])), 0) for i in (0, 1, 2, 3)]


@gluon.jit
def weight_rows(n, lanes, SIDE: gl.constexpr, P: gl.constexpr):
    """Which of an expert's outputs these lanes of one side hold, in the tile from column `n` on. Clamped to exist."""
    if P.pairing == "none":
        rows = gl.minimum(n + SIDE * P.side + lanes, P.n_out - 1)
    elif P.pairing == "halves":
        rows = gl.minimum(n + lanes, P.n_out - 1) + SIDE * P.n_out
    else:
        rows = 2 * gl.minimum(n + lanes, P.n_out - 1) + SIDE
    return rows


@gluon.jit
def row_pointers(stack, expert, rows):
    return stack.start + expert.to(gl.int64) * stack.expert_stride + rows.to(gl.int64) * stack.n_stride


@gluon.jit
def add_biases(first, second, w, expert, n, lanes, P: gl.constexpr):
    """To the two sides of a tile, `[rows, lanes]`."""
    if w.bias is not None:
        first += gl.load(row_pointers(w.bias, expert, weight_rows(n, lanes, 0, P))).to(gl.float32)[None, :]
        second += gl.load(row_pointers(w.bias, expert, weight_rows(n, lanes, 1, P))).to(gl.float32)[None, :]
    return first, second


@gluon.jit
def _prefetch_scales(w, expert, n, P: gl.constexpr):
    """The consumers load the scales themselves. Running ahead of them, this brings them into L2."""
    CODE: gl.constexpr = "prefetch.global.L2 [$1]; prefetch.global.L2 [$2]; mov.b32 $0, 0;"
    LAST: gl.constexpr = (P.n_in - 1) // P.block_in
    lanes = gl.arange(0, P.side if P.block_out == 1 else 32, gl.BlockedLayout([1], [32], [1], [0]))
    for side in gl.static_range(2):
        Scales = row_pointers(w.scales, expert, weight_rows(n, lanes, side, P) // P.block_out)
        gl.inline_asm_elementwise(CODE, "=r,l,l", [Scales, Scales + LAST], gl.int32, False, 1)


@gluon.jit
def produce(X, Matrices, w, ring, blocks, Counter, n_experts, n_rows, P: gl.constexpr, OVERLAP: gl.constexpr):
    rows, weights, full, empty, _ = ring
    STEP: gl.constexpr = Matrices.block_type.shape[1]
    # From one side's box to the other's. Interleaved, a row of the descriptor has a gate and then its linear partner.
    DOWN: gl.constexpr = P.side if P.pairing == "none" else P.n_out if P.pairing == "halves" else 0
    RIGHT: gl.constexpr = P.n_in * STEP // P.k if P.pairing == "interleaved" else 0
    n_blocks = n_rows if P.top_k else gl.load(blocks.total)
    stage, phase, tile = 0, 1, gl.program_id(0)
    while tile < n_blocks * P.tiles_n:
        place = _find_tile(blocks, n_blocks, n_experts, n_rows, tile, P)
        expert, start, height, n = place
        first = expert * (2 * P.n_out if P.pairing == "halves" else P.n_out) + n
        if height > 0:
            _prefetch_scales(w, expert, n, P)
            for step in range(P.steps):
                mbarrier.wait(empty.index(stage), phase)
                if step == 0:
                    post_place(ring, stage, place)
                barrier = full.index(stage)
                mbarrier.expect(barrier, X.block_type.nbytes + 2 * P.boxes * Matrices.block_type.nbytes)
                for i in gl.static_range(2 * P.boxes):
                    at = [first + i // 2 * P.box + i % 2 * DOWN, step * STEP + i % 2 * RIGHT]
                    tma_load(Matrices, at, barrier, weights.index(stage * (2 * P.boxes) + i))
                if step == 0:
                    await_inputs(OVERLAP)
                tma_load(X, [start, step * P.k], barrier, rows.index(stage))
                stage, phase = next_stage(stage, phase, P)
        else:
            await_inputs(OVERLAP)
        tile = draw_tile(Counter)
    await_inputs(OVERLAP)
    mbarrier.wait(empty.index(stage), phase)
    post_place(ring, stage, (0, 0, 0, 0))
    mbarrier.arrive(full.index(stage))


@gluon.jit
def next_stage(stage, phase, P: gl.constexpr):
    wraps = stage == P.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def skip(ring, stage, phase, steps, P: gl.constexpr):
    """For a consumer that has no rows in a tile."""
    for _ in range(steps):
        mbarrier.wait(ring[2].index(stage), phase)
        mbarrier.arrive(ring[3].index(stage))
        stage, phase = next_stage(stage, phase, P)
    return stage, phase


@gluon.jit
def store_tile(Out, buffer, tile, start, height, row, column, BUFFERS: gl.constexpr = 1):
    """Write `tile` from `row` of a block on. The `ragged_descriptor` clips it to the block and to the width.

    The caller takes so many `BUFFERS` in turn.
    """
    tma.store_wait(BUFFERS - 1)
    buffer.store(tile.to(Out.dtype).reshape(buffer.shape))
    fence_async_shared()
    outer, middle, inner = to_ragged_indices(start, height, row)
    tma_store(Out, [outer, middle, inner, column], buffer)
