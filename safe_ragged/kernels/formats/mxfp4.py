"""The decoders of MXFP4."""

import triton
import triton.language as tl

from .codes import e2m1_values, scale_value
from .packing import load_scales, load_values
from .pairs import bias_of, e2m1_pair, permute, power_bits, times


@triton.jit
def decode(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    # Counted in whole blocks, so that the compiler sees one mask for 16 bytes.
    pairs = load_values(w, expert, outs, is_out, first // 2, None if n_ins is None else n_ins // 32 * 16, INS // 2)
    return e2m1_values(pairs) * load_scales(w, expert, outs, is_out, first, n_ins, INS, PACKING)


@triton.jit
def factors(scales, zeros, outs, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    """Their product is the scale. float16 takes two, and beyond their range each weight is 0 or infinite anyway."""
    if tl.bfloat16 == DTYPE:
        bits = scale_value(scales).to(tl.uint32, bitcast=True)
        return (permute(bits, bits, 0x3232),)
    else:
        both = tl.minimum(tl.maximum(scales.to(tl.int32) - 127, -28), 18) + 30  # with float16's bias, twice
        first = tl.where(scales == 255, 0x7FFF7FFF, (both >> 1) * 0x04000400)
        return first.to(tl.uint32), (((both + 1) >> 1) * 0x04000400).to(tl.uint32)


@triton.jit
def pair(words, factors, PAIR: tl.constexpr, APART: tl.constexpr, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    values = times(e2m1_pair(words, PAIR, APART, DTYPE), power_bits(bias_of(DTYPE) - 1, DTYPE), DTYPE)
    for i in tl.static_range(len(factors)):
        values = times(values, factors[i], DTYPE)
    return values
