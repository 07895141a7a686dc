"""All that these kernels are compiled for, and what they know of a tile."""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from ...gates import GateVariant


class Variant(NamedTuple):
    format: str
    bits: int
    block_out: int
    block_in: int
    extra_out: int
    """As in a `Packing`."""
    transposed: bool
    gate: GateVariant | None
    pairing: str
    rank: int
    """Of the update, or 0."""
    m: int
    n: int
    k: int
    warps: int
    stages: int


class Tile(NamedTuple):
    expert: gl.tensor
    start: gl.tensor
    height: gl.tensor
    """It has so many rows of the result, from `start` on."""
    column: gl.tensor
    """The first one of the result."""


class Rows(NamedTuple):
    """A tile's row `i` is row `gather[first + i]` of `x`, or without a gather `first + i`, if that is below `count`."""

    x: gl.tensor
    stride: gl.tensor
    gather: gl.tensor | None
    first: gl.tensor
    count: gl.tensor
