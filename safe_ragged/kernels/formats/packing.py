"""What a decoder is compiled for, and how it loads a tile's values and scales."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...weights import Projection
from ..stacks import load_stack
from .codes import scale_value

# The size of a block that spans the matrix. No tile can leave it, and all widths share one kernel.
_WHOLE = 2**30


class Packing(NamedTuple):
    """The constants of a decoder."""

    format: str
    block_out: int
    block_in: int
    run: int
    """So many inputs of a tile lie in one block wherever the tile starts, and load their scale once."""
    extra_out: int
    """The format's `extra_outputs`."""
    transposed: bool
    """Whether the sum runs over the projection's outputs."""


def packing_of(projection: Projection, tile_inputs: int, transposed: bool) -> Packing | None:
    """For tiles that span `tile_inputs` of the projection's inputs. Dense matrices have None."""
    if projection.scales is None:
        return None
    block_out, block_in = projection.format.block
    extra_out = projection.format.extra_outputs(projection.values, projection.extra)
    block_in = _WHOLE if block_in >= projection.shape[1] else block_in
    extra_out = _WHOLE if extra_out >= projection.shape[2] else extra_out
    run = math.gcd(block_in, tile_inputs)
    return Packing(projection.format.name, block_out, block_in, run, extra_out, transposed)


@triton.jit
def load_values(w, expert, outs, is_out, first, n_elements, ELEMENTS: tl.constexpr):
    """`[OUTS, ELEMENTS]` as stored, in 32 bits each. `n_elements` is None if no tile passes the end."""
    elements = first + tl.arange(0, ELEMENTS)[None, :]
    mask = is_out if n_elements is None else is_out & (elements < n_elements)
    return load_stack(w.matrices, expert, elements, outs, mask).to(tl.int32)


@triton.jit
def load_runs(stack, expert, rows, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    """The scale or zero point of each run, as stored: `[OUTS, INS // run]`."""
    ins = first + tl.arange(0, INS // PACKING.run)[None, :] * PACKING.run
    return load_stack(stack, expert, ins // PACKING.block_in, rows, is_out if n_ins is None else is_out & (ins < n_ins))


@triton.jit
def repeat(runs, INS: tl.constexpr):
    """From one number for each run to one for each input."""
    shape: tl.constexpr = runs.shape
    return tl.reshape(tl.broadcast_to(runs[:, :, None], [shape[0], shape[1], INS // shape[1]]), [shape[0], INS])


@triton.jit
def load_scales(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    """From floats or E8M0 to `[OUTS, INS]` in float32."""
    scales = load_runs(w.scales, expert, outs // PACKING.block_out, is_out, first, n_ins, INS, PACKING)
    return repeat(scale_value(scales), INS)


@triton.jit
def block_scales(w, expert, outs, first, exists, P: tl.constexpr):
    """In float32, of the blocks that hold input `first`."""
    rows, block = (outs // P.block_out).to(tl.int64), tl.cast(first // P.block_in, tl.int32)
    return scale_value(load_stack(w.scales, expert, block, rows, exists))
