"""The decoder of int4."""

import triton
import triton.language as tl

from .codes import above_2_23
from .packing import load_runs, load_scales, load_values, repeat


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
