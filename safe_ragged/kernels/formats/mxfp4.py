"""The decoder of MXFP4."""

import triton
import triton.language as tl

from .codes import e2m1_values
from .packing import load_scales, load_values


@triton.jit
def decode(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    # Counted in whole blocks, so that the compiler sees one mask for 16 bytes.
    pairs = load_values(w, expert, outs, is_out, first // 2, None if n_ins is None else n_ins // 32 * 16, INS // 2)
    return e2m1_values(pairs) * load_scales(w, expert, outs, is_out, first, n_ins, INS, PACKING)
