"""The decoders of FP8."""

import triton
import triton.language as tl

from .codes import e4m3_values
from .packing import load_scales, load_values
from .pairs import e4m3_pair


@triton.jit
def decode(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    values = e4m3_values(load_values(w, expert, outs, is_out, first, n_ins, INS))
    return values * load_scales(w, expert, outs, is_out, first, n_ins, INS, PACKING)


@triton.jit
def factors(scales, zeros, outs, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    return ()


@triton.jit
def pair(words, factors, PAIR: tl.constexpr, APART: tl.constexpr, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    tl.static_assert(not APART)
    return e4m3_pair(words, PAIR, DTYPE, ROOM)
