"""What a consumer makes of its sums: it stores them, applies the gate, or goes back through the gate."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...gemm.gates import gated, through_gate
from ...gemm.operands import halves
from ..pipeline import next_stage
from . import ring as loop
from . import stores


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
def late_output(Out, Second, P: gl.constexpr):
    """The one whose boxes `forward` holds. A gate halves a tile, which then fits in the buffers at once."""
    if not P.backward and (Second is not None or P.pairing == "none"):
        return Out if Second is None else Second


@gluon.jit
def forward(total, results, buffers, writer, place, ME: gl.constexpr, P: gl.constexpr, BOXES: gl.constexpr):
    Out, Pre, Bias, bias_stride, n_out, alpha, limit = results
    expert, start, height, column = place
    boxes = stores.boxes_of(total)
    for i in gl.static_range(BOXES):
        box, n = boxes[i], box_column(column, i, n_out, P.pairing)
        if Bias is not None:
            columns = n + gl.arange(0, 64, gl.SliceLayout(0, box.type.layout))
            box += gl.load(Bias + expert.to(gl.int64) * bias_stride + columns).to(gl.float32)[None, :]
        if Pre is not None:
            writer = stores.hold(Pre, writer, box, start, height, n, i)
        if P.pairing == "none":
            box = box if P.gate is None else gated(box, alpha, limit, P.gate, "none")
            if Pre is None:
                writer = stores.hold(Out, writer, box, start, height, n, i)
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
    total, slots, results, routing, ring, buffers, state, place, ME: gl.constexpr, P: gl.constexpr, BOXES: gl.constexpr
):
    """The gate's input follows the matrices through the ring. No registers are left to hold a box."""
    DPre, Hidden, _, _, n_out, alpha, limit = results
    stage, phase, writer = state
    _, start, height, column = place
    _, Weights, Dots, token_stride, rank_stride, k = routing
    at = (slots // k).to(gl.int64) * token_stride + (slots % k).to(gl.int64) * rank_stride
    weights = gl.load(Weights + at, mask=slots >= 0, other=0).to(gl.float32)
    boxes = stores.boxes_of(total)
    LAYOUT: gl.constexpr = boxes[0].type.layout
    PAIRS: gl.constexpr = halves(gl.join(boxes[0], boxes[0]).reshape([64, 128]))[0].type.layout
    weight = gl.convert_layout(weights, gl.SliceLayout(1, LAYOUT), True)[:, None]
    dots = gl.zeros([64], gl.float32, gl.SliceLayout(1, LAYOUT))
    for i in range(BOXES):  # unrolled, it would not fit in the instruction cache
        grad, boxes = boxes[0], boxes[1:] + boxes[len(boxes) - 1 :]  # a tuple takes no index at run time
        mbarrier.wait(ring[2].index(stage), phase)
        left, right = loop.left_box(ring, stage, ME), loop.right_box(ring, stage, ME)
        if P.pairing == "halves":
            gating, linear = left.load(LAYOUT), right.load(LAYOUT)
        else:
            gating, linear = gl.split(_side_by_side(left.load(PAIRS), right.load(PAIRS)).reshape([64, 64, 2]))
            gating, linear = gl.convert_layout(gating, LAYOUT, True), gl.convert_layout(linear, LAYOUT, True)
        fence_async_shared()  # TMA will overwrite what was just read
        mbarrier.arrive(ring[3].index(stage))
        stage, phase = next_stage(stage, phase, P)

        hidden, first, second = through_gate(
            gating.to(gl.float32), linear.to(gl.float32), grad * weight, alpha, limit, P.gate
        )
        dots += gl.sum(grad * hidden, 1)
        if P.pairing == "interleaved":
            first, second = halves(gl.join(first, second).reshape([64, 128]))
        columns = pre_columns(column, i, n_out, P)
        writer = stores.store(DPre, buffers, writer, first, start, height, columns[0], ME)
        writer = stores.store(DPre, buffers, writer, second, start, height, columns[1], ME)
        if Hidden is not None:
            hidden = hidden * weight if P.weighs else hidden
            writer = stores.store(Hidden, buffers, writer, hidden, start, height, column * 256 + 64 * i, ME)
    Parts = Dots + slots.to(gl.int64) * gl.cdiv(n_out, 256) + column
    gl.store(Parts, gl.convert_layout(dots, slots.type.layout, True), mask=slots >= 0)
    return stage, phase, writer
