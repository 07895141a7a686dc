"""The ragged matmul on `mainloop`, with a gather, LoRA's steps and one of the `epilogues`.

A tile's stages are the steps of its sum, then those of LoRA, and in the backward pass one for each box of its output,
which brings the gate's input.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ....gates import gate_constants, gate_variant, pairing_of
from ....rows import slice_span
from ....runtime import cdiv, empty, launch, strides
from ....runtime.dependent import await_inputs
from ...problem import Problem
from ..pipeline import Tile, claim_tile, first_cursor, skip, tma_load
from . import mainloop
from .epilogues import Outputs, Routing, backward, box_column, deferred_output, forward, pre_columns
from .mainloop import Gather, Variant, ragged_boxes, stacked_boxes
from .scheduler import Schedule, await_wave, find_expert, locate_in_slice, poll_limit


class _Sources(NamedTuple):
    """What the producer reads."""

    x: tma.tensor_descriptor | gl.tensor
    gather: Gather
    matrices: tma.tensor_descriptor
    linear: tma.tensor_descriptor | None
    update_rows: tma.tensor_descriptor | None
    factor: tma.tensor_descriptor | None
    pre: tma.tensor_descriptor | None
    schedule: Schedule
    steps: gl.tensor
    update_steps: gl.tensor | None
    n_out: gl.tensor
    overlap: gl.constexpr


class _Operands(NamedTuple):
    """What a consumer needs."""

    outputs: Outputs
    routing: Routing
    steps: gl.tensor
    update_steps: gl.tensor | None


@gluon.jit
def _load_step(
    X, gather, sources, Matrices, Linear, pipeline, at, tile, n_left, n_right, step, n_out, is_first,
    K_MAJOR: gl.constexpr, P: gl.constexpr,
):  # fmt: skip
    full = mainloop.open_stage(pipeline, at, tile, is_first, n_left + n_right if sources is None else n_right)
    for i in gl.static_range(4):
        n = box_column(tile.column, i, n_out if Linear is None else 0, "none" if P.backward else P.pairing)
        corner = [tile.expert, n, 64 * step] if K_MAJOR else [tile.expert, 64 * step, n]
        Own = Matrices if Linear is None or i % 2 == 0 else Linear
        tma_load(Own, corner, full, mainloop.right_box(pipeline, at, i), pred=i < n_right)
    for i in gl.static_range(2):
        box = mainloop.left_box(pipeline, at, i)
        if sources is None:
            mainloop.load_box(X, tile.start, tile.height, 64 * i, 64 * step, full, box, i < n_left)
        else:
            mainloop.gather_box(X, gather, sources[i], 64 * step, True, box)
    return mainloop.close_stage(pipeline, at, P)


@gluon.jit
def _produce(arguments, tiles_n, pipeline, P: gl.constexpr):
    X, gather, Matrices, Linear, UpdateRows, Factor, Pre, schedule, steps, update_steps, n_out, OVERLAP = arguments
    await_inputs(OVERLAP)
    at, number = first_cursor(True), gl.program_id(0)
    most_polls = poll_limit(steps)
    expert, before = find_expert(schedule, number, gl.to_tensor(0), gl.to_tensor(0), tiles_n)
    while expert < schedule.n_experts:
        first, size = slice_span(gl.load(schedule.offs + expert), gl.load(schedule.sizes + expert), schedule.n_rows)
        block, column = locate_in_slice(number - before, size, tiles_n)
        start, height = first + 128 * block, gl.minimum(size - 128 * block, 128)
        tile = Tile(expert, start, height, column)
        n_left, n_right = mainloop.count_boxes(tile, tiles_n, P)
        if P.gathered is None:
            sources: gl.constexpr = None
        else:
            sources = [mainloop.load_sources(gather, start, height, row) for row in (0, 64)]
        if not P.backward:  # that epilogue is bound by memory, so programs had better reach it at different times
            most_polls = await_wave(schedule.counter, number, size, most_polls)
        for step in range(steps):
            at = _load_step(
                X, gather, sources, Matrices, Linear, pipeline, at, tile, n_left, n_right, step, n_out, step == 0,
                P.k_major, P,
            )  # fmt: skip
        if Factor is not None:
            for step in range(update_steps):
                at = _load_step(
                    UpdateRows, None, None, Factor, None, pipeline, at, tile, n_left, n_right, step, n_out, False,
                    False, P,
                )  # fmt: skip
        if P.backward:
            for box in range(n_right):
                full = mainloop.open_stage(pipeline, at, tile, False, 2 * n_left)
                left, right = pre_columns(column, box, n_out, P)
                for i in gl.static_range(2):
                    exists = i < n_left
                    mainloop.load_box(
                        Pre, start, height, 64 * i, left, full, mainloop.left_box(pipeline, at, i), exists
                    )
                    mainloop.load_box(
                        Pre, start, height, 64 * i, right, full, mainloop.right_box(pipeline, at, i), exists
                    )
                at = mainloop.close_stage(pipeline, at, P)
        number = claim_tile(schedule.counter)
        expert, before = find_expert(schedule, number, expert, before, tiles_n)
    mainloop.stop(pipeline, at, schedule.counter, number, before, P)


@gluon.jit
def _compute(
    operands, Deferred, pipeline, buffers, at, writer, tile, ME: gl.constexpr, P: gl.constexpr, BOXES: gl.constexpr
):
    outputs, routing, steps, update_steps = operands
    if tile.height <= 64 * ME:
        at = skip(pipeline, at, steps + (0 if update_steps is None else update_steps) + (BOXES if P.backward else 0))
    else:
        total = mainloop.zeros(BOXES)
        if P.backward:
            rows = 64 * ME + gl.arange(0, 64, gl.SliceLayout(1, total.type.layout))
            slots = gl.load(routing.slots + tile.start + rows, mask=rows < tile.height, other=-1)
        total, at, writer = mainloop.multiply(
            total, Deferred, pipeline, buffers, at, writer, steps, ME, P, False, P.k_major
        )
        if update_steps is not None:
            total, at, writer = mainloop.multiply(
                total, None, pipeline, buffers, at, writer, update_steps, ME, P, False, False
            )
        if P.backward:
            at, writer = backward(total, slots, outputs, routing, pipeline, buffers, at, writer, tile, ME, P, BOXES)
        else:
            writer = forward(total, outputs, buffers, writer, tile, ME, P, BOXES)
    return at, writer


_ANY_VALUE = "x_stride n_sources token_stride rank_stride k n_experts n_rows steps update_steps tiles_n"


@gluon.jit(do_not_specialize=_ANY_VALUE.split())
def dense_matmul_kernel(
    Out, Second, X, Indices, x_stride, n_sources, Matrices, Linear, Bias, LinearBias, bias_stride, UpdateRows, Factor,
    Pre, Slots, Weights, Dots, token_stride, rank_stride, k, Sizes, Offs, Counter, n_experts, n_rows,
    steps, update_steps, n_out, alpha, limit, tiles_n, P: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    gather, schedule = Gather(Indices, x_stride, n_sources), Schedule(Sizes, Offs, Counter, n_experts, n_rows)
    outputs = Outputs(Out, Second, Bias, LinearBias, bias_stride, n_out, alpha, limit)
    routing = Routing(Slots, Weights, Dots, token_stride, rank_stride, k)
    sources = _Sources(
        X, gather, Matrices, Linear, UpdateRows, Factor, Pre, schedule, steps, update_steps, n_out, OVERLAP
    )
    mainloop.run(
        _produce, sources, _compute, _Operands(outputs, routing, steps, update_steps), deferred_output(Out, Second, P),
        tiles_n, Out.dtype, P,
    )  # fmt: skip


def launch_product(out: Tensor, second: Tensor | None, problem: Problem, dots: Tensor | None = None) -> None:
    """`second` takes the gate's input. Backward, it takes the gate's output, and `out` the input's gradient."""
    x, w, bias, update = problem.x.values, problem.projection.values, problem.projection.bias, problem.update
    gather, slices, back, k_major = problem.gather, problem.sorted.slices, problem.backward, w.stride(2) != 1
    gate, linear = back.gate if back else problem.gate, problem.projection.linear
    assert second is None or linear is None, "a pair's last box of gates would overwrite its saved linear half"
    routing = (back.slots, back.weights, dots, *back.weights.stride(), back.weights.shape[1]) if back else (None,) * 6
    arguments = (
        ragged_boxes(second), ragged_boxes(x) if gather is None else x, *mainloop.gather_of(x, gather),
        stacked_boxes(w.mT if k_major else w), linear and stacked_boxes(linear.values.mT if k_major else linear.values),
        bias, linear and linear.bias, strides(bias, 2)[0],
        update and ragged_boxes(update.rows), update and stacked_boxes(update.factor),
        back and ragged_boxes(back.pre), *routing, slices.sizes, slices.offs, slices.block_offs,
        w.shape[0], out.shape[0], cdiv(problem.n_in, 64), update and cdiv(update.rows.shape[1], 64), problem.n_out,
        *gate_constants(gate),
    )  # fmt: skip
    variant = Variant(
        None if gather is None else "left", k_major, gate_variant(gate), pairing_of(gate),
        backward=back is not None, weighted=back is not None and back.is_weighted,
    )  # fmt: skip
    width = cdiv(problem.n_out, 64) * 64 * (problem.width // problem.n_out)
    mainloop.launch_tiles(dense_matmul_kernel, out, arguments, width, variant)


@triton.jit(do_not_specialize=["n_slots", "n_parts"])
def sum_dots_kernel(Out, Dots, BiasDots, RowOf, n_slots, n_parts, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    slots = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    is_kept = tl.load(RowOf + slots, mask=slots < n_slots, other=-1) >= 0
    total = tl.zeros([128], tl.float32) if BiasDots is None else tl.load(BiasDots + slots, mask=is_kept, other=0)
    for part in range(n_parts):
        total += tl.load(Dots + slots * n_parts + part, mask=is_kept, other=0)
    tl.store(Out + slots, total, mask=slots < n_slots)


def launch_gate_gradient(problem: Problem) -> Tensor:
    """Return the gradient of the gate's input. Each column of tiles leaves a part of a routing weight's gradient."""
    back, n_slots = problem.backward, problem.grouping.n_rows
    assert back is not None and back.d_pre is not None
    dots = empty(back.pre, (n_slots, cdiv(problem.width, 256)), torch.float32)
    launch_product(back.d_pre, back.hidden, problem, dots)
    if back.d_weights is not None:
        launch(
            sum_dots_kernel, (cdiv(n_slots, 128), 1), back.d_weights, dots, back.bias_dots, back.row_indx, *dots.shape
        )
    return back.d_pre
