"""Where a tile of the ragged matmul lies, and when its program starts on it. Both decide what is still in L2."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....operands import locate
from ....rows import slice_span
from .mainloop import GROUP

# Programs keep in step from so many steps in a sum, and rows in a slice. With fewer, waiting saves nothing.
LONG_SUM, LONG_SLICE = gl.constexpr(40), gl.constexpr(1536)


class Schedule(NamedTuple):
    """The slices, whose tiles are numbered one after the other, and the counter from which programs take those."""

    sizes: gl.tensor
    offs: gl.tensor
    counter: gl.tensor
    n_experts: gl.tensor
    n_rows: gl.tensor


@gluon.jit
def _add(a, b):
    return a + b


@gluon.jit
def find_expert(schedule, tile, expert, before, tiles_n):
    """Move on from `expert`, which has `before` tiles before it, to the one that has `tile`, or past the last."""
    Sizes, Offs, _, n_experts, n_rows = schedule
    passed = 32
    while (passed == 32) & (expert < n_experts):
        ids = expert + gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
        offs, sizes = gl.load(Offs + ids, ids < n_experts, other=0), gl.load(Sizes + ids, ids < n_experts, other=0)
        counts = gl.cdiv(slice_span(offs, sizes, n_rows)[1], 128) * tiles_n
        is_passed = before + gl.associative_scan(counts, 0, _add) <= tile
        passed = gl.sum(is_passed.to(gl.int32), 0)
        expert += passed
        before += gl.sum(gl.where(is_passed, counts, 0), 0)
    return expert, before


@gluon.jit
def locate_in_slice(tile, size, tiles_n):
    """In groups of about equal height, because a short last one would read the whole matrix again for few rows."""
    blocks = gl.cdiv(size, 128)
    return locate(tile, blocks, tiles_n, gl.cdiv(blocks, gl.maximum((blocks + GROUP // 2) // GROUP, 1)))


@gluon.jit
def poll_limit(steps):
    """Enough polls to outlast a tile: a poll is a load from L2, which takes over a quarter of a step."""
    return gl.where(steps >= LONG_SUM, 4 * steps, 0)


@gluon.jit
def await_wave(Counter, tile, size, most_polls):
    """In a long slice, wait until the waves before this tile's are loaded. A wave is one tile for each program.

    Programs share operands through L2 only while they are at about the same step, and left alone they drift apart.
    No result depends on the wait. A wave never completes while some program has no SM, as beside a collective. So after
    `most_polls` this one goes on, and the limit that it returns for its next tiles is 0.
    """
    if (most_polls > 0) & (size >= LONG_SLICE):
        wave, polls = tile - tile % gl.num_programs(0), 0
        while (polls < most_polls) & (gl.atomic_add(Counter, 0, sem="relaxed") < wave):
            polls += 1
        most_polls = gl.where(polls < most_polls, most_polls, 0)
    return most_polls
