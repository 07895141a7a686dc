"""The formats, as Hopper's packed kernels read them. Each has a file.

Every format has `Codes`, which give a weight in float32. `general` makes a `Decoder` of those. A format may also have
a decoder of its own, which stays in 16 bits and takes half the instructions, and a `ByteDecoder` for FP8 rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from triton import JITFunction
from triton.experimental import gluon

from ......weights import Projection
from . import common, fp8, general, int4, int8, mxfp4, nvfp4


class Codes(NamedTuple):
    load: JITFunction
    """`(w, expert, outs, ins, mask, P)`: a tuple of what is stored for these weights' blocks, and 0 where masked."""
    factors: JITFunction
    """`(stored, w, outs)`: from that to `(scales,)` or `(scales, zero points)`, in float32."""
    values: JITFunction
    """`(words)`: a tuple of each word's codes in float32. Pair `j` has code `j` of the low half and of the high one."""


@gluon.constexpr_function
def codes(name):
    """The table stands inside the function, where Triton's cache sees the source of each entry."""
    return {
        "mxfp4": Codes(common.load, common.factors, common.e2m1_values),
        "nvfp4": Codes(nvfp4.load, nvfp4.factors, common.e2m1_values),
        "int4": Codes(int4.load, int4.factors, int4.values),
        "int8": Codes(int8.load, int8.factors, int8.values),
        "fp8": Codes(common.load, common.factors, fp8.values),
    }[name]


class Decoder(NamedTuple):
    load_scales: JITFunction
    """`(w, expert, rows, step, CODES, P)`: a step's scales for one side, as stored. Past the last input they are 0."""
    prepare_scales: JITFunction
    """`(stored, w, rows, CODES, P)`: from those to the factors that `decode` takes."""
    decode: JITFunction
    """`(words, factors, PART, CODES, P)`: a thread's 16 weights among a step's inputs from `64 * PART` on."""
    finish: JITFunction
    """`(sums, w, expert, rows, P)`: the sums times any factor that the weights still lack."""


@gluon.constexpr_function
def decoder(name):
    return {
        "general": Decoder(general.load_scales, general.prepare_scales, general.decode, common.as_summed),
        "mxfp4": Decoder(mxfp4.load_scales, mxfp4.prepare_scales, mxfp4.decode, common.as_summed),
        "nvfp4": Decoder(nvfp4.load_scales, nvfp4.prepare_scales, nvfp4.decode, nvfp4.finish),
        "int4": Decoder(general.load_scales, int4.prepare_scales, int4.decode, common.as_summed),
    }[name]


class ByteDecoder(NamedTuple):
    """From a part of 128 inputs to e4m3. `rows` are `[outputs, 1, 1]`."""

    load: JITFunction
    """`(w, expert, rows, part, P)`: what is stored for one side."""
    count_passes: JITFunction
    """`(w, expert, rows, P)`, of both sides: 1, or 4 if each block of a part needs a pass of its own."""
    decode: JITFunction
    """`(words, stored, rows, own, n_passes)`: for pass `own`, each word's even and odd codes, and their factors."""


@gluon.constexpr_function
def byte_decoder(name):
    return {
        "mxfp4": ByteDecoder(mxfp4.load_part, mxfp4.count_passes, mxfp4.decode_bytes),
        "int4": ByteDecoder(int4.load_part, int4.count_passes, int4.decode_bytes),
    }[name]


READS_BYTES = {"mxfp4": common.has_scales_in_parts, "int4": int4.has_one_scale_a_part}
"""Whether a format's `ByteDecoder` reads these matrices."""


class Traits(NamedTuple):
    """What the host asks of a decoder."""

    reads: Callable[[Projection, torch.dtype], bool]
    """Whether it reads these matrices into that dtype."""
    inputs_per_scale: Callable[[Projection, torch.dtype], int]
    """So many inputs of an output cost a thread one register of scales."""


TRAITS = {
    "general": Traits(lambda projection, dtype: True, general.inputs_per_scale),
    "mxfp4": Traits(mxfp4.reads, lambda projection, dtype: 256),
    "nvfp4": Traits(nvfp4.reads, lambda projection, dtype: 128),
    "int4": Traits(int4.reads, general.inputs_per_scale),
}


def decoder_name(projection: Projection, dtype: torch.dtype) -> str:
    name = projection.format.name
    return name if name in TRAITS and TRAITS[name].reads(projection, dtype) else "general"
