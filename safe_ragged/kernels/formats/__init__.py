"""The portable kernels' decoders, one file for each format of `weights.formats`. They read a checkpoint's own layout.

A decoder is `decode(w, expert, outs, is_out, first, n_ins, INS, PACKING)`. It gets 64-bit outputs and their mask, both
`[OUTS, 1]`, and the `INS` inputs from `first` on, a multiple of `INS`. `n_ins` is their end, or None if no tile passes
it. It returns the weights, `[OUTS, INS]` in float32, and any number where there is no weight.
"""

import triton

from . import fp8, int4, int8, mxfp4, nvfp4
from .packing import Packing, packing_of

__all__ = ["Packing", "decoder", "packing_of"]


@triton.constexpr_function
def decoder(name):
    """The table stands inside the function, where Triton's cache sees the source of each decoder."""
    table = {"mxfp4": mxfp4.decode, "nvfp4": nvfp4.decode, "fp8": fp8.decode, "int4": int4.decode, "int8": int8.decode}
    return table[name]
