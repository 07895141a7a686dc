"""What Hopper's warp-specialised kernels share: the pipeline from a producer to its consumers, and the TMA store.

The kernels are persistent. The producer takes tiles from a counter in global memory, and fills the pipeline's stages,
one for each step of a tile's sum. A tile's first stage also brings its coordinates. A tile without rows ends the work.

    full[stage]    the producer arrives, and TMA counts its bytes; consumers wait before they read the stage
    empty[stage]   each consumer arrives when its wgmma has read the stage; the producer waits before it fills it again
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma
from triton.tools.ragged_tma import to_ragged_indices

# Releases 3.8 and 3.9 renamed these.
tma_load = getattr(tma, "async_load", None) or vars(tma)["async_copy_global_to_shared"]
tma_store = getattr(tma, "async_store", None) or vars(tma)["async_copy_shared_to_global"]
copy_async = getattr(async_copy, "async_load", None) or vars(async_copy)["async_copy_global_to_shared"]
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


class Pipeline(NamedTuple):
    """All in shared memory, with a part for each stage."""

    rows: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    tiles: gl.shared_memory_descriptor
    """The four numbers of a `Tile`."""


class Cursor(NamedTuple):
    """A stage, and the phase of its barrier that is next awaited."""

    stage: gl.tensor
    phase: gl.tensor


class Tile(NamedTuple):
    expert: gl.tensor
    start: gl.tensor
    """Its first row."""
    height: gl.tensor
    column: gl.tensor


@gluon.jit
def make_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def make_pipeline(rows, weights, STAGES: gl.constexpr, ARRIVALS: gl.constexpr, CONSUMERS: gl.constexpr):
    """So many threads arrive when a stage is full."""
    full, empty = make_barriers(STAGES, ARRIVALS), make_barriers(STAGES, CONSUMERS)
    tiles = gl.allocate_shared_memory(gl.int32, [4 * STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    fence_async_shared()
    return Pipeline(rows, weights, full, empty, tiles)


@gluon.jit
def first_cursor(IS_PRODUCER: gl.constexpr):
    """A barrier's phase 1 counts as complete at the start, so the producer finds every stage empty."""
    return Cursor(gl.to_tensor(0), gl.to_tensor(1 if IS_PRODUCER else 0))


@gluon.jit
def advance(pipeline, at):
    wraps = at.stage == pipeline.full.shape[0] - 1
    return Cursor(gl.where(wraps, 0, at.stage + 1), at.phase ^ wraps.to(gl.int32))


@gluon.jit
def claim_tile(Counter):
    """The number of this program's next tile. Its first was its own id."""
    return gl.num_programs(0) + gl.atomic_add(Counter, 1, sem="relaxed")


@gluon.jit
def publish_tile(pipeline, at, tile):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    for i in gl.static_range(4):
        pipeline.tiles.index(4 * at.stage + i).store(gl.full([1], tile[i], gl.int32, LAYOUT))


@gluon.jit
def publish_end(pipeline, at):
    mbarrier.wait(pipeline.empty.index(at.stage), at.phase)
    publish_tile(pipeline, at, (0, 0, 0, 0))
    mbarrier.arrive(pipeline.full.index(at.stage))


@gluon.jit
def read_tile(pipeline, at):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return Tile(*[gl.max(pipeline.tiles.index(4 * at.stage + i).load(LAYOUT), 0) for i in (0, 1, 2, 3)])


@gluon.jit
def await_tile(pipeline, at):
    """For a consumer: wait for a tile's first stage, and return the tile."""
    mbarrier.wait(pipeline.full.index(at.stage), at.phase)
    return read_tile(pipeline, at)


@gluon.jit
def skip(pipeline, at, n_stages):
    """For a consumer that has no rows in a tile."""
    for _ in range(n_stages):
        mbarrier.wait(pipeline.full.index(at.stage), at.phase)
        mbarrier.arrive(pipeline.empty.index(at.stage))
        at = advance(pipeline, at)
    return at


@gluon.jit
def store_box(Out, buffer, box, start, height, row, column, BUFFERS: gl.constexpr = 1):
    """Write `box` from `row` of a tile on. The `ragged_descriptor` clips it to the tile's rows and to the width.

    The caller takes so many `BUFFERS` in turn.
    """
    tma.store_wait(BUFFERS - 1)
    buffer.store(box.to(Out.dtype).reshape(buffer.shape))
    fence_async_shared()
    outer, middle, inner = to_ragged_indices(start, height, row)
    tma_store(Out, [outer, middle, inner, column], buffer)
