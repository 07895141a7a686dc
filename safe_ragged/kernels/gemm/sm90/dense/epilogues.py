"""What a consumer makes of its sums: it stores them, applies the gate, or goes back through the gate."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ....gates import activation_and_gradients, gated
from ....operands import halves
from ..pipeline import advance
from . import mainloop, stores


class Outputs(NamedTuple):
    out: tma.tensor_descriptor
    second: tma.tensor_descriptor | None
    """Takes the gate's input, or in the backward pass its output."""
    bias: gl.tensor | None
    linear_bias: gl.tensor | None
    """That of a pair's second half."""
    bias_stride: gl.tensor
    n_out: gl.tensor
    """The width after the gate."""
    alpha: gl.tensor
    limit: gl.tensor


class Routing(NamedTuple):
    """For the backward pass: each row's slot, the slots' weights, and where the parts of their gradient go."""

    slots: gl.tensor
    weights: gl.tensor
    dots: gl.tensor
    token_stride: gl.tensor
    rank_stride: gl.tensor
    k: gl.tensor


@gluon.jit
def box_column(column, BOX: gl.constexpr, n_out, PAIRING: gl.constexpr):
    """Where a box of a tile lies in the matrices. In halves, a box of gates is followed by its linear partners."""
    return column * 128 + BOX // 2 * 64 + BOX % 2 * n_out if PAIRING == "halves" else column * 256 + BOX * 64


@gluon.jit
def pre_columns(column, box, n_out, P: gl.constexpr):
    """The two boxes of the gate's input that make one box of its output."""
    n = column * 256 + box * 64
    return (n, n_out + n) if P.pairing == "halves" else (2 * n, 2 * n + 64)


@gluon.jit
def _side_by_side(left, right):
    return gl.join(left, right).permute([0, 2, 1]).reshape([64, 128])


@gluon.jit
def deferred_output(Out, Second, P: gl.constexpr):
    """The output that takes all four boxes of a tile, if any. `forward` defers its stores to the next tile.

    A gate's output has only two boxes, which go into the two buffers without a wait.
    """
    if not P.backward and (Second is not None or P.pairing == "none"):
        return Out if Second is None else Second


@gluon.jit
def forward(total, outputs, buffers, writer, tile, ME: gl.constexpr, P: gl.constexpr, BOXES: gl.constexpr):
    Out, Pre, Bias, LinearBias, bias_stride, n_out, alpha, limit = outputs
    expert, start, height, column = tile
    boxes = stores.boxes_of(total)
    for i in gl.static_range(BOXES):
        box, n = boxes[i], box_column(column, i, n_out, P.pairing)
        if Bias is not None:
            columns = n + gl.arange(0, 64, gl.SliceLayout(0, box.type.layout))
            Own = Bias if LinearBias is None or i % 2 == 0 else LinearBias - n_out
            end = n_out if P.pairing == "none" or (LinearBias is not None and i % 2 == 0) else 2 * n_out
            box += gl.load(Own + expert.to(gl.int64) * bias_stride + columns, columns < end, 0).to(gl.float32)[None, :]
        if Pre is not None:  # a last box of gates may reach into the linear half, whose values it then has
            writer = stores.defer(Pre, writer, box, tile, n, i)
        if P.pairing == "none":
            box = box if P.gate is None else gated(box, alpha, limit, P.gate, "none")
            if Pre is None:
                writer = stores.defer(Out, writer, box, tile, n, i)
            else:
                writer = stores.store(Out, buffers, writer, box, start, height, n, ME)
        elif i % 2 == 0:
            partner = box
        else:
            box = gated(_side_by_side(partner, box), alpha, limit, P.gate, P.pairing)
            writer = stores.store(Out, buffers, writer, box, start, height, column * 128 + i // 2 * 64, ME)
    return writer


@gluon.jit
def backward(
    total, slots, outputs, routing, pipeline, buffers, at, writer, tile,
    ME: gl.constexpr, P: gl.constexpr, BOXES: gl.constexpr,
):  # fmt: skip
    """The gate's input follows the matrices through the pipeline. No registers are left to defer a box."""
    DPre, Hidden, _, _, _, n_out, alpha, limit = outputs
    _, start, height, column = tile
    tokens, ranks = (slots // routing.k).to(gl.int64), (slots % routing.k).to(gl.int64)
    Weights = routing.weights + (tokens * routing.token_stride + ranks * routing.rank_stride)
    weights = gl.load(Weights, mask=slots >= 0, other=0).to(gl.float32)
    boxes = stores.boxes_of(total)
    LAYOUT: gl.constexpr = boxes[0].type.layout
    PAIRS: gl.constexpr = halves(gl.join(boxes[0], boxes[0]).reshape([64, 128]))[0].type.layout
    weight = gl.convert_layout(weights, gl.SliceLayout(1, LAYOUT), True)[:, None]
    dots = gl.zeros([64], gl.float32, gl.SliceLayout(1, LAYOUT))
    for i in range(BOXES):  # unrolled, it would not fit in the instruction cache
        grad, boxes = boxes[0], boxes[1:] + boxes[len(boxes) - 1 :]  # a tuple takes no index at run time
        mbarrier.wait(pipeline.full.index(at.stage), at.phase)
        left, right = mainloop.left_box(pipeline, at, ME), mainloop.right_box(pipeline, at, ME)
        if P.pairing == "halves":
            gating, linear = left.load(LAYOUT), right.load(LAYOUT)
        else:
            gating, linear = gl.split(_side_by_side(left.load(PAIRS), right.load(PAIRS)).reshape([64, 64, 2]))
            gating, linear = gl.convert_layout(gating, LAYOUT, True), gl.convert_layout(linear, LAYOUT, True)
        fence_async_shared()  # TMA will overwrite what was just read
        mbarrier.arrive(pipeline.empty.index(at.stage))
        at = advance(pipeline, at)

        hidden, first, second = activation_and_gradients(
            gating.to(gl.float32), linear.to(gl.float32), grad * weight, alpha, limit, P.gate
        )
        dots += gl.sum(grad * hidden, 1)
        if P.pairing == "interleaved":
            first, second = halves(gl.join(first, second).reshape([64, 128]))
        first_column, second_column = pre_columns(column, i, n_out, P)
        writer = stores.store(DPre, buffers, writer, first, start, height, first_column, ME)
        writer = stores.store(DPre, buffers, writer, second, start, height, second_column, ME)
        if Hidden is not None:
            hidden = hidden * weight if P.weighted else hidden
            writer = stores.store(Hidden, buffers, writer, hidden, start, height, column * 256 + 64 * i, ME)
    Parts = routing.dots + slots.to(gl.int64) * gl.cdiv(n_out, 256) + column
    gl.store(Parts, gl.convert_layout(dots, slots.type.layout, True), mask=slots >= 0)
    return at, writer
