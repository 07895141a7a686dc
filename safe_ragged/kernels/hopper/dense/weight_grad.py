"""The gradient of the matrices on the ring. A step sums over 64 rows of a slice, and either operand can be gathered."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....formats import Slices
from ...gemm.operands import locate
from ...rows import slice_span
from ...runtime.dependent import await_inputs
from ..pipeline import draw_tile, skip
from . import ring as loop
from . import stores


@gluon.jit
def _load_box(Rows, gather, rows, column, exists, barrier, box, GATHERED: gl.constexpr):
    sources, start, size, row = rows
    if GATHERED:
        loop.gather_box(Rows, gather, sources, column, exists, box)
    else:
        loop.load_box(Rows, start, size, row, column, barrier, box, exists)


@gluon.jit
def _produce(arguments, tiles_n, ring, P: gl.constexpr):
    A, B, gather, Sizes, Offs, Counter, n_experts, n_rows, n_in, OVERLAP = arguments
    await_inputs(OVERLAP)
    tiles_m = gl.cdiv(n_in, 128)
    stage, phase, tile = 0, 1, gl.program_id(0)
    while tile < n_experts * tiles_m * tiles_n:
        expert = tile // (tiles_m * tiles_n)
        start, size = slice_span(gl.load(Offs + expert), gl.load(Sizes + expert), n_rows)
        block, column = locate(tile % (tiles_m * tiles_n), tiles_m, tiles_n, loop.GROUP)
        m, height = 128 * block, gl.minimum(n_in - 128 * block, 128)
        place = gl.maximum(gl.cdiv(size, 64), 1), expert * n_in + m, height, column
        n_left, n_right = loop.count_boxes(place, tiles_n, P)
        by_tma = (0 if P.gathered == "left" else n_left) + (0 if P.gathered == "right" else n_right)
        coming = 0
        if P.gathered is not None:
            coming = loop.load_sources(gather, start, size, 0)
        for step in range(place[0]):
            rows = coming, start, size, 64 * step
            if P.gathered is not None:
                coming = loop.load_sources(gather, start, size, 64 * step + 64)
            barrier = loop.open_stage(ring, stage, phase, place, step == 0, by_tma)
            for i in gl.static_range(2):
                box = loop.left_box(ring, stage, i)
                _load_box(A, gather, rows, m + 64 * i, i < n_left, barrier, box, P.gathered == "left")
            for i in gl.static_range(4):
                box = loop.right_box(ring, stage, i)
                _load_box(B, gather, rows, 256 * column + 64 * i, i < n_right, barrier, box, P.gathered == "right")
            stage, phase = loop.close_stage(ring, stage, phase, P)
        tile = draw_tile(Counter)
    loop.stop(ring, stage, phase, Counter, tile, n_experts * tiles_m * tiles_n, P)


@gluon.jit
def _compute(_, Late, ring, buffers, state, place, ME: gl.constexpr, P: gl.constexpr, BOXES: gl.constexpr):
    stage, phase, writer = state
    steps, start, height, column = place
    if height <= 64 * ME:
        stage, phase = skip(ring, stage, phase, steps, P)
    else:
        total, state = loop.multiply(loop.zeros(BOXES), Late, ring, buffers, state, steps, ME, P, True, False)
        stage, phase, writer = state
        boxes = stores.boxes_of(total)
        for i in gl.static_range(BOXES):
            writer = stores.hold(Late, writer, boxes[i], start, height, 256 * column + 64 * i, i)
    return stage, phase, writer


@gluon.jit(do_not_specialize=["stride", "n_sources", "n_experts", "n_rows", "tiles_n"])
def dense_weight_grad_kernel(
    Out, A, B, Gather, stride, n_sources, Sizes, Offs, Counter, n_experts, n_rows, n_in, tiles_n,
    P: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """`Out` has all experts' rows, one below the other."""
    sources = A, B, (Gather, stride, n_sources), Sizes, Offs, Counter, n_experts, n_rows, n_in, OVERLAP
    loop.run(_produce, sources, _compute, None, Out, tiles_n, Out.dtype, P)


def launch_weight_grad(out: Tensor, a: Tensor, b: Tensor, gather: Tensor | None, side: int, slices: Slices) -> None:
    """Write `a[slice].T @ b[slice]` for each slice. `gather` chooses the rows of `a` if `side` is 0, or else of `b`."""
    n_experts, n_in, n_out = out.shape
    operands = [x if gather is not None and i == side else loop.ragged_boxes(x) for i, x in enumerate((a, b))]
    loop.launch_ring(
        dense_weight_grad_kernel, out.as_strided((n_experts * n_in, n_out), (n_out, 1), 0),
        (*operands, *loop.gather_arguments((a, b)[side], gather), slices.sizes, slices.offs, slices.block_offs,
         n_experts, (b, a)[side].shape[0], n_in),
        n_out, gathered=None if gather is None else ("left", "right")[side],
    )  # fmt: skip
