"""The ragged matmul on the ring, with a gather, LoRA's steps and one of the `epilogues`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....formats import Gate, Slices
from ....weights import Projection
from ...gemm.gates import pairing_of
from ...gemm.product import Update
from ...rows import slice_span
from ...runtime import cdiv, empty, launch, strides
from ...runtime.dependent import await_inputs
from ..pipeline import draw_tile, skip, tma_load
from . import ring as loop
from .epilogues import backward, box_column, forward, late_output, pre_columns
from .order import await_wave, find_expert, first_patience, locate_in_slice


@gluon.jit
def _load_step(
    X, gather, sources, Matrices, ring, stage, phase, place, counts, step, n_out, is_first,
    K_MAJOR: gl.constexpr, P: gl.constexpr,
):  # fmt: skip
    expert, start, height, column = place
    n_left, n_right = counts
    barrier = loop.open_stage(ring, stage, phase, place, is_first, n_left + n_right if sources is None else n_right)
    for i in gl.static_range(4):
        n = box_column(column, i, n_out, "none" if P.backward else P.pairing)
        at = [expert, n, 64 * step] if K_MAJOR else [expert, 64 * step, n]
        tma_load(Matrices, at, barrier, loop.right_box(ring, stage, i), pred=i < n_right)
    for i in gl.static_range(2):
        if sources is None:
            loop.load_box(X, start, height, 64 * i, 64 * step, barrier, loop.left_box(ring, stage, i), i < n_left)
        else:
            loop.gather_box(X, gather, sources[i], 64 * step, True, loop.left_box(ring, stage, i))
    return loop.close_stage(ring, stage, phase, P)


@gluon.jit
def _produce(arguments, tiles_n, ring, P: gl.constexpr):
    X, gather, Matrices, UpdateRows, Factor, Pre, slices, steps, update_steps, n_out, OVERLAP = arguments
    Sizes, Offs, Counter, n_experts, n_rows = slices
    await_inputs(OVERLAP)
    stage, phase, tile = 0, 1, gl.program_id(0)
    patience = first_patience(steps)
    expert, before = find_expert(slices, tile, gl.to_tensor(0), gl.to_tensor(0), tiles_n)
    while expert < n_experts:
        first, size = slice_span(gl.load(Offs + expert), gl.load(Sizes + expert), n_rows)
        block, column = locate_in_slice(tile - before, size, tiles_n)
        start, height = first + 128 * block, gl.minimum(size - 128 * block, 128)
        place = expert, start, height, column
        counts = loop.count_boxes(place, tiles_n, P)
        if P.gathered is None:
            sources: gl.constexpr = None
        else:
            sources = [loop.load_sources(gather, start, height, row) for row in (0, 64)]
        if not P.backward:  # that epilogue is bound by memory, so programs had better reach it at different times
            patience = await_wave(Counter, tile, size, patience)
        for step in range(steps):
            stage, phase = _load_step(
                X, gather, sources, Matrices, ring, stage, phase, place, counts, step, n_out, step == 0, P.k_major, P
            )
        if Factor is not None:
            for step in range(update_steps):
                stage, phase = _load_step(
                    UpdateRows, None, None, Factor, ring, stage, phase, place, counts, step, n_out, False, False, P
                )
        if P.backward:
            for box in range(counts[1]):
                barrier = loop.open_stage(ring, stage, phase, place, False, 2 * counts[0])
                left, right = pre_columns(column, box, n_out, P)
                for i in gl.static_range(2):
                    exists = i < counts[0]
                    loop.load_box(Pre, start, height, 64 * i, left, barrier, loop.left_box(ring, stage, i), exists)
                    loop.load_box(Pre, start, height, 64 * i, right, barrier, loop.right_box(ring, stage, i), exists)
                stage, phase = loop.close_stage(ring, stage, phase, P)
        tile = draw_tile(Counter)
        expert, before = find_expert(slices, tile, expert, before, tiles_n)
    loop.stop(ring, stage, phase, Counter, tile, before, P)


@gluon.jit
def _compute(operands, Late, ring, buffers, state, place, ME: gl.constexpr, P: gl.constexpr, BOXES: gl.constexpr):
    results, routing, steps, update_steps = operands
    _, start, height, _ = place
    if height <= 64 * ME:
        n_stages = steps + (0 if update_steps is None else update_steps) + (BOXES if P.backward else 0)
        stage, phase = skip(ring, state[0], state[1], n_stages, P)
        state = stage, phase, state[2]
    else:
        total = loop.zeros(BOXES)
        if P.backward:
            rows = 64 * ME + gl.arange(0, 64, gl.SliceLayout(1, total.type.layout))
            slots = gl.load(routing[0] + start + rows, mask=rows < height, other=-1)
        total, state = loop.multiply(total, Late, ring, buffers, state, steps, ME, P, False, P.k_major)
        if update_steps is not None:
            total, state = loop.multiply(total, None, ring, buffers, state, update_steps, ME, P, False, False)
        if P.backward:
            state = backward(total, slots, results, routing, ring, buffers, state, place, ME, P, BOXES)
        else:
            state = state[0], state[1], forward(total, results, buffers, state[2], place, ME, P, BOXES)
    return state


_ANY_VALUE = "x_stride n_sources token_stride rank_stride k n_experts n_rows steps update_steps tiles_n"


@gluon.jit(do_not_specialize=_ANY_VALUE.split())
def dense_matmul_kernel(
    Out, Second, X, Gather, x_stride, n_sources, Matrices, Bias, bias_stride, UpdateRows, Factor,
    Pre, Slots, Weights, Dots, token_stride, rank_stride, k, Sizes, Offs, Counter, n_experts, n_rows,
    steps, update_steps, n_out, alpha, limit, tiles_n, P: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """`n_out` is the width after the gate. `Second` takes the gate's input, or in the backward pass its output."""
    gather, slices = (Gather, x_stride, n_sources), (Sizes, Offs, Counter, n_experts, n_rows)
    results = Out, Second, Bias, bias_stride, n_out, alpha, limit
    routing = Slots, Weights, Dots, token_stride, rank_stride, k
    loop.run(
        _produce, (X, gather, Matrices, UpdateRows, Factor, Pre, slices, steps, update_steps, n_out, OVERLAP),
        _compute, (results, routing, steps, update_steps), late_output(Out, Second, P), tiles_n, Out.dtype, P,
    )  # fmt: skip


class Routing(NamedTuple):
    """For the backward pass: each row's slot, the slots' weights, and where the parts of their gradient go."""

    slots: Tensor
    weights: Tensor
    dots: Tensor
    token_stride: int
    rank_stride: int
    k: int


def launch_matmul(
    out: Tensor,
    second: Tensor | None,
    x: Tensor,
    projection: Projection,
    slices: Slices,
    gather: Tensor | None,
    gate: Gate | None,
    update: Update | None,
    pre: Tensor | None = None,
    routing: Routing | None = None,
    weighs: bool = False,
) -> None:
    """With `pre` and `routing`, the product is the gradient of the gate's output, and `out` that of `pre`."""
    w, bias, (n_experts, n_in, width) = projection.values, projection.bias, projection.shape
    k_major = w.stride(2) != 1
    arguments = (
        loop.ragged_boxes(second), loop.ragged_boxes(x) if gather is None else x, *loop.gather_arguments(x, gather),
        loop.stacked_boxes(w.mT if k_major else w), bias, strides(bias, 2)[0],
        update and loop.ragged_boxes(update.rows), update and loop.stacked_boxes(update.factor),
        loop.ragged_boxes(pre), *(routing or [None] * 6), slices.sizes, slices.offs, slices.block_offs,
        n_experts, out.shape[0], n_in // 64, update and cdiv(update.rows.shape[1], 64),
        width if routing else out.shape[1], *(gate[1:] if gate else (0.0, 0.0)),
    )  # fmt: skip
    loop.launch_ring(
        dense_matmul_kernel, out, arguments, int(width), gathered=None if gather is None else "left", k_major=k_major,
        gate=gate and gate.kind, pairing=pairing_of(gate), backward=routing is not None, weighs=weighs,
    )  # fmt: skip


@triton.jit(do_not_specialize=["n_slots", "n_parts"])
def sum_dots_kernel(Out, Dots, BiasDots, RowOf, n_slots, n_parts, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    slots = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    is_kept = tl.load(RowOf + slots, mask=slots < n_slots, other=-1) >= 0
    total = tl.zeros([128], tl.float32) if BiasDots is None else tl.load(BiasDots + slots, mask=is_kept, other=0)
    for part in range(n_parts):
        total += tl.load(Dots + slots * n_parts + part, mask=is_kept, other=0)
    tl.store(Out + slots, total, mask=slots < n_slots)


def gate_gradient(
    grad: Tensor,
    transposed: Projection,
    order: Any,
    pre: Tensor,
    weights: Tensor,
    gate: Gate,
    needs: tuple[bool, bool, bool],
    bias_dots: Tensor | None,
    update: Update | None,
    weighs: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`products.gate_gradient` in the epilogue of the product. Each column of tiles leaves a part of a slot's sum."""
    n_slots, inner = pre.shape[0], transposed.shape[2]
    d_pre, hidden = empty(pre, pre.shape), empty(pre, (n_slots, inner)) if needs[1] else None
    dots = empty(pre, (n_slots, cdiv(inner, 256)), torch.float32)
    routing = Routing(order.slots, weights, dots, weights.stride(0), weights.stride(1), weights.shape[1])
    launch_matmul(d_pre, hidden, grad, transposed, order.slices, order.gather, gate, update, pre, routing, weighs)
    d_weights = empty(weights, weights.shape) if needs[2] else None
    if needs[2]:
        launch(sum_dots_kernel, (cdiv(n_slots, 128), 1), d_weights, dots, bias_dots, order.row_indx, *dots.shape)
    return d_pre, hidden, d_weights
