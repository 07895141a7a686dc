"""What several formats share: a scale for each block, and E2M1 codes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ......weights import Projection
from .....formats.codes import scale_value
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
def weight_types(is_float16, count):
    return (gl.float16 if is_float16 else gl.bfloat16,) * count


@gluon.constexpr_function
def e2m1_pairs(word, first, is_float16):
    """PTX that puts nibbles `j` and `j + 4` of a word into `a{first + j}`, for `j` up to 3.

    Sign and magnitude move to their fields, which makes a float16 2^14 times too small, or a bfloat16 2^126 times.
    """
    code = "{ .reg .b32 signs, rest;"
    for j in range(2 if is_float16 else 4):
        pair = f"a{first + j}"
        if is_float16:  # each byte becomes the high one of a float16
            code += f"shl.b32 signs, {word}, {4 - 4 * j}; {'shr.u32' if j else 'shl.b32'} rest, {word}, {1 + 2 * j};"
            code += f"lop3.b32 rest, signs, rest, 0x80808080, 0xE4; and.b32 a{first + j + 2}, rest, 0x8E008E00;"
            code += f"shl.b32 rest, rest, 8; and.b32 {pair}, rest, 0x8E008E00;"
        else:  # one product moves both fields
            code += f"shr.u32 rest, {word}, {j // 2 * 8}; and.b32 {pair}, rest, {0xF000F << j % 2 * 4};"
            code += f"mul.lo.u32 {pair}, {pair}, {0x1040 >> j % 2 * 4}; and.b32 {pair}, {pair}, 0x81C081C0;"
    return code + "}"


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


@gluon.constexpr_function
def _e2m1_values():
    code = "{ .reg .b32 a<4>, gain; .reg .b16 low, high; mov.b32 gain, 0x74007400;" + e2m1_pairs("$8", 0, True)
    for j in range(4):
        code += f"mul.rn.f16x2 a{j}, a{j}, gain; mov.b32 {{low, high}}, a{j};"
        code += f"cvt.f32.f16 ${2 * j}, low; cvt.f32.f16 ${2 * j + 1}, high;"
    return code + "}"


@gluon.jit
def e2m1_values(words):
    return gl.inline_asm_elementwise(_e2m1_values(), "=r," * 8 + "r", [words], (gl.float32,) * 8, True, 1)
