"""The decoders of Hopper's 4-bit consumer, which have a file each."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from triton import JITFunction
from triton.experimental import gluon

from .....weights import Format, Projection
from . import int4, mxfp4


class Traits(NamedTuple):
    """What the host asks of a decoder."""

    why_not: Callable[[Projection, torch.dtype], str | None]
    """Why it does not read these matrices into that dtype."""
    inputs_per_scale: Callable[[Format], int]
    """So many inputs of an output cost a thread one register of scales."""


TRAITS = {"mxfp4": Traits(mxfp4.why_not, mxfp4.inputs_per_scale), "int4": Traits(int4.why_not, int4.inputs_per_scale)}


class Decoder(NamedTuple):
    load_scales: JITFunction
    """`(w, expert, rows, step, P)`: a step's scales for one side, as stored. Past the last input they are 0."""
    prepare_scales: JITFunction
    """`(stored, w, rows, P)`: from those to the factors that `decode` takes."""
    decode: JITFunction
    """`(words, factors, PART)`: a thread's 16 weights in blocks `2 * PART` and `2 * PART + 1` of a step."""


@gluon.constexpr_function
def decoder(name):
    """The table stands inside the function, where Triton's cache sees the source of each decoder."""
    return {
        "mxfp4": Decoder(mxfp4.load_scales, mxfp4.prepare_scales, mxfp4.decode),
        "int4": Decoder(int4.load_scales, int4.prepare_scales, int4.decode),
    }[name]
