"""How a consumer writes its boxes: through two buffers in turn, at once or during the first steps of its next tile.

A tile's results leave slowly, and the tensor cores would idle meanwhile. So one output, `Late`, may wait in registers.
A writer is the buffers' turn, and what is held: a block's first row and row count, and a queue of four boxes with their
columns. A column of -1 ends the queue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...gemm.operands import halves
from ..pipeline import reinterpret, store_tile


@gluon.constexpr_function
def _box_layout():
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])


@gluon.jit
def boxes_of(tile):
    """From left to right."""
    if tile.shape[1] == 64:
        return (tile,)
    else:
        left, right = halves(tile)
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
    return turn, gl.to_tensor(0), gl.to_tensor(0), (words, words, words, words), (end, end, end, end)


@gluon.jit
def store(Out, buffers, writer, box, start, height, column, ME: gl.constexpr):
    """Write this consumer's rows of the block."""
    buffer = reinterpret(buffers.index(writer[0]), Out.dtype, Out.block_type.shape, Out.layout)
    store_tile(Out, buffer, box, start, height, 64 * ME, column, 2)
    return writer[0] ^ 1, writer[1], writer[2], writer[3], writer[4]


@gluon.jit
def hold(Late, writer, box, start, height, column, BOX: gl.constexpr):
    """Put a tile's box number `BOX` in the queue, which was empty before its first."""
    turn, _, _, boxes, columns = writer
    boxes = boxes[:BOX] + (_pack(box, Late.dtype),) + boxes[BOX + 1 :]  # noqa: RUF005
    return turn, start, height, boxes, columns[:BOX] + (column,) + columns[BOX + 1 :]  # noqa: RUF005


@gluon.jit
def holds_any(writer):
    return writer[4][0] >= 0


@gluon.jit
def store_next(Late, buffers, writer, ME: gl.constexpr):
    _, start, height, boxes, columns = writer
    turn = store(Late, buffers, writer, _unpack(boxes[0], Late.dtype), start, height, columns[0], ME)[0]
    return turn, start, height, boxes[1:] + boxes[3:], columns[1:] + (gl.to_tensor(-1),)  # noqa: RUF005


@gluon.jit
def store_rest(Late, buffers, writer, ME: gl.constexpr):
    """Empty the queue. Without `Late` it must be empty already."""
    if Late is not None:
        while holds_any(writer):
            writer = store_next(Late, buffers, writer, ME)
    return empty_writer(writer[0])
