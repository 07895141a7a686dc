"""The main loop of Hopper's kernels for 16-bit operands. All data moves in boxes of 64 by 64, and a tile is 128 by 256.

    warps 0 to 3    the first consumer: multiplies the tile's upper box of rows with wgmma, and runs the epilogue
    warps 4 to 7    the second consumer, for the lower box
    warps 8 to 11   the producer: takes tiles from a counter, which its last claim resets, and starts their copies.
                    It is a whole warp group, because TMA cannot gather: gathered rows come by cp.async.

Shared memory holds the `Pipeline`, whose stage is two boxes of the left operand and four of the right one, and two
buffers of one box for each consumer's results. `pipeline` tells what its barriers guard. Where an operand is gathered,
each of the producer's 128 threads also arrives at `full`, when its copies have landed.

Triton 3.6 loses a constant that lies in a tuple inside a kernel's tuple argument. So the kernels take no tuple, and
specialise no integer that could be 1.
"""

from typing import NamedTuple

from torch import Tensor
from triton import JITFunction
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.tools.ragged_tma import to_ragged_indices

from ....gates import GateVariant
from ....runtime import Descriptor, as_constants, cdiv, hardware, launch, ragged_descriptor, whole_descriptor
from ..pipeline import (
    advance,
    await_tile,
    copy_async,
    first_cursor,
    make_pipeline,
    publish_end,
    publish_tile,
    reinterpret,
    tma_load,
)
from . import TILES, stores

# About so many rows of tiles go through the columns together. The tiles that run at once then cover a square.
GROUP = gl.constexpr(TILES.group)
# With the consumers' buffers, they fill the shared memory.
_STAGES = gl.constexpr(TILES.stages)


class Variant(NamedTuple):
    """All that a kernel is compiled for."""

    gathered: str | None
    """Which operand is gathered: "left" or "right"."""
    k_major: bool = False
    """Whether the right operand is dense along the summed dimension."""
    gate: GateVariant | None = None
    pairing: str = "none"
    backward: bool = False
    """Whether the epilogue goes back through the gate."""
    weighted: bool = False
    """Whether it then stores the gate's output times the routing weight."""
    last_boxes: int = 4
    """How many of the four boxes exist in the last column of tiles."""


class Gather(NamedTuple):
    """All None, unless an operand is gathered."""

    indices: Tensor | None
    row_stride: int | None
    """In units of 16 bytes."""
    n_sources: int | None


@gluon.constexpr_function
def _swizzled(rank):
    return gl.NVMMASharedLayout(128, 16, rank)


@gluon.constexpr_function
def _copy_layout():
    return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def left_box(pipeline, at, BOX: gl.constexpr):
    return pipeline.rows.index(2 * at.stage + BOX)


@gluon.jit
def right_box(pipeline, at, BOX: gl.constexpr):
    return reinterpret(pipeline.weights.index(at.stage), pipeline.weights.dtype, [4, 64, 64], _swizzled(2)).index(BOX)


@gluon.jit
def count_boxes(tile, tiles_n, P: gl.constexpr):
    """Of a tile's left and right operand. TMA loads no others, because it is slow to fill a box with zeros."""
    return gl.where(tile.height > 64, 2, 1), gl.where(tile.column < tiles_n - 1, 4, P.last_boxes)


@gluon.jit
def open_stage(pipeline, at, tile, is_first, n_boxes):
    """Wait for a free stage, to which TMA will bring so many boxes. Return the barrier that counts them."""
    mbarrier.wait(pipeline.empty.index(at.stage), at.phase)
    if is_first:
        publish_tile(pipeline, at, tile)
    for n in gl.static_range(1, 7):  # `expect` takes only a constant
        if n_boxes == n:
            mbarrier.expect(pipeline.full.index(at.stage), n * 64 * 64 * 2)
    return pipeline.full.index(at.stage)


@gluon.jit
def close_stage(pipeline, at, P: gl.constexpr):
    if P.gathered is not None:
        async_copy.mbarrier_arrive(pipeline.full.index(at.stage), increment_count=False)
    return advance(pipeline, at)


@gluon.jit
def load_box(Rows, start, size, row, column, barrier, box, exists):
    """From `row` of a slice on, with zeros past its end."""
    outer, middle, inner = to_ragged_indices(start, size, row)
    tma_load(Rows, [outer, middle, inner, column], barrier, box, pred=exists)


@gluon.jit
def load_sources(gather, start, size, row):
    """The indices for one box, from `row` of a slice on."""
    rows = row + gl.arange(0, 64, gl.SliceLayout(1, _copy_layout()))
    return gl.load(gather.indices + start + rows, mask=rows < size, other=-1)


@gluon.jit
def gather_box(X, gather, sources, column, exists, box):
    """With zeros for an index outside `X`."""
    is_row = (sources.to(gl.uint32) < gather.n_sources.to(gl.uint32)) & exists
    columns = gl.arange(0, 64, gl.SliceLayout(0, _copy_layout()))
    Rows = X + column + sources.to(gl.int64) * gather.row_stride * 8
    copy_async(box, Rows[:, None] + columns[None, :], mask=is_row[:, None], cache_modifier=".cg")


@gluon.jit
def stop(pipeline, at, Counter, number, n_tiles, P: gl.constexpr):
    """`number` is the producer's last claim. There is one claim for each of the `n_tiles`."""
    gl.store(Counter, 0, mask=number - gl.num_programs(0) == n_tiles - 1)
    publish_end(pipeline, at)
    close_stage(pipeline, at, P)
    if P.gathered is not None:
        mbarrier.wait(pipeline.full.index(at.stage), at.phase ^ 1)


@gluon.jit
def zeros(BOXES: gl.constexpr):
    """A consumer's sums, for at least so many boxes. Further columns will hold garbage."""
    WIDTH: gl.constexpr = 256 if BOXES > 2 else 64 * BOXES
    return gl.zeros([64, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))


@gluon.jit
def multiply(
    total, Deferred, pipeline, buffers, at, writer, steps,
    ME: gl.constexpr, P: gl.constexpr, TRANSPOSED: gl.constexpr, K_MAJOR: gl.constexpr,
):  # fmt: skip
    """Add the products of at least one stage, and meanwhile store the last tile's deferred boxes.

    While one consumer waits for its own product, the other has the tensor cores.
    """
    WIDTH: gl.constexpr = total.shape[1]
    SHAPE: gl.constexpr = [256 // WIDTH, WIDTH, 64] if K_MAJOR else [256 // WIDTH, 64, WIDTH]
    gl.assume(steps > 0)
    for _step in range(steps):
        mbarrier.wait(pipeline.full.index(at.stage), at.phase)
        if P.gathered is not None:
            fence_async_shared()
        left = left_box(pipeline, at, ME)
        right = reinterpret(pipeline.weights.index(at.stage), pipeline.weights.dtype, SHAPE, _swizzled(2)).index(0)
        started = warpgroup_mma(
            left.permute([1, 0]) if TRANSPOSED else left, right.permute([1, 0]) if K_MAJOR else right, total,
            is_async=True,
        )  # fmt: skip
        if Deferred is not None and stores.has_deferred(writer):
            writer = stores.store_next(Deferred, buffers, writer, ME)
        total = warpgroup_mma_wait(0, deps=[started])
        mbarrier.arrive(pipeline.empty.index(at.stage))
        at = advance(pipeline, at)
    return total, at, stores.store_rest(Deferred, buffers, writer, ME)


@gluon.jit
def _consume(COMPUTE: gl.constexpr, operands, Deferred, tiles_n, pipeline, buffers, ME: gl.constexpr, P: gl.constexpr):
    at, writer = first_cursor(False), stores.empty_writer(gl.to_tensor(0))
    tile = await_tile(pipeline, at)
    while tile.height > 0:
        if P.last_boxes == 4 or tile.column < tiles_n - 1:
            at, writer = COMPUTE(operands, Deferred, pipeline, buffers, at, writer, tile, ME, P, 4)
        else:
            at, writer = COMPUTE(operands, Deferred, pipeline, buffers, at, writer, tile, ME, P, P.last_boxes)
        tile = await_tile(pipeline, at)
    stores.store_rest(Deferred, buffers, writer, ME)
    tma.store_wait(0)


@gluon.jit
def _produce(PRODUCE: gl.constexpr, sources, tiles_n, pipeline, P: gl.constexpr):
    """A partition's function cannot be an argument."""
    PRODUCE(sources, tiles_n, pipeline, P)


@gluon.jit
def run(
    PRODUCE: gl.constexpr, sources, COMPUTE: gl.constexpr, operands, Deferred, tiles_n, DTYPE: gl.constexpr,
    P: gl.constexpr,
):  # fmt: skip
    """Give each warp group its role. Here a tile's `column` counts tiles."""
    left = gl.allocate_shared_memory(DTYPE, [2 * _STAGES, 64, 64], _swizzled(2))
    right = gl.allocate_shared_memory(DTYPE, [_STAGES, 256, 64], _swizzled(2))
    pipeline = make_pipeline(left, right, _STAGES, 1 if P.gathered is None else 129, 2)
    first = gl.allocate_shared_memory(DTYPE, [2, 64, 64], _swizzled(2))
    second = gl.allocate_shared_memory(DTYPE, [2, 64, 64], _swizzled(2))
    REGISTERS: gl.constexpr = (232, 40) if P.gathered is None else (224, 56)
    gl.warp_specialize([
        (_consume, (COMPUTE, operands, Deferred, tiles_n, pipeline, first, gl.constexpr(0), P)),
        (_consume, (COMPUTE, operands, Deferred, tiles_n, pipeline, second, gl.constexpr(1), P)),
        (_produce, (PRODUCE, sources, tiles_n, pipeline, P)),
    ], [4, 4], [REGISTERS[0], REGISTERS[1]])  # fmt: skip


def ragged_boxes(x: Tensor | None) -> Descriptor | None:
    return None if x is None else ragged_descriptor(x, 64, 64, _swizzled(4))


def stacked_boxes(matrices: Tensor) -> Descriptor:
    return whole_descriptor(matrices, (1, 64, 64), _swizzled(3))


def gather_of(x: Tensor, indices: Tensor | None) -> Gather:
    return Gather(None, None, None) if indices is None else Gather(indices, x.stride(0) // 8, x.shape[0])


def launch_tiles(kernel: JITFunction, out: Tensor, arguments: tuple[object, ...], width: int, variant: Variant) -> None:
    """`kernel` takes `out`, the `arguments`, and the number of tiles across the `width` of the right operand."""
    variant = variant._replace(last_boxes=(width // 64 - 1) % 4 + 1)
    launch(
        kernel, (hardware(out).sms, 1), ragged_boxes(out), *arguments, cdiv(width, 256),
        P=as_constants(variant), num_warps=4, maxnreg=168,
    )  # fmt: skip
