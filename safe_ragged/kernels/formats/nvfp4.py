"""The decoders of NVFP4."""

import triton
import triton.language as tl

from ..stacks import load_stack
from .codes import e2m1_values, e4m3_values
from .packing import load_runs, load_values, repeat
from .pairs import bias_of, e2m1_pair, e4m3_pair, permute, power_bits, times


@triton.jit
def decode(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    # Counted in whole blocks, so that the compiler sees one mask for 8 bytes.
    pairs = load_values(w, expert, outs, is_out, first // 2, None if n_ins is None else n_ins // 16 * 8, INS // 2)
    scales = e4m3_values(load_runs(w.scales, expert, outs, is_out, first, n_ins, INS, PACKING).to(tl.int32))
    factors = load_stack(w.factors, expert, tl.zeros([], tl.int32), outs // PACKING.extra_out, is_out)
    # The first product is exact, so a weight is rounded once, as on the PyTorch path.
    return e2m1_values(pairs) * repeat(scales, INS) * factors


@triton.jit
def two_factors(low, high, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    """Each scale, times as much of what `e2m1_pair` lacks as the dtype can hold."""
    both = e4m3_pair(permute(low.to(tl.uint32), high.to(tl.uint32), 0x40), 0, DTYPE, ROOM)
    return (times(both, power_bits(bias_of(DTYPE) - 9, DTYPE), DTYPE),)


@triton.jit
def factors(scales, zeros, outs, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    return two_factors(scales, scales, DTYPE, ROOM)


@triton.jit
def pair(words, factors, PAIR: tl.constexpr, APART: tl.constexpr, DTYPE: tl.constexpr, ROOM: tl.constexpr):
    """A code times its scale, over 256, which is exact."""
    return times(e2m1_pair(words, PAIR, APART, DTYPE), factors[0], DTYPE)


@triton.jit
def rest(w, expert, outs, first, exists, P: tl.constexpr):
    return 256 * load_stack(w.factors, expert, tl.cast(0, tl.int32), (outs // P.extra_out).to(tl.int64), exists)
