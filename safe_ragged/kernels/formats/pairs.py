"""Two 16-bit numbers in a uint32, and the NVIDIA instructions that make them from codes, from sm_80 on.

A pair is what a register of the tensor cores' operands holds. Everything here is elementwise, so it suits any layout.

Pair `j` of a word has codes `2 j` and `2 j + 1`. Or with `APART`, code `j` of the word's low half and of its high one.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def power_bits(exponent, dtype):
    """A pair of 2^exponent, which is a normal number."""
    return ((dtype.exponent_bias + exponent) << dtype.fp_mantissa_width) * 0x10001


@triton.constexpr_function
def bias_of(dtype):
    return dtype.exponent_bias


@triton.constexpr_function
def integer_bits(dtype):
    """A pair of the power of two whose last bit is worth 1. An integer in its low 7 bits adds to it."""
    return power_bits(dtype.fp_mantissa_width, dtype)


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
def e2m1_pair(words, PAIR: tl.constexpr, APART: tl.constexpr, DTYPE: tl.constexpr):
    """Two nibbles, times 2^(1 - bias). Only their fields move, so a subnormal stays one."""
    FIELDS: tl.constexpr = _fields(2, 1, DTYPE)
    ODD: tl.constexpr = PAIR % 2 * 4
    if not APART:
        moved = permute(words << 4, words, 0xC480 + 0x1111 * PAIR) << FIELDS[0]
    elif tl.bfloat16 == DTYPE:  # one product moves both fields
        moved = _instruction("mul.lo.u32 $0, $1, $2;", (words >> PAIR // 2 * 8) & (0xF000F << ODD), 0x1040 >> ODD, 0)
    else:  # each byte becomes the high one of a float16
        rest = words >> 3 if ODD else words << 1
        moved = _instruction("lop3.b32 $0, $1, $2, $3, 0xE4;", words << 4 - ODD, rest, 0x80808080) << 8 - PAIR // 2 * 8
    return moved & FIELDS[1]


@triton.constexpr_function
def _just_in_range(dtype):
    return power_bits(dtype.exponent_bias - 8, dtype) + (3 << dtype.fp_mantissa_width - 5) * 0x10001


@triton.jit
def e4m3_pair(words, PAIR: tl.constexpr, DTYPE: tl.constexpr):
    """Bytes `2 * PAIR` and the next."""
    FIELDS: tl.constexpr = _fields(4, 3, DTYPE)
    bits = (permute(words, 0, 0x9180 + 0x2222 * PAIR) << FIELDS[0]) & FIELDS[1]
    values = times(bits, power_bits(bias_of(DTYPE) - 7, DTYPE), DTYPE)
    # NaN has become 480. Times 35/32 of a power of two only that overflows, and infinity times 0 is NaN.
    return fma(times(values, _just_in_range(DTYPE), DTYPE), 0, values, DTYPE)
