"""The decoders of int8."""

import triton
import triton.language as tl

from .codes import above_2_23
from .packing import load_runs, load_scales, load_values, repeat
from .pairs import and_or, integer_bits, permute, plus


@triton.jit
def decode(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    # Values and zero points both get 128 added, which makes them unsigned and leaves their difference.
    codes = load_values(w, expert, outs, is_out, first, n_ins, INS) + 128
    if w.zero_points is None:
        zeros = 2.0**23 + 128
    else:
        stored = load_runs(w.zero_points, expert, outs, is_out, first, n_ins, INS, PACKING)
        zeros = repeat(above_2_23(stored.to(tl.int32) + 128, 8), INS)
    return (above_2_23(codes, 8) - zeros) * load_scales(w, expert, outs, is_out, first, n_ins, INS, PACKING)


@triton.jit
def factors(scales, zeros, outs, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    """Minus the zero point, if there is one."""
    if zeros is None:
        return ()
    else:
        return ((zeros.to(tl.float32) * -(2.0**-ROOM)).to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001,)


@triton.jit
def pair(words, factors, PAIR: tl.constexpr, APART: tl.constexpr, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    """bfloat16 has room for only the low seven bits, so the sign bit goes into the number that is subtracted."""
    codes = words >> 8 * PAIR if APART else permute(words, words, 0x1100 + 0x2222 * PAIR)
    low = and_or(codes, 0x007F007F, integer_bits(DTYPE, ROOM))
    values = plus(low, and_or(codes, 0x00800080, integer_bits(DTYPE, ROOM) | 0x80008000), DTYPE)
    if len(factors) > 0:
        values = plus(values, factors[0], DTYPE)
    return values
