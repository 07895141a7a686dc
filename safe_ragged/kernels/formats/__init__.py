"""The kernels' decoders, one file for each format of `weights.formats`. They read a checkpoint's own layout.

A decoder is `decode(w, expert, outs, is_out, first, n_ins, INS, PACKING)`. It gets 64-bit outputs and their mask, both
`[OUTS, 1]`, and the `INS` inputs from `first` on, a multiple of `INS`. `n_ins` is their end, or None if no tile passes
it. It returns the weights, `[OUTS, INS]` in float32, and any number where there is no weight. It runs on any GPU.

A `PairDecoder` is much shorter. It needs an NVIDIA GPU, rows in 16 bits, and a kernel that loads the codes.
Ampere's kernels and Hopper's share them.
"""

from typing import NamedTuple

import triton

from . import fp8, int4, int8, mxfp4, nvfp4
from .packing import Packing, block_scales, packing_of

__all__ = ["Packing", "decoder", "packing_of", "pair_decoder"]


@triton.constexpr_function
def decoder(name):
    """The table stands inside the function, where Triton's cache sees the source of each decoder."""
    table = {"mxfp4": mxfp4.decode, "nvfp4": nvfp4.decode, "fp8": fp8.decode, "int4": int4.decode, "int8": int8.decode}
    return table[name]


class PairDecoder(NamedTuple):
    """From words of codes, as uint32, to `pairs` of weights in `DTYPE`. The first two functions are elementwise.

    With a `rest`, the pairs are also 2^ROOM times too small. That is for the reason of `codes.ROOM`, or else it is 0.
    """

    factors: triton.JITFunction
    """`(scales, zeros, outs, DTYPE, ROOM)`: a tuple for `pair`, from a scale and a zero point as stored, or None."""
    pair: triton.JITFunction
    """`(words, factors, PAIR, APART, DTYPE, ROOM)`: two weights of each word."""
    rest: triton.JITFunction | None
    """`(w, expert, outs, first, exists, P)`: loads the float32 factor that the pairs lack, if they lack one."""
    two_factors: triton.JITFunction | None = None
    """`(low, high, DTYPE, ROOM)`: `factors` with a scale for each half of a pair, if that beats two calls."""


@triton.constexpr_function
def pair_decoder(name):
    return {
        "mxfp4": PairDecoder(mxfp4.factors, mxfp4.pair, None),
        "nvfp4": PairDecoder(nvfp4.factors, nvfp4.pair, nvfp4.rest, nvfp4.two_factors),
        "fp8": PairDecoder(fp8.factors, fp8.pair, block_scales),
        "int4": PairDecoder(int4.factors, int4.pair, None),
        "int8": PairDecoder(int8.factors, int8.pair, block_scales),
    }[name]
