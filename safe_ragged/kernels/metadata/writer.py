"""The only device functions that write the metadata's base, and the arguments that tell them where.

They take `base`: the tuple of the base's pointer and its `LAYOUT_NAMES`. `*_at` is a field's offset in it, and
`*_stride` the length of a padded row. A `level` numbers a block size. It is a scalar, or the column `levels()`.
"""

import torch
import triton
import triton.language as tl

from ..._core import layouts
from ...buffers import PaddedLayout
from ..runtime import cdiv, power_of_two

FIRST_LOG2 = tl.constexpr(layouts.FIRST_BLOCK_LOG2)
N_SIZES = tl.constexpr(layouts.N_BLOCK_SIZES)
N_SIZES_PADDED = tl.constexpr(power_of_two(layouts.N_BLOCK_SIZES))

LAYOUT_NAMES = ["sizes_at", "sizes_stride", "offs_at", "offs_stride", "block_offs_at", "schedule_at", "schedule_stride"]


def layout_arguments(layout: PaddedLayout) -> tuple[int, ...]:
    """The values of `LAYOUT_NAMES`."""
    sizes, offs, block_offs, schedule = layout.regions
    rows = sizes.offset, sizes.row_stride, offs.offset, offs.row_stride
    return *rows, block_offs.offset, schedule.offset, schedule.row_stride


def share_schedule(n_groups: int, schedule_stride: int) -> tuple[int, int]:
    """Return the grid for `n_groups` groups of slices. Both arguments may be symbolic.

    Along the first axis the groups are followed by programs that write the tails of -1. The second axis splits each
    slice's blocks into parts: enough to fill a chip where slices are few, and more where they are very long.
    """
    groups = torch.sym_max(n_groups, 1)
    wanted = torch.sym_max(128 // groups, schedule_stride // (256 * groups))
    n_parts = torch.sym_max(torch.sym_min(torch.sym_min(wanted, cdiv(schedule_stride, 1024)), 1024), 1)
    return n_groups + torch.sym_min(cdiv(schedule_stride, 128 * n_parts), 128), n_parts


@triton.jit
def levels():
    return tl.arange(0, N_SIZES_PADDED)[:, None]


@triton.jit
def count_blocks(sizes):
    """`[block sizes, len(sizes)]`: the blocks of each slice. The double negation rounds up and cannot overflow."""
    return -((-sizes) >> (levels() + FIRST_LOG2))


@triton.jit
def write_slices(base, ids, sizes, offs, mask):
    Base, sizes_at, _, offs_at, _, _, _, _ = base
    tl.store(Base + sizes_at + ids, sizes, mask=mask)
    tl.store(Base + offs_at + ids, offs, mask=mask)


@triton.jit
def end_slices(base, n_slices, total):
    """Write the last offset, and the padding of sizes and offsets."""
    Base, sizes_at, sizes_stride, offs_at, offs_stride, _, _, _ = base
    rest = n_slices + tl.arange(0, 32)
    tl.store(Base + sizes_at + rest, -1, mask=rest < sizes_stride)
    tl.store(Base + offs_at + rest, tl.where(rest == n_slices, total, -1), mask=rest < offs_stride)


@triton.jit
def write_block_offs(base, level, ids, block_offs, mask):
    Base, _, _, _, offs_stride, block_offs_at, _, _ = base
    tl.store(Base + block_offs_at + level * offs_stride + ids, block_offs, mask=(level < N_SIZES) & mask)


@triton.jit
def end_block_offs(base, level, n_slices, totals):
    """Write the last block offsets, and the padding behind them."""
    rest = n_slices + tl.arange(0, 32)[None, :]
    write_block_offs(base, level, rest, tl.where(rest == n_slices, totals, -1), rest < base[4])


@triton.jit
def _write_schedule(base, level, positions, entries, mask):
    Base, _, _, _, _, _, schedule_at, schedule_stride = base
    inside = mask & (positions < schedule_stride) & (level < N_SIZES)
    tl.store(Base + schedule_at + level * schedule_stride + positions, entries, mask=inside)


@triton.jit
def write_entries(base, level, starts, blocks, ids, mask):
    """Schedule these blocks of the slices `ids`, whose first blocks stand at `starts`."""
    _write_schedule(base, level, starts + blocks, (blocks << 16) + ids, mask)


@triton.jit
def write_blocks(base, starts, size, name, part, n_parts, WIDTH: tl.constexpr):
    """Schedule one part of the blocks of a slice of `size` rows, on all levels."""
    counts = count_blocks(size)
    for first in range(part * WIDTH, -((-size) >> FIRST_LOG2), n_parts * WIDTH):
        blocks = first + tl.arange(0, WIDTH)[None, :]
        write_entries(base, levels(), starts, blocks, name, blocks < counts)


@triton.jit
def write_tails(base, level, totals, worker, n_workers, WIDTH: tl.constexpr):
    """Write one worker's share of the -1 that follow the `totals` blocks."""
    for first in range(worker * WIDTH, base[7], n_workers * WIDTH):
        positions = first + tl.arange(0, WIDTH)[None, :]
        _write_schedule(base, level, positions, -1, positions >= totals)


@triton.jit
def _clip(sizes, limit):
    if sizes.dtype.primitive_bitwidth < 32 or sizes.dtype == tl.int32:
        wide = sizes.to(tl.int32)
    else:
        wide = sizes.to(tl.int64)
    return tl.minimum(tl.maximum(wide, 0), limit).to(tl.int32)


@triton.jit
def write_metadata(
    base, Sizes, size_stride, n_slices, n_rows, group, n_groups, per_group, grid_length, part, n_parts,
    CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Do one program's share of make, on the grid of `share_schedule`.

    Each program sums the sizes before its own, so none waits for another. There are at most some hundreds of groups,
    which keeps that work linear in the slice count.
    """
    # A chunk's sum fits 32 bits while no size reaches this.
    SMALL: tl.constexpr = (2**31 - 1) // CHUNK
    n_rows = tl.cast(n_rows, tl.int32)
    first = tl.minimum(group * per_group, n_slices)
    upcoming = tl.load(Sizes + first.to(tl.int64) * size_stride, mask=first < n_slices, other=0)

    used = tl.full([], 0, tl.int32)
    starts = tl.zeros([N_SIZES_PADDED, 1], tl.int32)
    for start in range(0, first, CHUNK):
        ids = start + tl.arange(0, CHUNK)[None, :]
        left = n_rows - used
        sizes = _clip(tl.load(Sizes + ids.to(tl.int64) * size_stride, mask=ids < first, other=0), left)
        total = tl.sum(tl.sum(tl.minimum(sizes, SMALL), 1), 0)
        if total > tl.minimum(left, SMALL - 1):  # the rare exact way: cut where the running sum passes the rows
            ends = tl.cumsum(sizes.to(tl.int64), 1)
            sizes = (tl.minimum(ends, left) - tl.minimum(ends - sizes, left)).to(tl.int32)
            total = tl.sum(tl.sum(sizes, 1), 0)
        used += total
        starts += tl.sum(count_blocks(sizes), 1, keep_dims=True)

    if group < n_groups:
        last = tl.minimum(first + per_group, n_slices)
        for i in range(first, last):
            size = _clip(upcoming, n_rows - used)
            upcoming = tl.load(Sizes + tl.cast(i + 1, tl.int64) * size_stride, mask=i + 1 < last, other=0)
            if part == 0:
                write_slices(base, i, size, used, None)
                write_block_offs(base, levels(), i, starts, True)
            write_blocks(base, starts, size, i, part, n_parts, WIDTH)
            used += size
            starts += count_blocks(size)
    else:
        worker = (group - n_groups) * n_parts + part
        if worker == 0:
            end_slices(base, n_slices, used)
            end_block_offs(base, levels(), n_slices, starts)
        write_tails(base, levels(), starts, worker, (grid_length - n_groups) * n_parts, WIDTH)
