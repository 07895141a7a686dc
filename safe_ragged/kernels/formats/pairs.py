"""Two 16-bit numbers in a uint32, and the NVIDIA instructions that make them from codes, from sm_80 on.

A pair is what a register of the tensor cores' operands holds. Everything here is elementwise, so it suits any layout.

Pair `j` of a word has codes `2 j` and `2 j + 1`. Or with `APART`, code `j` of the word's low half and of its high one.
"""

import triton
import triton.language as tl

from .codes import ROOM


@triton.constexpr_function
def room_for(dtype):
    """The `ROOM` that sums of pairs need. Those of float16 stay far inside float32's range."""
    return ROOM.value if dtype.is_bf16() else 0


@triton.constexpr_function
def power_bits(exponent, dtype):
    """A pair of 2^exponent, which is a normal number."""
    return ((dtype.exponent_bias + exponent) << dtype.fp_mantissa_width) * 0x10001


@triton.constexpr_function
def bias_of(dtype):
    return dtype.exponent_bias


@triton.constexpr_function
def integer_bits(dtype, room=0):
    """A pair of the power of two whose last bit is worth 2^-room. An integer in its low 7 bits adds to it."""
    return power_bits(dtype.fp_mantissa_width - room, dtype)


@triton.jit
def _instruction(CODE: tl.constexpr, a, b, c):
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def permute(a, b, SELECTOR: tl.constexpr):
    """Each nibble of `SELECTOR` picks one of the eight bytes. With 8 added, it fills a byte with that one's top bit."""
    return _instruction("prmt.b32 $0, $1, $2, $3;", a, b, SELECTOR)


@triton.jit
def twice(number):
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [number], tl.uint32, True, 1)


@triton.jit
def and_or(a, mask, bits):
    """`a & mask | bits` in one instruction. The compiler makes two."""
    return _instruction("lop3.b32 $0, $1, $2, $3, 0xEA;", a, mask, bits)


@triton.jit
def fma(a, b, c, DTYPE: tl.constexpr):
    """sm_80 has no other arithmetic in bfloat16."""
    if tl.bfloat16 == DTYPE:
        return _instruction("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)
    else:
        return _instruction("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)


@triton.jit
def times(a, b, DTYPE: tl.constexpr):
    return fma(a, b, 0x80008000, DTYPE)


@triton.jit
def plus(a, b, DTYPE: tl.constexpr):
    return fma(a, power_bits(0, DTYPE), b, DTYPE)


@triton.constexpr_function
def _fields(n_exponent, n_fraction, dtype):
    """How far a byte's exponent must move to the low end of the dtype's, and the mask of all fields there."""
    width = dtype.fp_mantissa_width
    return width - 7 + n_exponent, (0x8000 | (2 ** (n_exponent + n_fraction) - 1) << width - n_fraction) * 0x10001


@triton.jit
def _shift(words, BITS: tl.constexpr):
    """To the left as a product, which spares the unit that masks. ptxas would make a shift of a constant factor."""
    if BITS > 0:
        return _instruction("mul.lo.u32 $0, $1, $2;", words, tl.num_programs(2) << BITS, 0)  # no grid has a third axis
    else:
        return words >> -BITS


@triton.jit
def e2m1_pair(words, PAIR: tl.constexpr, APART: tl.constexpr, DTYPE: tl.constexpr):
    """Two nibbles, times 2^(1 - bias). Only their fields move, so a subnormal stays one."""
    FIELDS: tl.constexpr = _fields(2, 1, DTYPE)
    if APART:  # two pairs share the merge of signs and magnitudes, and then one moves on by a nibble or a byte
        LAST: tl.constexpr = 4 if tl.bfloat16 == DTYPE else 8
        SIGNS: tl.constexpr = (12 - 4 * PAIR) & ~LAST
        signs, magnitudes = _shift(words, SIGNS), _shift(words, SIGNS + FIELDS[0] - 8)
        moved = _instruction("lop3.b32 $0, $1, $2, $3, 0xE4;", signs, magnitudes, 0x80008000 | 0x80008000 >> LAST)
        moved = _shift(moved, (12 - 4 * PAIR) & LAST)
    else:
        moved = permute(words << 4, words, 0xC480 + 0x1111 * PAIR) << FIELDS[0]
    return moved & FIELDS[1]


# All ones, which is NaN, in each half whose bits are those of `$2`, apart from the sign. sm_80 compares only float16.
_NAN_IF_EQUAL = tl.constexpr("{ .reg .b32 a; abs.f16x2 a, $1; set.eq.u32.f16x2 $0, a, $2; }")


@triton.jit
def e4m3_pair(words, PAIR: tl.constexpr, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    """Bytes `2 * PAIR` and the next, times 2^-ROOM."""
    FIELDS: tl.constexpr = _fields(4, 3, DTYPE)
    bits = (permute(words, 0, 0x9180 + 0x2222 * PAIR) << FIELDS[0]) & FIELDS[1]
    nans = _instruction(_NAN_IF_EQUAL, bits, FIELDS[1] & 0x7FFF7FFF, 0)
    return fma(bits, power_bits(bias_of(DTYPE) - 7 - ROOM, DTYPE), nans, DTYPE)
