"""Small number types as float32. No FP8 or FP4 instruction is needed, so these run on any GPU."""

import triton
import triton.language as tl

# Codes are far larger than weights, so a sum that gets its scale afterwards could overflow where the product does not.
# Until then its terms are 2^ROOM times too small, as with weights below 0.01. float32 still holds all of bfloat16 so.
ROOM = tl.constexpr(16)


@triton.jit
def scale_value(scales):
    """From scales as they are stored, where uint8 means E8M0, to float32."""
    if scales.dtype == tl.uint8:
        # E8M0 is float32's exponent. The top bit of the fraction turns 0 into 2^-127, and infinity into NaN.
        exponents = scales.to(tl.int32)
        is_extreme = (exponents == 0) | (exponents == 255)
        scales = ((exponents << 23) | tl.where(is_extreme, 1 << 22, 0)).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def _small_float(codes, EXPONENT: tl.constexpr, FRACTION: tl.constexpr):
    """The finite number in the low bits of `codes`.

    Its fields move to those of a float32, where a subnormal stays one. A power of two then corrects the bias.
    """
    BITS: tl.constexpr = EXPONENT + FRACTION
    FIELDS: tl.constexpr = -(2**31) + ((2**BITS - 1) << (23 - FRACTION))
    bits = ((codes << (31 - BITS)) >> (8 - EXPONENT)) & FIELDS
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (EXPONENT - 1))


@triton.jit
def e2m1_values(pairs):
    """From `[rows, n]` bytes, each in an int32, to `[rows, 2 * n]`, low nibble first."""
    return _small_float(tl.interleave(pairs, pairs >> 4), 2, 1)


@triton.jit
def e4m3_values(codes):
    """From bytes, each in an int32."""
    return tl.where((codes & 0x7F) == 0x7F, float("nan"), _small_float(codes, 4, 3))


@triton.jit
def above_2_23(codes, BITS: tl.constexpr):
    """2^23 plus the low `BITS` of an int32, as a float32. A conversion would run at a quarter of the rate."""
    return ((codes & (2**BITS - 1)) | 0x4B000000).to(tl.float32, bitcast=True)
