"""Hopper's kernels for packed matrices: what they take, and their tiles.

In the tiles, `n` counts a tile's rows of weights, and `warps` those of its consumers.
"""

import math

import torch

from ....._core.limits import MAX_HOPPER_SLOTS
from ....runtime import cdiv, hardware, suits_tma
from ...kernel import Kernel, Tiles, why_not_by_slot
from ...problem import Kind, Problem, Result
from .. import why_not_gluon

# The staging kernel unrolls its loop over a token's slots.
MOST_K = 32


def _why_not(problem: Problem, bits: int) -> str | None:
    """What all three kernels need."""
    values, scales, (n_experts, _, width) = (
        problem.projection.values,
        problem.projection.scales,
        problem.projection.shape,
    )
    if scales is None or problem.projection.format.bits != bits:
        return f"the matrices are not packed in {bits} bits"
    if problem.x.staged is None and (reason := why_not_gluon(problem.x.values)):
        return reason
    if problem.transposed or problem.projection.low_rank is not None:
        return "it has no backward pass and no LoRA"
    if not 0 < problem.grouping.n_rows <= MAX_HOPPER_SLOTS or n_experts * width >= 2**31 - 2**10:
        return f"there are no rows, more than {MAX_HOPPER_SLOTS}, or 2^31 outputs in all"
    if (
        not suits_tma(values)
        or values.stride() != (width * values.shape[2], values.shape[2], 1)
        or scales.stride(2) != 1
    ):
        return "the values or scales are not contiguous, in rows of a multiple of 16 bytes"
    if problem.n_out % 8:
        return "the output width is no multiple of 8"
    return why_not_by_slot(problem, MOST_K) if problem.kind is Kind.BY_SLOT else None


def _launch(problem: Problem, tiles: Tiles) -> Result:
    from .kernel import launch_packed

    return launch_packed(problem, tiles)


def _why_not_four_bit(problem: Problem) -> str | None:
    if reason := _why_not(problem, 4):
        return reason
    from .decoders import TRAITS

    format = problem.projection.format
    if (its := TRAITS.get(format.name)) is None:
        return "it has no decoder for this format"
    return "the rows are rounded" if format.input_block else its.why_not(problem.projection, problem.x.values.dtype)


_SLOT_TILES = Tiles(8, 64, 256, 4, 6, 2), Tiles(8, 64, 256, 4, 4, 3), Tiles(8, 64, 256, 4, 3, 4)
# By the most rows in an average slice.
_SHORT_TILES = {12: Tiles(16, 64, 256, 4, 3, 4), 24: Tiles(32, 128, 256, 8, 3, 2), 48: Tiles(64, 128, 128, 8, 4, 2)}
_TALL_TILES, _WIDE_TILES = Tiles(128, 128, 128, 8, 5, 1), Tiles(128, 256, 128, 8, 4, 1)


def _tallest(problem: Problem) -> Tiles:
    """Small groups have more scales in flight than the registers of the widest tile can hold."""
    from .decoders import TRAITS

    format = problem.projection.format
    return _WIDE_TILES if TRAITS[format.name].inputs_per_scale(format) >= 128 else _TALL_TILES


def _four_bit_tiles(problem: Problem) -> Tiles:
    n_rows, n_experts = problem.grouping.n_rows, problem.projection.shape[0]
    if problem.kind is Kind.SORTED:
        return next((its for most, its in _SHORT_TILES.items() if n_rows <= most * n_experts), _tallest(problem))
    # Decoding bounds a program, so an SM must have no room for more than its share of them.
    n_tiles, sms = n_rows * cdiv(problem.width, 64), hardware(problem.x.values).sms
    fitting = _SLOT_TILES[1:] if problem.gate else _SLOT_TILES
    return next((its for its in fitting[:-1] if n_tiles <= its.occupancy * sms), fitting[-1])


def _four_bit_choices(problem: Problem) -> tuple[Tiles, ...]:
    return (*_SHORT_TILES.values(), _tallest(problem)) if problem.kind is Kind.SORTED else _SLOT_TILES


def _why_not_eight_bit(problem: Problem) -> str | None:
    format = problem.projection.format
    if reason := _why_not(problem, 8):
        return reason
    if format.value_dtype != torch.float8_e4m3fn or (*format.block, format.input_block) != (128, 128, 128):
        return "the matrices are not e4m3 in blocks of 128 x 128, with rows that are rounded in blocks of 128"
    return "the input width is no multiple of 128" if problem.n_in % 128 else None


_EIGHT_BIT_TILES = Tiles(64, 256, 128, 4, 5, 1), Tiles(128, 256, 128, 8, 4, 1, 16)


def _eight_bit_tiles(problem: Problem) -> Tiles:
    return _EIGHT_BIT_TILES[problem.grouping.n_rows > 40 * problem.projection.shape[0]]


def _eight_bit_fuses(problem: Problem) -> bool:
    """One scale covers a side of a tile, so the linear half must start a block."""
    gate = problem.gate
    return not problem.save and (gate is None or gate.n_parts == 1 or not (gate.interleaved or problem.n_out % 128))


def _why_not_fp8_vector(problem: Problem) -> str | None:
    if reason := _why_not_eight_bit(problem):
        return reason
    if problem.gate and (problem.gate.n_parts == 1 or problem.gate.interleaved):
        return "the gate and the linear columns are not two halves"
    return "its order of sums is not batch invariant" if problem.invariant else None


def _fp8_vector_choices(problem: Problem) -> list[Tiles]:
    return [Tiles(1, n, math.gcd(problem.n_in, 512), 1, 1) for n in (8, 4)]


def _fp8_vector_tiles(problem: Problem) -> Tiles:
    """A program that is launched early takes the first free SM, so long sums must be many."""
    return _fp8_vector_choices(problem)[problem.n_in > 4096]


def _launch_fp8_vector(problem: Problem, tiles: Tiles) -> Result:
    from .fp8_vector import launch_vector

    return launch_vector(problem, tiles)


FOUR_BIT = Kernel(
    "Hopper 4-bit", (Kind.BY_SLOT, Kind.SORTED), _why_not_four_bit, _four_bit_tiles, _four_bit_choices, _launch,
    fuses=lambda problem: not problem.save,
)  # fmt: skip
EIGHT_BIT = Kernel(
    "Hopper FP8", (Kind.SORTED,), _why_not_eight_bit, _eight_bit_tiles, lambda _: _EIGHT_BIT_TILES, _launch,
    fuses=_eight_bit_fuses, has_partial_steps=False,
)  # fmt: skip
FP8_VECTOR = Kernel(
    "Hopper FP8 vector", (Kind.BY_SLOT,), _why_not_fp8_vector, _fp8_vector_tiles, _fp8_vector_choices,
    _launch_fp8_vector, has_partial_steps=False,
)  # fmt: skip
