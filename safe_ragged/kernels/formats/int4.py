"""The decoders of int4."""

import triton
import triton.language as tl

from .codes import above_2_23
from .packing import load_runs, load_scales, load_values, repeat
from .pairs import and_or, fma, integer_bits, permute, plus, times, twice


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
def factors(scales, zeros, outs, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    """The scale, minus the zero point as `pair` makes a code, and what `DTYPE` cannot hold of a scale in float16."""
    rounded = scales if scales.dtype == DTYPE else scales.to(tl.float32).to(DTYPE)
    if zeros is None:
        codes = twice(rounded) * 0 + 8  # in the layout of the scales
    else:
        codes = (zeros.to(tl.uint32, bitcast=True) >> (outs % 8 * 4).to(tl.uint32)) & 15
    found = twice(rounded), codes * 0x10001 + (integer_bits(DTYPE) | 0x80008000)
    if scales.dtype != DTYPE:
        found += (twice((scales.to(tl.float32) - rounded.to(tl.float32)).to(DTYPE)),)  # type: ignore[assignment]
    return found


@triton.jit
def pair(words, factors, PAIR: tl.constexpr, APART: tl.constexpr, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    moved = words >> 4 * PAIR if APART else permute(words, words >> 4, 0x4400 + 0x1111 * PAIR)
    codes = plus(and_or(moved, 0x000F000F, integer_bits(DTYPE)), factors[1], DTYPE)
    if len(factors) == 3:  # the rest has three bits, so its product with a code is exact
        return fma(codes, factors[0], times(codes, factors[2], DTYPE), DTYPE)
    else:
        return times(codes, factors[0], DTYPE)
