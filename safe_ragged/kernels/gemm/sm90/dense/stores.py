"""How a consumer writes its boxes: through two buffers in turn, at once or during the first steps of its next tile.

A tile's results leave slowly, and the tensor cores would idle meanwhile. So the boxes of one output, `Deferred`, wait
in registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....operands import halves
from ..pipeline import reinterpret, store_box


class Writer(NamedTuple):
    turn: gl.tensor
    """The buffer that is used next."""
    start: gl.tensor
    height: gl.tensor
    """The rows of the tile whose boxes wait."""
    boxes: tuple[gl.tensor, ...]
    columns: tuple[gl.tensor, ...]
    """A queue of four boxes, and where they go. A column of -1 ends it."""


@gluon.constexpr_function
def _box_layout():
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])


@gluon.jit
def boxes_of(total):
    """From left to right."""
    if total.shape[1] == 64:
        return (total,)
    else:
        left, right = halves(total)
        return boxes_of(left) + boxes_of(right)


@gluon.jit
def _pack(box, DTYPE: gl.constexpr):
    """Round, two values to a word. Across a loop, each 16-bit value would take a whole register."""
    even, odd = gl.split(gl.convert_layout(box, _box_layout(), True).reshape([64, 32, 2]))
    CODE: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if gl.float16 == DTYPE else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def _unpack(words, DTYPE: gl.constexpr):
    even, odd = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), True, 1)
    return gl.convert_layout(gl.join(even, odd).reshape([64, 64]), _box_layout(), True).to(DTYPE, bitcast=True)


@gluon.jit
def empty_writer(turn):
    words, end = gl.split(gl.zeros([64, 64], gl.int32, _box_layout()).reshape([64, 32, 2]))[0], gl.to_tensor(-1)
    return Writer(turn, gl.to_tensor(0), gl.to_tensor(0), (words, words, words, words), (end, end, end, end))


@gluon.jit
def store(Out, buffers, writer, box, start, height, column, ME: gl.constexpr):
    """Write this consumer's rows of a tile."""
    buffer = reinterpret(buffers.index(writer.turn), Out.dtype, Out.block_type.shape, Out.layout)
    store_box(Out, buffer, box, start, height, 64 * ME, column, 2)
    return Writer(writer.turn ^ 1, writer.start, writer.height, writer.boxes, writer.columns)


@gluon.jit
def defer(Deferred, writer, box, tile, column, BOX: gl.constexpr):
    """Put a tile's box number `BOX` in the queue, which was empty before its first."""
    boxes = writer.boxes[:BOX] + (_pack(box, Deferred.dtype),) + writer.boxes[BOX + 1 :]  # noqa: RUF005
    columns = writer.columns[:BOX] + (column,) + writer.columns[BOX + 1 :]  # noqa: RUF005
    return Writer(writer.turn, tile.start, tile.height, boxes, columns)


@gluon.jit
def has_deferred(writer):
    return writer.columns[0] >= 0


@gluon.jit
def store_next(Deferred, buffers, writer, ME: gl.constexpr):
    _, start, height, boxes, columns = writer
    turn = store(Deferred, buffers, writer, _unpack(boxes[0], Deferred.dtype), start, height, columns[0], ME).turn
    return Writer(turn, start, height, boxes[1:] + boxes[3:], columns[1:] + (gl.to_tensor(-1),))  # noqa: RUF005


@gluon.jit
def store_rest(Deferred, buffers, writer, ME: gl.constexpr):
    """Empty the queue. Without `Deferred` it must be empty already."""
    if Deferred is not None:
        while has_deferred(writer):
            writer = store_next(Deferred, buffers, writer, ME)
    return empty_writer(writer.turn)
