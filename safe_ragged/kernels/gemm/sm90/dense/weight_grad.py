"""The matrices' gradient on `mainloop`. A step sums over 64 rows of a slice, and either operand can be gathered.

The output has all experts' rows, one below the other, so a consumer needs no expert. That place of a `Tile` tells it
the number of steps.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ....operands import locate
from ....rows import slice_span
from ....runtime.dependent import await_inputs
from ...problem import Problem
from ..pipeline import Tile, claim_tile, first_cursor, skip
from . import mainloop, stores
from .mainloop import Gather, Variant, ragged_boxes
from .scheduler import Schedule

# The kernel gathers again for each tile across the other operand. Past this width of that, one copy costs less.
_WIDEST_GATHER = 4096


class _Sources(NamedTuple):
    """What the producer reads."""

    left: tma.tensor_descriptor | gl.tensor
    right: tma.tensor_descriptor | gl.tensor
    gather: Gather
    schedule: Schedule
    n_in: gl.tensor
    overlap: gl.constexpr


@gluon.jit
def _load_box(Rows, gather, rows, column, exists, full, box, GATHERED: gl.constexpr):
    sources, start, size, row = rows
    if GATHERED:
        mainloop.gather_box(Rows, gather, sources, column, exists, box)
    else:
        mainloop.load_box(Rows, start, size, row, column, full, box, exists)


@gluon.jit
def _produce(arguments, tiles_n, pipeline, P: gl.constexpr):
    A, B, gather, schedule, n_in, OVERLAP = arguments
    await_inputs(OVERLAP)
    tiles_m = gl.cdiv(n_in, 128)
    at, number = first_cursor(True), gl.program_id(0)
    while number < schedule.n_experts * tiles_m * tiles_n:
        expert = number // (tiles_m * tiles_n)
        start, size = slice_span(gl.load(schedule.offs + expert), gl.load(schedule.sizes + expert), schedule.n_rows)
        block, column = locate(number % (tiles_m * tiles_n), tiles_m, tiles_n, mainloop.GROUP)
        m, height = 128 * block, gl.minimum(n_in - 128 * block, 128)
        steps = gl.maximum(gl.cdiv(size, 64), 1)
        tile = Tile(steps, expert * n_in + m, height, column)
        n_left, n_right = mainloop.count_boxes(tile, tiles_n, P)
        by_tma = (0 if P.gathered == "left" else n_left) + (0 if P.gathered == "right" else n_right)
        coming = 0
        if P.gathered is not None:
            coming = mainloop.load_sources(gather, start, size, 0)
        for step in range(steps):
            rows = coming, start, size, 64 * step
            if P.gathered is not None:
                coming = mainloop.load_sources(gather, start, size, 64 * step + 64)
            full = mainloop.open_stage(pipeline, at, tile, step == 0, by_tma)
            for i in gl.static_range(2):
                box = mainloop.left_box(pipeline, at, i)
                _load_box(A, gather, rows, m + 64 * i, i < n_left, full, box, P.gathered == "left")
            for i in gl.static_range(4):
                box = mainloop.right_box(pipeline, at, i)
                _load_box(B, gather, rows, 256 * column + 64 * i, i < n_right, full, box, P.gathered == "right")
            at = mainloop.close_stage(pipeline, at, P)
        number = claim_tile(schedule.counter)
    mainloop.stop(pipeline, at, schedule.counter, number, schedule.n_experts * tiles_m * tiles_n, P)


@gluon.jit
def _compute(_, Out, pipeline, buffers, at, writer, tile, ME: gl.constexpr, P: gl.constexpr, BOXES: gl.constexpr):
    steps, _start, height, column = tile
    if height <= 64 * ME:
        at = skip(pipeline, at, steps)
    else:
        total = mainloop.zeros(BOXES)
        total, at, writer = mainloop.multiply(total, Out, pipeline, buffers, at, writer, steps, ME, P, True, False)
        boxes = stores.boxes_of(total)
        for i in gl.static_range(BOXES):
            writer = stores.defer(Out, writer, boxes[i], tile, 256 * column + 64 * i, i)
    return at, writer


@gluon.jit(do_not_specialize=["stride", "n_sources", "n_experts", "n_rows", "tiles_n"])
def dense_weight_grad_kernel(
    Out, A, B, Indices, stride, n_sources, Sizes, Offs, Counter, n_experts, n_rows, n_in, tiles_n,
    P: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    gather, schedule = Gather(Indices, stride, n_sources), Schedule(Sizes, Offs, Counter, n_experts, n_rows)
    mainloop.run(_produce, _Sources(A, B, gather, schedule, n_in, OVERLAP), _compute, None, Out, tiles_n, Out.dtype, P)


def launch_weight_gradient(problem: Problem) -> None:
    assert problem.grad is not None
    (slices, n_rows, indices, _), (n_experts, n_in, n_out) = problem.sorted, problem.projection.shape
    left = indices is not None and problem.x.of_tokens and n_out <= _WIDEST_GATHER
    right = indices is not None and problem.grad.of_tokens and n_in <= _WIDEST_GATHER
    a = problem.x.values if left else ragged_boxes(problem.gathered(problem.x))
    b = problem.grad.values if right else ragged_boxes(problem.gathered(problem.grad))
    gather = mainloop.gather_of((problem.x if left else problem.grad).values, indices if left or right else None)
    mainloop.launch_tiles(
        dense_weight_grad_kernel, problem.projection.values.as_strided((n_experts * n_in, n_out), (n_out, 1), 0),
        (a, b, *gather, slices.sizes, slices.offs, slices.block_offs, n_experts, n_rows, n_in), n_out,
        Variant("left" if left else "right" if right else None),
    )  # fmt: skip
