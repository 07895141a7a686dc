"""Tiles of packed matrices, decoded from the checkpoint's layout. No FP8 or FP4 instruction is needed.

A format is one function, which `unpack` calls. It gets 64-bit outputs, `[OUTS, 1]`, and the `INS` inputs from `first`
on, a multiple of `INS`. It returns their weights, `[OUTS, INS]`, in float32.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...weights import Projection
from .stacks import load_stack


class Packing(NamedTuple):
    """What a kernel is compiled for."""

    format: str
    block_out: int
    block_in: int
    run: int
    """So many inputs of a tile lie in one block wherever the tile starts, and load their scale once."""
    transposed: bool
    """Whether the sum runs over the projection's outputs."""


def packing_of(projection: Projection, tile_inputs: int, transposed: bool) -> Packing | None:
    """For tiles that span `tile_inputs` of the projection's inputs. Dense matrices have none."""
    if projection.scales is None:
        return None
    block_out, block_in = projection.format.block
    if block_in >= projection.shape[1]:  # one block, which no tile can leave
        block_in = 2**30
    return Packing(projection.format.name, block_out, block_in, math.gcd(block_in, tile_inputs), transposed)


@triton.jit
def _load_values(w, expert, outs, is_out, first, n_elements, ELEMENTS: tl.constexpr):
    """`[OUTS, ELEMENTS]` as stored, in 32 bits each. `n_elements` is None if no tile passes the end."""
    elements = first + tl.arange(0, ELEMENTS)[None, :]
    mask = is_out if n_elements is None else is_out & (elements < n_elements)
    return load_stack(w.matrices, expert, elements, outs, mask).to(tl.int32)


@triton.jit
def _load_blocks(stack, expert, rows, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    """The scale or zero point of each run, `[OUTS, INS // run]`."""
    ins = first + tl.arange(0, INS // PACKING.run)[None, :] * PACKING.run
    return load_stack(stack, expert, ins // PACKING.block_in, rows, is_out if n_ins is None else is_out & (ins < n_ins))


@triton.jit
def _repeat(runs, INS: tl.constexpr):
    """From one number for each run to one for each input."""
    shape: tl.constexpr = runs.shape
    return tl.reshape(tl.broadcast_to(runs[:, :, None], [shape[0], shape[1], INS // shape[1]]), [shape[0], INS])


@triton.jit
def scale_value(scales):
    """From scales as they are stored to float32."""
    if scales.dtype == tl.uint8:
        # E8M0 is float32's exponent. The top bit of the fraction turns 0 into 2^-127, and infinity into NaN.
        exponents = scales.to(tl.int32)
        is_extreme = (exponents == 0) | (exponents == 255)
        scales = ((exponents << 23) | tl.where(is_extreme, 1 << 22, 0)).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def _load_scales(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    """`[OUTS, INS]` in float32."""
    scales = _load_blocks(w.scales, expert, outs // PACKING.block_out, is_out, first, n_ins, INS, PACKING)
    return _repeat(scale_value(scales), INS)


@triton.jit
def _small_float(codes, EXPONENT: tl.constexpr, FRACTION: tl.constexpr):
    """The finite number in the low bits of `codes`.

    Its fields move to those of a float32, where a subnormal stays one. A power of two then corrects the bias.
    """
    BITS: tl.constexpr = EXPONENT + FRACTION
    FIELDS: tl.constexpr = -(2**31) + ((2**BITS - 1) << (23 - FRACTION))
    bits = ((codes << (31 - BITS)) >> (8 - EXPONENT)) & FIELDS
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (EXPONENT - 1))


@triton.jit
def _mxfp4(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    # Counted in whole blocks, so that the compiler sees one mask for 16 bytes.
    pairs = _load_values(w, expert, outs, is_out, first // 2, None if n_ins is None else n_ins // 32 * 16, INS // 2)
    values = _small_float(tl.interleave(pairs, pairs >> 4), 2, 1)
    return values * _load_scales(w, expert, outs, is_out, first, n_ins, INS, PACKING)


@triton.jit
def _fp8(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    codes = _load_values(w, expert, outs, is_out, first, n_ins, INS)
    values = tl.where((codes & 0x7F) == 0x7F, float("nan"), _small_float(codes, 4, 3))
    return values * _load_scales(w, expert, outs, is_out, first, n_ins, INS, PACKING)


@triton.jit
def _above_2_23(codes):
    """2^23 plus the low nibble, as a float32. A conversion would run at a quarter of the rate."""
    return ((codes & 15) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _int4(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    codes = _load_values(w, expert, outs, is_out, first // 8, None if n_ins is None else n_ins // 8, INS // 8)
    for level in tl.static_range(3):
        codes = tl.interleave(codes, codes >> (16 >> level))
    if w.zero_points is None:
        zeros = 2.0**23 + 8
    else:
        words = _load_blocks(w.zero_points, expert, outs // 8, is_out, first, n_ins, INS, PACKING)
        zeros = _repeat(_above_2_23(words >> (outs.to(tl.int32) % 8 * 4)), INS)
    return (_above_2_23(codes) - zeros) * _load_scales(w, expert, outs, is_out, first, n_ins, INS, PACKING)


@triton.jit
def unpack(w, expert, outs, is_out, first, n_ins, INS: tl.constexpr, PACKING: tl.constexpr):
    """`[OUTS, INS]` in float32, and any number where there is no weight. `n_ins` is None if all inputs exist."""
    if PACKING.format == "mxfp4":
        tile = _mxfp4(w, expert, outs[:, None], is_out[:, None], first, n_ins, INS, PACKING)
    elif PACKING.format == "fp8":
        tile = _fp8(w, expert, outs[:, None], is_out[:, None], first, n_ins, INS, PACKING)
    else:
        tl.static_assert(PACKING.format == "int4")
        tile = _int4(w, expert, outs[:, None], is_out[:, None], first, n_ins, INS, PACKING)
    return tile
