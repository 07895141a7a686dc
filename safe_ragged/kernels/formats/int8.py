"""The decoder of int8."""

import triton
import triton.language as tl

from .codes import above_2_23
from .packing import load_runs, load_scales, load_values, repeat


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
