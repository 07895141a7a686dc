"""Hopper's kernels for packed matrices: what they take, and their tiles.

In the tiles, `n` counts a tile's rows of weights, and `warps` those of its consumers.
"""

import functools

import torch

from ....._core.limits import MAX_HOPPER_SLOTS
from ....gates import pairing_of
from ....runtime import cdiv, hardware, suits_tma
from ...kernel import Kernel, Tiles, why_not_by_slot
from ...problem import Kind, Problem, Result
from .. import why_not_gluon

# The staging kernel unrolls its loop over a token's slots, and holds a block of a row in registers.
MOST_K, _MOST_COLUMNS = 32, 2**15
# In an average slice. On an H200, decoding the matrices for each tile is still as fast as unpacking them once at 1,024
# rows, or faster. An H100's slower memory makes unpacking dearer.
_MOST_TRANSPOSED_ROWS = 1536


def _why_not(problem: Problem, transposed: bool = False) -> str | None:
    """What all these kernels need."""
    projection, (n_experts, _, width) = problem.projection, problem.projection.shape
    values, scales = projection.values, projection.scales
    if scales is None:
        return "the matrices are not packed"
    if problem.x.staged is None and (reason := why_not_gluon(problem.x.values)):
        return reason
    if problem.transposed != transposed:
        return f"it is for the {'backward' if transposed else 'forward'} pass"
    if not 0 < problem.grouping.n_rows <= MAX_HOPPER_SLOTS or n_experts * width >= 2**31 - 2**10:
        return f"there are no rows, more than {MAX_HOPPER_SLOTS}, or 2^31 outputs in all"
    if (
        not all(suits_tma(half.values) for half in projection.halves)
        or values.stride() != (values.shape[1] * values.shape[2], values.shape[2], 1)
        or (scales.stride(2) != 1 and scales.shape[2] > 1)
    ):
        return "the values or scales are not contiguous, in rows of a multiple of 16 bytes"
    if (extra := projection.extra) is not None and extra.stride()[-1] * extra.shape[-1] >= 2**31:
        return "an output's zero points span 2^31 elements"
    if (width if transposed else problem.n_out) % 8:
        return "the output width is no multiple of 8"
    return why_not_by_slot(problem, MOST_K) if problem.kind is Kind.BY_SLOT else None


def _in_blocks_of(unit: int, problem: Problem) -> bool:
    """Whether so many neighbouring inputs always share their scale."""
    block = problem.projection.format.block[1]
    return block % unit == 0 or block >= problem.projection.shape[1]


def _rounds_rows_by(sizes: tuple[int, ...], problem: Problem) -> bool:
    """Whether a row's blocks have one of these sizes, or it has a single one."""
    block = problem.projection.format.input_block
    return block in sizes or problem.n_in <= min(block, _MOST_COLUMNS)


def _launch(consumer: str, problem: Problem, tiles: Tiles) -> Result:
    from .launching import launch_packed

    return launch_packed(problem, tiles, consumer)


def _why_not_decoding(problem: Problem) -> str | None:
    if reason := _why_not(problem):
        return reason
    if not _in_blocks_of(32 // problem.projection.format.bits, problem):
        return "a word of 32 bits has codes of several blocks"
    return None if _rounds_rows_by((0, 32, 64, 128, 256), problem) else "the rows are rounded in blocks of another size"


# For four bits.
_SLOT_TILES = Tiles(8, 64, 256, 4, 6, 2), Tiles(8, 64, 256, 4, 4, 3), Tiles(8, 64, 256, 4, 3, 4)
# By the most rows in an average slice.
_SHORT_TILES = {12: Tiles(16, 64, 256, 4, 3, 4), 24: Tiles(32, 128, 256, 8, 3, 2), 48: Tiles(64, 128, 128, 8, 4, 2)}
_TALL_TILES, _WIDE_TILES = Tiles(128, 128, 128, 8, 5, 1), Tiles(128, 256, 128, 8, 4, 1)
# By format. They halve the decoding, but read the rows twice as often. Only MXFP4's decoder costs enough for that.
_LONG_TILES = {"mxfp4": [Tiles(256, 128, 64, 8, 5, 1, 4)]}


def _for_bits(tiles: Tiles, problem: Problem) -> Tiles:
    """With 8 bits, a step of 128 inputs has the same weights as one of 256, or else there is room for a stage less."""
    if problem.projection.format.bits == 4:
        return tiles
    return tiles._replace(k=128, stages=tiles.stages - (tiles.k == 128))


def _tall_choices(problem: Problem) -> list[Tiles]:
    """The last is for long slices. Small groups have more scales in flight than the widest tile has registers for."""
    from .formats import TRAITS, decoder_name

    operands = problem.projection, problem.x.values.dtype
    inputs = TRAITS[decoder_name(*operands)].inputs_per_scale(*operands)
    return [_WIDE_TILES if inputs >= 128 else _TALL_TILES, *_LONG_TILES.get(problem.projection.format.name, ())]


def is_worth_gathering(problem: Problem) -> bool:
    """For tiles of 128 rows, which it slows by about 4%. Beside wide matrices, a copy for each slot costs less."""
    if problem.kind is not Kind.SORTED or problem.gather is None or problem.sorted.row_indx is None:
        return False
    return problem.width <= 3072 and 1 < problem.sorted.row_indx.shape[1] <= MOST_K


def _is_long(problem: Problem) -> bool:
    """More of a slice's last tile is empty, so slices must be long. Gathering saves more than those tiles do."""
    return problem.grouping.n_rows >= 512 * problem.projection.shape[0] and not is_worth_gathering(problem)


def _decoding_tiles(problem: Problem) -> Tiles:
    n_rows, n_experts = problem.grouping.n_rows, problem.projection.shape[0]
    if problem.kind is Kind.SORTED:
        tall = _tall_choices(problem)[-1 if _is_long(problem) else 0]
        tiles = next((its for most, its in _SHORT_TILES.items() if n_rows <= most * n_experts), tall)
    else:  # decoding bounds a program, so an SM must have no room for more than its share of them
        n_tiles, sms = n_rows * cdiv(problem.width, 64), hardware(problem.x.values).sms
        fitting = _SLOT_TILES[1:] if problem.gate else _SLOT_TILES
        tiles = next((its for its in fitting[:-1] if n_tiles <= its.occupancy * sms), fitting[-1])
    return _for_bits(tiles, problem)


def _decoding_choices(problem: Problem) -> list[Tiles]:
    choices = (*_SHORT_TILES.values(), *_tall_choices(problem)) if problem.kind is Kind.SORTED else _SLOT_TILES
    return [_for_bits(tiles, problem) for tiles in choices]


def _why_not_mixed(problem: Problem) -> str | None:
    if reason := _why_not(problem):
        return reason
    from .formats import READS_BYTES

    reads = READS_BYTES.get(problem.projection.format.name)
    if reads is None or not reads(problem.projection) or not _rounds_rows_by((128,), problem):
        return "it has no decoder for these matrices, or the rows are not rounded whole or in blocks of 128"
    if problem.grouping.n_rows <= max(_SHORT_TILES) * problem.projection.shape[0]:
        return f"an average slice has no more than {max(_SHORT_TILES)} rows"
    return "fewer rows would give other bits" if problem.invariant else None


_MIXED_TILES = Tiles(128, 128, 256, 8, 4, 1)


def _why_not_transposed(problem: Problem) -> str | None:
    if reason := _why_not(problem, transposed=True):
        return reason
    if not _in_blocks_of(4 * problem.projection.format.bits, problem):
        return "a block's inputs are no multiple of 16, or with 8 bits of 32"
    if problem.update and problem.update.rows.dtype != problem.x.values.dtype:
        return "the adapter's rows have another dtype"
    if problem.grouping.n_rows >= _MOST_TRANSPOSED_ROWS * problem.projection.shape[0]:
        return f"an average slice has {_MOST_TRANSPOSED_ROWS} rows or more"
    return None


def _transposed_tiles(problem: Problem) -> Tiles:
    return _for_bits(_WIDE_TILES, problem)


def _why_not_fp8(problem: Problem) -> str | None:
    format = problem.projection.format
    if reason := _why_not(problem):
        return reason
    if format.value_dtype != torch.float8_e4m3fn or not _rounds_rows_by((128,), problem):
        return "the matrices are not e4m3, or the rows are not rounded whole or in blocks of 128"
    is_whole = min(format.block[1], format.input_block) >= problem.n_in
    if not is_whole and (format.block[0] % 128 or format.block[1] != 128):
        return "the blocks are neither 128 x 128, nor span the inputs as those of the rows do"
    return None


_FP8_TILES = Tiles(64, 256, 128, 4, 5, 1), Tiles(128, 256, 128, 8, 4, 1, 16)


def _fp8_tiles(problem: Problem) -> Tiles:
    return _FP8_TILES[problem.grouping.n_rows > 40 * problem.projection.shape[0]]


def _fp8_fuses(problem: Problem) -> bool:
    """If one scale covers a side of a tile, the linear half must start a block."""
    by_output = problem.projection.format.block[1] >= problem.n_in
    return by_output or pairing_of(problem.gate) != "halves" or problem.n_out % 128 == 0


def _why_not_vector(problem: Problem) -> str | None:
    projection = problem.projection
    if reason := _why_not(problem):
        return reason
    if projection.format.bits != 8 or projection.extra is not None:
        return "the matrices are not packed in 8 bits, or have zero points"
    if not _in_blocks_of(16, problem) or not _rounds_rows_by((0, 128), problem):
        return "a block's inputs are no multiple of 16, or the rows are rounded in other blocks than 128"
    return "its order of sums is not batch invariant" if problem.invariant else None


_VECTOR_TILES = [*(Tiles(1, 8, k, 1, 1) for k in (512, 256, 128)), Tiles(1, 4, 512, 1, 1)]


def _vector_tiles(problem: Problem) -> Tiles:
    """The longest step that leaves at most an eighth of the sum's places empty."""
    n_in, (*long_steps, shortest, narrow) = problem.n_in, _VECTOR_TILES
    if n_in > 4096:  # a program that is launched early takes the first free SM, so long sums must be many
        return narrow
    return next((its for its in long_steps if 7 * cdiv(n_in, its.k) * its.k <= 8 * n_in), shortest)


def _launch_vector(problem: Problem, tiles: Tiles) -> Result:
    from .vector import launch_vector

    return launch_vector(problem, tiles)


VECTOR = Kernel(
    "Hopper 8-bit vector", (Kind.BY_SLOT,), _why_not_vector, _vector_tiles, lambda _: _VECTOR_TILES, _launch_vector,
    stages_for="Hopper decoding",
)  # fmt: skip
FP8 = Kernel(
    "Hopper FP8", (Kind.SORTED,), _why_not_fp8, _fp8_tiles, lambda _: _FP8_TILES, functools.partial(_launch, "fp8"),
    fuses=_fp8_fuses, stages_for="Hopper FP8",
)  # fmt: skip
MIXED = Kernel(
    "Hopper 4-bit by FP8", (Kind.SORTED,), _why_not_mixed, lambda _: _MIXED_TILES, lambda _: [_MIXED_TILES],
    functools.partial(_launch, "mixed"),
)  # fmt: skip
DECODING = Kernel(
    "Hopper decoding", (Kind.BY_SLOT, Kind.SORTED), _why_not_decoding, _decoding_tiles, _decoding_choices,
    functools.partial(_launch, "decoding"), stages_for="Hopper decoding",
)  # fmt: skip
TRANSPOSED = Kernel(
    "Hopper transposed", (Kind.SORTED,), _why_not_transposed, _transposed_tiles,
    lambda problem: [_transposed_tiles(problem)], functools.partial(_launch, "transposed"),
)  # fmt: skip
