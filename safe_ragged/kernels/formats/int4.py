"""The decoders of int4."""

import triton
import triton.language as tl

from .codes import above_2_23
from .packing import load_runs, load_scales, load_values, repeat
from .pairs import and_or, integer_bits, permute, plus, times


@triton.jit
def decode(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    codes = load_values(w, expert, outs, is_out, first // 8, None if n_ins is None else n_ins // 8, INS // 8)
    for level in tl.static_range(3):
        codes = tl.interleave(codes, codes >> (16 >> level))
    if w.zero_points is None:
        zeros = 2.0**23 + 8
    else:
        words = load_runs(w.zero_points, expert, outs // 8, is_out, first, n_ins, INS, PACKING)
        zeros = repeat(above_2_23(words >> (outs.to(tl.int32) % 8 * 4), 4), INS)
    return (above_2_23(codes, 4) - zeros) * load_scales(w, expert, outs, is_out, first, n_ins, INS, PACKING)


@triton.jit
def factors(scales, zeros, outs, DTYPE: tl.constexpr):
    """The scale, which has `DTYPE`, and minus the zero point as `pair` makes a code."""
    codes = 8 if zeros is None else (zeros.to(tl.uint32, bitcast=True) >> (outs % 8 * 4).to(tl.uint32)) & 15
    scales, negative = scales.to(tl.uint16, bitcast=True).to(tl.uint32), codes | integer_bits(DTYPE) | 0x8000
    # Of a constant pair, ptxas would keep 16 bits in the register of a scale that is still being loaded, and wait.
    return permute(scales, negative, 0x1010), permute(scales, negative, 0x5454)


@triton.jit
def pair(words, factors, PAIR: tl.constexpr, DTYPE: tl.constexpr):
    codes = and_or(permute(words, words >> 4, 0x4400 + 0x1111 * PAIR), 0x000F000F, integer_bits(DTYPE))
    return times(plus(codes, factors[1], DTYPE), factors[0], DTYPE)
