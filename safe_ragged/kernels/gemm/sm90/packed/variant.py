"""All that Hopper's kernel for packed matrices is compiled for, and where a tile's weights lie."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....gates import GateVariant
from ...weights import Weights


class Variant(NamedTuple):
    """A tile's weights come as two sides: the gate's and the linear half's, or else just two runs of outputs."""

    format: str
    bits: int
    block_out: int
    block_in: int
    power_of_two: bool
    """Whether the scales of rounded rows are powers of two."""
    is_float16: bool
    gate: GateVariant | None
    pairing: str
    stages_result: bool
    """Whether the result is written in the form that `staging` gives to rows, for the next product."""
    n_in: int
    n_out: int
    """The width of the result, after the gate."""
    m: int
    n: int
    """A tile of the result is `m` by `n`, and is summed in `steps` of `k`."""
    k: int
    steps: int
    tiles_n: int
    side: int
    """The outputs on each side of a tile. They come in `boxes` copies, of `box` outputs each."""
    boxes: int
    box: int
    consumers: int
    stages: int
    consumer_registers: int
    producer_registers: int
    least_m: int
    """A short tile of four-bit weights is multiplied with fewer rows than `m`, down to so many."""
    group: int
    top_k: int
    """Without a sort, the slots of a token. It is 0 for sorted rows."""


class Operands(NamedTuple):
    """What a consumer reads from global memory, or writes there without TMA."""

    w: Weights
    row_scales: gl.tensor | None
    out_scales: gl.tensor | None
    """`[rows, width / 128]`, for rows in e4m3."""
    alpha: gl.tensor
    limit: gl.tensor


@gluon.jit
def weight_rows(n, lanes, SIDE: gl.constexpr, P: gl.constexpr):
    """Which of an expert's outputs these lanes of one side hold, in the tile from column `n` on. Clamped to exist."""
    if P.pairing == "none":
        rows = gl.minimum(n + SIDE * P.side + lanes, P.n_out - 1)
    elif P.pairing == "halves":
        rows = gl.minimum(n + lanes, P.n_out - 1) + SIDE * P.n_out
    else:
        rows = 2 * gl.minimum(n + lanes, P.n_out - 1) + SIDE
    return rows


@gluon.jit
def row_pointers(stack, expert, rows):
    return stack.start + expert.to(gl.int64) * stack.expert_stride + rows.to(gl.int64) * stack.n_stride


@gluon.jit
def add_biases(first, second, w, tile, lanes, P: gl.constexpr):
    """To the two sides of a tile, `[rows, lanes]`."""
    if w.bias is not None:
        biases = [row_pointers(w.bias, tile.expert, weight_rows(tile.column, lanes, side, P)) for side in (0, 1)]
        first += gl.load(biases[0]).to(gl.float32)[None, :]
        second += gl.load(biases[1]).to(gl.float32)[None, :]
    return first, second
