"""The formats, as Hopper's packed kernels read them. Each has a file.

Every format has `Codes`, which give a weight in float32. `general` makes a `Decoder` of those. Where the scales allow,
`paired` takes half the instructions, with the `PairDecoder` that Ampere's kernels use too. For the same pairs, a format
may spread its scales in a way of its own. It may also have a `ByteDecoder` for FP8 rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from triton import JITFunction
from triton.experimental import gluon

from ......weights import Projection
from . import common, fp8, general, int4, int8, mxfp4, nvfp4, paired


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
        "paired": Decoder(general.load_scales, paired.prepare_scales, paired.decode, paired.finish),
    }[name]


class ByteDecoder(NamedTuple):
    """From a step of two parts, each of 128 inputs, to e4m3. All are for one side, and `rows` are `[outputs, 1, 1]`.

    With a `survey`, a block's scale goes into its codes, as far as it differs from the output's `base`.
    """

    load: JITFunction
    """`(w, expert, rows, step, P)`: what is stored, for each part."""
    decode: JITFunction
    """`(words, stored, rows, base, PART)`: the even and the odd codes of each word of a part."""
    factors: JITFunction
    """`(stored, base, PART)`: what those lack. With a `survey` it follows from the base alone."""
    survey: JITFunction | None = None
    """`(w, expert, rows, P)`: each output's base, and where that fails to serve a block."""
    window: JITFunction | None = None
    """`(words, stored, ceiling)`: the words that one base serves, that base, the next ceiling, and what is left."""


@gluon.constexpr_function
def byte_decoder(name):
    return {
        "mxfp4": ByteDecoder(mxfp4.load_step, mxfp4.decode_bytes, mxfp4.byte_factors, mxfp4.survey, mxfp4.window),
        "int4": ByteDecoder(int4.load_step, int4.decode_bytes, int4.byte_factors),
    }[name]


READS_BYTES = {"mxfp4": common.has_scales_in_parts, "int4": int4.has_one_scale_a_part}
"""Whether a format's `ByteDecoder` reads these matrices."""


class Traits(NamedTuple):
    """What the host asks of a decoder."""

    reads: Callable[[Projection, torch.dtype], bool]
    """Whether it reads these matrices into that dtype."""
    inputs_per_scale: Callable[[Projection, torch.dtype], int]
    """So many inputs of an output cost a thread one register of scales."""


def _has_pairs(projection: Projection, dtype: torch.dtype) -> bool:
    """FP8's pairs are no quicker than its `Codes`."""
    table = {"mxfp4": lambda *_: True, "nvfp4": lambda *_: True, "int4": int4.has_pairs, "int8": int8.has_pairs}
    return projection.format.name in table and table[projection.format.name](projection, dtype)


TRAITS = {
    "general": Traits(lambda projection, dtype: True, general.inputs_per_scale),
    "mxfp4": Traits(mxfp4.reads, lambda projection, dtype: 256),
    "nvfp4": Traits(nvfp4.reads, lambda projection, dtype: 128),
    "paired": Traits(_has_pairs, general.inputs_per_scale),
}


def decoder_name(projection: Projection, dtype: torch.dtype) -> str:
    """The fastest one that reads these matrices."""
    names = projection.format.name, "paired", "general"
    return next(name for name in names if name in TRAITS and TRAITS[name].reads(projection, dtype))


def transposed_decoder_name(projection: Projection, dtype: torch.dtype) -> str:
    """There a pair's rest must hold for the 128 outputs of a step. With 8 bits, each output has its own."""
    sharing = projection.format.extra_outputs(projection.values, projection.extra)
    holds = projection.format.bits == 4 and (sharing % 128 == 0 or sharing >= projection.shape[2])
    return "paired" if holds and _has_pairs(projection, dtype) else "general"
