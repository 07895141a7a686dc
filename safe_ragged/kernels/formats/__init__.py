"""The portable kernels' decoders, one file for each format of `weights.formats`. They read a checkpoint's own layout.

A decoder is `decode(w, expert, outs, is_out, first, n_ins, INS, PACKING)`. It gets 64-bit outputs and their mask, both
`[OUTS, 1]`, and the `INS` inputs from `first` on, a multiple of `INS`. `n_ins` is their end, or None if no tile passes
it. It returns the weights, `[OUTS, INS]` in float32, and any number where there is no weight.
"""

from ...weights import Projection
from . import fp8, int4, int8, mxfp4, nvfp4
from .packing import packing_of

DECODERS = {"mxfp4": mxfp4.decode, "nvfp4": nvfp4.decode, "fp8": fp8.decode, "int4": int4.decode, "int8": int8.decode}


def decoder_constants(projection: Projection, tile_inputs: int, transposed: bool) -> dict[str, object]:
    """A kernel's `DECODE` and `PACKING`, for tiles that span `tile_inputs` of the inputs. Dense matrices have None.

    The decoder is a constant of its own: inside a tuple, Triton's cache would not notice a change of its source.
    """
    if projection.scales is None:
        return {"DECODE": None, "PACKING": None}
    return {"DECODE": DECODERS[projection.format.name], "PACKING": packing_of(projection, tile_inputs, transposed)}
