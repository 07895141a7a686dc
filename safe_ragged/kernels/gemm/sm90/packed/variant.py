"""All that Hopper's kernel for packed matrices is compiled for, and where a tile's weights lie."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ....gates import GateVariant
from ....stacks import start_of
from ...problem import Update
from ...weights import Weights


class Variant(NamedTuple):
    """A tile's weights come as two sides: the gate's and the linear half's, or else just two runs of its columns."""

    consumer: str
    decoder: str
    format: str
    bits: int
    block_out: int
    block_in: int
    extra_out: int
    """These three are as in `Packing`."""
    row_scales: int
    """How many scales a row in e4m3 has."""
    is_float16: bool
    gate: GateVariant | None
    rounds_gate_input: bool
    """In the place of the gate's own `rounds_to`."""
    pairing: str
    """As `pairing_of` says. Or "adjacent", if interleaved columns are not dealt to the two sides."""
    rank: int
    next_bits: int
    """If the result is reordered for the next product, as `staging` would, the bits of its weights. Otherwise 0."""
    power_of_two: bool
    """Whether the result, if it is rounded for the next product, gets scales that are powers of two."""
    n_in: int
    """The length of the sum."""
    width: int
    n_out: int
    """The width of the product, and that of the result after the gate."""
    m: int
    n: int
    """A tile of the result is `m` by `n`, and is summed in `steps` of `k`."""
    span: int
    """The blocks of the schedule that `m` rows take."""
    k: int
    steps: int
    tiles_n: int
    side: int
    """The columns on each side of a tile. They come in `boxes` copies, of `box` columns each."""
    boxes: int
    box: int
    consumers: int
    stages: int
    consumer_registers: int
    producer_registers: int
    least_m: int
    """A short tile is multiplied with fewer rows than `m`, down to so many."""
    gathers: bool
    """Whether the rows come from the `gatherer`, and not through TMA."""
    row_width: int
    """`n_in`, and any padding."""
    group: int
    top_k: int
    """Without a sort, the slots of a token. It is 0 for sorted rows."""


class Operands(NamedTuple):
    """What a consumer reads from global memory."""

    w: Weights
    row_scales: gl.tensor | None
    update: Update | None
    alpha: gl.tensor
    limit: gl.tensor


class Outputs(NamedTuple):
    """What it writes there."""

    rows: tma.tensor_descriptor
    scales: gl.tensor | None
    """`[rows, n_out / 128]`, for rows in e4m3."""
    saved_left: tma.tensor_descriptor | None
    saved_right: tma.tensor_descriptor | None
    """The gate's input, for each side. Its two halves, so that a store is clipped to its own, or else all of it."""


@gluon.jit
def weight_rows(n, lanes, side, P: gl.constexpr):
    """Which of an expert's outputs these lanes of one side hold, in the tile from column `n` on. Clamped to exist."""
    if P.pairing == "halves":
        rows = gl.minimum(n + lanes, P.n_out - 1) + side * P.n_out
    elif P.pairing == "interleaved":
        rows = 2 * gl.minimum(n + lanes, P.n_out - 1) + side
    else:
        rows = gl.minimum(n * (P.width // P.n_out) + side * P.side + lanes, P.width - 1)
    return rows


@gluon.jit
def row_pointers(stack, expert, rows):
    return start_of(stack, rows) + expert.to(gl.int64) * stack.expert_stride + rows.to(gl.int64) * stack.n_stride
