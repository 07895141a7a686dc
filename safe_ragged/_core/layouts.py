"""How the metadata and the routing lie in memory, for the kernels, the PyTorch path and the operators alike."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..buffers import PaddedLayout, TrustedLayout

FIRST_BLOCK_LOG2 = 4
N_BLOCK_SIZES = 5 if torch.version.hip else 4
BLOCK_SIZES = tuple(1 << (FIRST_BLOCK_LOG2 + i) for i in range(N_BLOCK_SIZES))

# Eager calls are bound by host time, so what follows from their sizes is kept.
CACHED_PLANS = 1024

_Result = TypeVar("_Result")


def cache_concrete(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Cache a function of sizes, except where they may be symbolic."""
    cached = functools.lru_cache(maxsize=CACHED_PLANS)(function)

    def wrapper(*sizes: int) -> _Result:
        if torch.compiler.is_compiling():
            return function(*sizes)
        for size in sizes:
            if type(size) is not int:
                return function(*sizes)
        return cached(*sizes)

    return wrapper


def n_blocks(n_slices: int, n_total_rows: int, block_size: int) -> int:
    """The most blocks that `n_total_rows` rows can need, however they fall into `n_slices` slices."""
    # Both pairs add no guard where they are used. Dynamo in PyTorch 2.11 cannot trace `sym_min` of two constants.
    smaller, larger = (min, max) if torch.compiler.is_dynamo_compiling() else (torch.sym_min, torch.sym_max)
    # Each slice can spend a block on its first row. In this form export can prove that the result is not 1.
    return smaller(n_slices, n_total_rows) + larger(n_total_rows - n_slices, 0) // block_size


@cache_concrete
def metadata_layout(n_slices: int, width: int) -> PaddedLayout:
    """The base of the metadata: sizes, offsets, block offsets and schedule, padded with -1.

    Exported programs take views of the base by these offsets, so the layout can never change.
    """
    shapes = [(n_slices,), (n_slices + 1,), (N_BLOCK_SIZES, n_slices + 1), (N_BLOCK_SIZES, width)]
    # Rows start on 16-byte boundaries, because a consumer's kernel is compiled for each alignment that it meets.
    # They always have padding, or the compiler would make one graph for contiguous schedules and one for the rest.
    return TrustedLayout(shapes, multiple=4, min_padding=1)


@cache_concrete
def layout_for_rows(n_slices: int, n_total_rows: int) -> PaddedLayout:
    """The base of the metadata for `n_total_rows` rows."""
    return metadata_layout(n_slices, n_blocks(n_slices, n_total_rows, BLOCK_SIZES[0]))


RoutingTensors = tuple[Tensor, Tensor, Tensor, Tensor]
"""The metadata's base, `scatter_indx`, `gather_indx` and `row_indx`."""


def empty_routing(n_tokens: int, k: int, n_experts: int, empty: Callable[..., Tensor]) -> RoutingTensors:
    """Allocate the outputs of routing, each by `empty(shape, dtype=...)`."""
    shapes = (layout_for_rows(n_experts, n_tokens * k).numel,), (n_tokens * k,), (n_tokens * k,), (n_tokens, k)
    base, scatter_indx, gather_indx, row_indx = (empty(shape, dtype=torch.int32) for shape in shapes)
    return base, scatter_indx, gather_indx, row_indx


class Groups(NamedTuple):
    """A limit on the choice of experts: a token keeps to its best `k` groups, each of `size` consecutive experts."""

    size: int
    k: int
    top2: bool
    """Whether a group's score is the sum of its two best. Otherwise it is its best."""


class Slices(NamedTuple):
    """The part of the metadata that a matmul reads."""

    sizes: Tensor
    offs: Tensor
    schedule: Tensor
    block_offs: Tensor
    """Never the caller's. Hopper's dense kernels count their tiles in its first entry, and leave that at 0 again."""
