"""The main loop for 16-bit operands. All data moves in boxes of 64 by 64.

A stage of the ring has two boxes of the left operand and four of the right one, so a tile is 128 by 256. Each of the
two consumers multiplies one box of rows. The producer is a whole warp group, because TMA cannot gather. It draws tiles
from a counter, which the last draw sets to 0 again.

Triton 3.6 loses a constant that lies in a tuple inside a tuple. So the kernels take no tuple, and specialise no integer
that could be 1.
"""

from typing import Any, NamedTuple

from torch import Tensor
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

from ...runtime import Descriptor, cdiv, hardware, launch, ragged_descriptor, whole_descriptor
from ..pipeline import copy_async, next_place, next_stage, post_place, reinterpret, tma_load
from . import stores

# About so many rows of tiles go through the columns together. The tiles that run at once then cover a square.
GROUP = gl.constexpr(16)


class Variant(NamedTuple):
    last_boxes: int
    """How many of the four boxes exist in the last column of tiles."""
    gathered: str | None
    """Which operand is gathered: "left" or "right"."""
    k_major: bool = False
    """Whether the right operand is dense along the summed dimension."""
    gate: str | None = None
    pairing: str = "none"
    backward: bool = False
    """Whether the epilogue goes back through the gate."""
    weighs: bool = False
    """Whether it then stores the gate's output times the routing weight."""
    stages: int = 4
    """With two buffers for each consumer's results, they fill the shared memory."""


@gluon.constexpr_function
def _swizzled(rank):
    return gl.NVMMASharedLayout(128, 16, rank)


@gluon.constexpr_function
def _copy_layout():
    return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def left_box(ring, stage, BOX: gl.constexpr):
    return ring[0].index(2 * stage + BOX)


@gluon.jit
def right_box(ring, stage, BOX: gl.constexpr):
    return reinterpret(ring[1].index(stage), ring[1].dtype, [4, 64, 64], _swizzled(2)).index(BOX)


@gluon.jit
def count_boxes(place, tiles_n, P: gl.constexpr):
    """Of a tile's left and right operand. TMA loads no others, because it is slow to fill a box with zeros."""
    return gl.where(place[2] > 64, 2, 1), gl.where(place[3] < tiles_n - 1, 4, P.last_boxes)


@gluon.jit
def open_stage(ring, stage, phase, place, is_first, n_boxes):
    """Wait for a free stage, to which TMA will bring so many boxes. A tile's first stage also has its place."""
    mbarrier.wait(ring[3].index(stage), phase)
    if is_first:
        post_place(ring, stage, place)
    for n in gl.static_range(1, 7):  # `expect` takes only a constant
        if n_boxes == n:
            mbarrier.expect(ring[2].index(stage), n * 64 * 64 * 2)
    return ring[2].index(stage)


@gluon.jit
def close_stage(ring, stage, phase, P: gl.constexpr):
    if P.gathered is not None:
        async_copy.mbarrier_arrive(ring[2].index(stage), increment_count=False)
    return next_stage(stage, phase, P)


@gluon.jit
def load_box(Rows, start, size, row, column, barrier, box, exists):
    """From `row` of a slice on, with zeros past its end."""
    outer, middle, inner = to_ragged_indices(start, size, row)
    tma_load(Rows, [outer, middle, inner, column], barrier, box, pred=exists)


@gluon.jit
def load_sources(gather, start, size, row):
    """The indices for one box, from `row` of a slice on. `gather` is from `gather_arguments`."""
    rows = row + gl.arange(0, 64, gl.SliceLayout(1, _copy_layout()))
    return gl.load(gather[0] + start + rows, mask=rows < size, other=-1)


@gluon.jit
def gather_box(X, gather, sources, column, exists, box):
    """With zeros for an index outside `X`."""
    _, stride, n_sources = gather
    is_row = (sources.to(gl.uint32) < n_sources.to(gl.uint32)) & exists
    columns = gl.arange(0, 64, gl.SliceLayout(0, _copy_layout()))
    Rows = X + column + sources.to(gl.int64) * stride * 8
    copy_async(box, Rows[:, None] + columns[None, :], mask=is_row[:, None], cache_modifier=".cg")


@gluon.jit
def stop(ring, stage, phase, Counter, tile, n_tiles, P: gl.constexpr):
    """`tile` is the producer's last draw. There is one draw for each of the `n_tiles`."""
    gl.store(Counter, 0, mask=tile - gl.num_programs(0) == n_tiles - 1)
    mbarrier.wait(ring[3].index(stage), phase)
    post_place(ring, stage, (0, 0, 0, 0))
    mbarrier.arrive(ring[2].index(stage))
    close_stage(ring, stage, phase, P)
    if P.gathered is not None:
        mbarrier.wait(ring[2].index(stage), phase ^ 1)


@gluon.jit
def zeros(BOXES: gl.constexpr):
    """A consumer's sums, for at least so many boxes. Further columns will hold garbage."""
    WIDTH: gl.constexpr = 256 if BOXES > 2 else 64 * BOXES
    return gl.zeros([64, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))


@gluon.jit
def multiply(
    total, Late, ring, buffers, state, steps,
    ME: gl.constexpr, P: gl.constexpr, TRANSPOSED: gl.constexpr, K_MAJOR: gl.constexpr,
):  # fmt: skip
    """Add the products of at least one stage, and meanwhile store what is held.

    While one consumer waits for its own product, the other has the tensor cores.
    """
    _, boxes, full, empty, _ = ring
    stage, phase, writer = state
    WIDTH: gl.constexpr = total.shape[1]
    SHAPE: gl.constexpr = [256 // WIDTH, WIDTH, 64] if K_MAJOR else [256 // WIDTH, 64, WIDTH]
    gl.assume(steps > 0)
    for _step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        if P.gathered is not None:
            fence_async_shared()
        left = left_box(ring, stage, ME)
        right = reinterpret(boxes.index(stage), boxes.dtype, SHAPE, _swizzled(2)).index(0)
        started = warpgroup_mma(
            left.permute([1, 0]) if TRANSPOSED else left, right.permute([1, 0]) if K_MAJOR else right, total,
            is_async=True,
        )  # fmt: skip
        if Late is not None and stores.holds_any(writer):
            writer = stores.store_next(Late, buffers, writer, ME)
        total = warpgroup_mma_wait(0, deps=[started])
        mbarrier.arrive(empty.index(stage))
        stage, phase = next_stage(stage, phase, P)
    return total, (stage, phase, stores.store_rest(Late, buffers, writer, ME))


@gluon.jit
def _consume(COMPUTE: gl.constexpr, operands, Late, tiles_n, ring, buffers, ME: gl.constexpr, P: gl.constexpr):
    state = gl.to_tensor(0), gl.to_tensor(0), stores.empty_writer(gl.to_tensor(0))  # the stage, its phase, the writer
    place = next_place(ring, state[0], state[1])
    while place[2] > 0:
        if P.last_boxes == 4 or place[3] < tiles_n - 1:
            state = COMPUTE(operands, Late, ring, buffers, state, place, ME, P, 4)
        else:
            state = COMPUTE(operands, Late, ring, buffers, state, place, ME, P, P.last_boxes)
        place = next_place(ring, state[0], state[1])
    stores.store_rest(Late, buffers, state[2], ME)
    tma.store_wait(0)


@gluon.jit
def _produce(PRODUCE: gl.constexpr, sources, tiles_n, ring, P: gl.constexpr):
    """A partition's function cannot be an argument."""
    PRODUCE(sources, tiles_n, ring, P)


@gluon.jit
def run(
    PRODUCE: gl.constexpr, sources, COMPUTE: gl.constexpr, operands, Late, tiles_n, DTYPE: gl.constexpr, P: gl.constexpr
):
    """Give each warp group its role. A place is the caller's number, a first row, a row count and a column of tiles."""
    left = gl.allocate_shared_memory(DTYPE, [2 * P.stages, 64, 64], _swizzled(2))
    right = gl.allocate_shared_memory(DTYPE, [P.stages, 256, 64], _swizzled(2))
    full = gl.allocate_shared_memory(gl.int64, [P.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [P.stages, 1], mbarrier.MBarrierLayout())
    places = gl.allocate_shared_memory(gl.int32, [4 * P.stages, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for i in gl.static_range(P.stages):
        mbarrier.init(full.index(i), count=1 if P.gathered is None else 129)  # each thread's copies arrive too
        mbarrier.init(empty.index(i), count=2)
    fence_async_shared()

    ring = left, right, full, empty, places
    first = gl.allocate_shared_memory(DTYPE, [2, 64, 64], _swizzled(2))
    second = gl.allocate_shared_memory(DTYPE, [2, 64, 64], _swizzled(2))
    REGISTERS: gl.constexpr = (232, 40) if P.gathered is None else (224, 56)
    gl.warp_specialize([
        (_consume, (COMPUTE, operands, Late, tiles_n, ring, first, gl.constexpr(0), P)),
        (_consume, (COMPUTE, operands, Late, tiles_n, ring, second, gl.constexpr(1), P)),
        (_produce, (PRODUCE, sources, tiles_n, ring, P)),
    ], [4, 4], [REGISTERS[0], REGISTERS[1]])  # fmt: skip


def ragged_boxes(x: Tensor | None) -> Descriptor | None:
    return None if x is None else ragged_descriptor(x, 64, 64, _swizzled(4))


def stacked_boxes(matrices: Tensor) -> Descriptor:
    return whole_descriptor(matrices, (1, 64, 64), _swizzled(3))


def gather_arguments(x: Tensor, indices: Tensor | None) -> tuple[Any, ...]:
    """The indices, the row stride in units of 16 bytes, and the number of rows."""
    return (None,) * 3 if indices is None else (indices, x.stride(0) // 8, x.shape[0])


def launch_ring(kernel: Any, out: Tensor, arguments: tuple[Any, ...], width: int, **variant: Any) -> None:
    """`kernel` takes `out`, the `arguments`, and the number of tiles across the `width` of the right operand."""
    chosen = Variant(last_boxes=(width // 64 - 1) % 4 + 1, **variant)
    launch(
        kernel, (hardware(out).sms, 1), ragged_boxes(out), *arguments, cdiv(width, 256),
        P=Variant(*map(gl.constexpr, chosen)), num_warps=4, maxnreg=168,
    )  # fmt: skip
