"""The decoder of NVFP4."""

import triton
import triton.language as tl

from ..stacks import load_stack
from .codes import e2m1_values, e4m3_values
from .packing import load_runs, load_values, repeat


@triton.jit
def decode(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    # Counted in whole blocks, so that the compiler sees one mask for 8 bytes.
    pairs = load_values(w, expert, outs, is_out, first // 2, None if n_ins is None else n_ins // 16 * 8, INS // 2)
    scales = e4m3_values(load_runs(w.scales, expert, outs, is_out, first, n_ins, INS, PACKING).to(tl.int32))
    factors = load_stack(w.factors, expert, tl.zeros([], tl.int32), outs // PACKING.extra_out, is_out)
    # The first product is exact, so a weight is rounded once, as on the PyTorch path.
    return e2m1_values(pairs) * repeat(scales, INS) * factors
