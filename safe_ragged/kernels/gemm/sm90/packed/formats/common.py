"""What several formats share: a scale for each block, and E2M1 codes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ......weights import Projection
from .....formats.codes import scale_value
from .....formats.pairs import e2m1_pair, room_for
from .....runtime import is_aligned
from ..variant import row_pointers
from ..words import word_layout


@gluon.jit
def load(w, expert, outs, ins, mask, P: gl.constexpr):
    return (gl.load(row_pointers(w.scales, expert, outs // P.block_out) + ins // P.block_in, mask=mask, other=0),)


@gluon.jit
def factors(stored, w, outs):
    return (scale_value(stored[0]),)


@gluon.jit
def as_summed(sums, w, expert, rows, P: gl.constexpr):
    return sums


@gluon.jit
def quad():
    """Each thread's number in its quad, `[1, 1, 4]`."""
    numbers = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, word_layout())))[None, :][:, None, :]
    # Opaque, or Triton 3.9 hoists the addresses made from it to where a waiting warp has 24 registers, and spills them.
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [numbers], gl.int32, False, 1)


def has_scales_in_parts(projection: Projection) -> bool:
    """Whether the scales, a byte each, of every 64 inputs can be one load."""
    scales, size = projection.scales, 64 // projection.format.block[1]
    assert scales is not None
    are_aligned = all(half.scales is not None and is_aligned(half.scales) for half in projection.halves)
    return not (projection.shape[1] % 64 or scales.stride(0) % size or scales.stride(1) % size) and are_aligned


@gluon.jit
def bytes_above_2_23(words):
    """2^23 plus each byte, as four float32. A conversion would run at a quarter of the rate."""
    CODE: gl.constexpr = (
        "prmt.b32 $0, $4, 0x4B000000, 0x7440; prmt.b32 $1, $4, 0x4B000000, 0x7441;"
        "prmt.b32 $2, $4, 0x4B000000, 0x7442; prmt.b32 $3, $4, 0x4B000000, 0x7443;"
    )
    return gl.inline_asm_elementwise(CODE, "=&r,=&r,=&r,=r,r", [words], (gl.float32,) * 4, True, 1)


@gluon.constexpr_function
def row_type(is_float16):
    return gl.float16 if is_float16 else gl.bfloat16


@gluon.constexpr_function
def room(is_float16):
    return room_for(row_type(is_float16))


@gluon.constexpr_function
def weight_types(is_float16, count):
    return (row_type(is_float16),) * count


@gluon.jit
def halves(pair, P: gl.constexpr):
    return gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], weight_types(P.is_float16, 2), True, 1)


@gluon.constexpr_function
def _unsigned(dtype):
    return gl.dtype(f"uint{dtype.primitive_bitwidth}")


@gluon.jit
def from_quad(value, THREAD: gl.constexpr):
    """What that thread of the quad holds."""
    BITS: gl.constexpr = _unsigned(value.dtype)
    operands = [value.to(BITS, bitcast=True).to(gl.uint32), THREAD]
    moved = gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;", "=r,r,r", operands, gl.uint32, False, 1
    )
    return moved.to(BITS).to(value.dtype, bitcast=True)


@gluon.jit
def e2m1_part(words, PART: gl.constexpr, P: gl.constexpr):
    """The eight `e2m1_pair`s of a part's two words."""
    own = [words[2 * PART + i].to(gl.uint32, bitcast=True) for i in (0, 1)]
    return [e2m1_pair(own[i // 4], i % 4, True, row_type(P.is_float16)) for i in (0, 1, 2, 3, 4, 5, 6, 7)]


@gluon.constexpr_function
def take_part():
    """PTX that puts the first eight operands, after 16 results, into `a0` to `a7`."""
    return "".join(f"mov.b32 a{i}, ${16 + i};" for i in range(8))


@gluon.constexpr_function
def scale_part(is_float16):
    """PTX that multiplies `a0` to `a3` by the low half of `pair`, and `a4` to `a7` by the high one."""
    code = "{ .reg .b32 s<2>; .reg .b16 low, high; mov.b32 {low, high}, pair;"
    code += "mov.b32 s0, {low, low}; mov.b32 s1, {high, high};"
    return code + "".join(f"mul.rn.{'f' if is_float16 else 'bf'}16x2 a{i}, a{i}, s{i // 4};" for i in range(8)) + "}"


@gluon.constexpr_function
def return_part():
    """PTX that makes `a0` to `a7` the first 16 results."""
    return "".join(f"mov.b32 {{${2 * i}, ${2 * i + 1}}}, a{i};" for i in range(8))


_WIDEN = gl.constexpr(
    "{ .reg .b32 a; .reg .b16 low, high; mov.b32 a, 0x74007400; mul.rn.f16x2 a, $2, a; mov.b32 {low, high}, a;"
    "cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
)


@gluon.jit
def e2m1_values(words):
    values = ()
    for j in gl.static_range(4):
        pair = e2m1_pair(words.to(gl.uint32, bitcast=True), j, True, gl.float16)
        values += gl.inline_asm_elementwise(_WIDEN, "=r,=r,r", [pair], (gl.float32,) * 2, True, 1)
    return values
