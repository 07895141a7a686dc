"""Packed matrices with many rows each: a few experts at a time are unpacked, and the dense kernel multiplies them.

The main loop would decode a weight once for each block of rows, while the tensor cores wait.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import BLOCK_SIZES, Slices, n_blocks
from ...weights import Projection
from ..formats import decoder_constants
from ..runtime import cdiv, empty, launch
from ..runtime.dependent import await_inputs
from .tiles import Tiles, choose_tiles
from .weights import kernel_weights, load_bias

# The scratch holds fewer experts than there are, within this bound, but always one.
MOST_SCRATCH_BYTES = 2**28
# In an average slice. Below this, writing and reading the scratch costs more than it saves.
FEWEST_ROWS = 128


@triton.jit
def _copy_schedule(Own, Schedule, BlockOffs, lowest, end, max_blocks):
    """The blocks of the experts from `lowest` to `end`, with ids that count from 0, and then -1."""
    begin = tl.load(BlockOffs + lowest)
    length = tl.load(BlockOffs + end) - begin
    for first in range(tl.program_id(0) * 128, max_blocks, tl.num_programs(0) * 128):
        blocks = first + tl.arange(0, 128)
        entries = tl.load(Schedule + begin + blocks, mask=blocks < length, other=0)
        tl.store(Own + blocks, tl.where(blocks < length, entries - lowest, -1), mask=blocks < max_blocks)


@triton.jit(do_not_specialize=["lowest", "end", "max_blocks"])
def unpack_kernel(
    Out, Bias, OwnSizes, OwnOffs, OwnSchedule, w, Sizes, Offs, BlockOffs, Schedule, n_in, n_out, lowest, end,
    max_blocks, OUTS: tl.constexpr, INS: tl.constexpr, PACKING: tl.constexpr, DECODE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Write the experts from `lowest` to `end` as a ragged matmul of their own. `Out` is `[experts, out, in]`."""
    await_inputs(OVERLAP)
    own = tl.program_id(1)
    expert = lowest + own
    size = tl.load(Sizes + expert, mask=expert < end, other=0)
    if size > 0:
        tiles_in = tl.cdiv(n_in, INS)
        outs = (tl.program_id(0) // tiles_in).to(tl.int64) * OUTS + tl.arange(0, OUTS)
        first, is_out, rows = tl.program_id(0) % tiles_in * INS, outs < n_out, own.to(tl.int64) * n_out + outs
        ins = first + tl.arange(0, INS)[None, :]
        tile = DECODE(w, expert, outs[:, None], is_out[:, None], first, n_in, INS, PACKING)
        tl.store(Out + rows[:, None] * n_in + ins, tile, mask=is_out[:, None] & (ins < n_in))
        if w.bias is not None:
            if first == 0:
                tl.store(Bias + rows, load_bias(w, expert, outs, is_out), mask=is_out)
    if tl.program_id(0) == 0:
        tl.store(OwnSizes + own, size)
        tl.store(OwnOffs + own, tl.load(Offs + expert, mask=expert < end, other=0))
    if own == 0:
        _copy_schedule(OwnSchedule, Schedule, BlockOffs, lowest, end, max_blocks)


def suits_unpacking(projection: Projection, n_rows: int) -> bool:
    return projection.scales is not None and 0 not in projection.shape and n_rows >= FEWEST_ROWS * projection.shape[0]


def experts_at_a_time(projection: Projection, element_size: int) -> int:
    """As few ranges as the scratch allows, of about equal length."""
    n_experts, n_in, n_out = projection.shape
    most = max(min(MOST_SCRATCH_BYTES // (n_in * n_out * element_size), n_experts - 1), 1)
    return cdiv(n_experts, cdiv(n_experts, most))


def unpacked_ranges(
    kernel: str, x: Tensor, projection: Projection, slices: Slices, n_rows: int, transposed: bool
) -> Iterator[tuple[int, Projection, Slices, Tiles]]:
    """Yield each range's first expert, its dense matrices and slices, and tiles. Each overwrites the last."""
    (n_experts, n_in, n_out), count = projection.shape, experts_at_a_time(projection, x.element_size())
    matrices = empty(x, (count, n_out, n_in))
    dense = Projection(matrices if transposed else matrices.mT)
    if projection.bias is not None:
        dense = dense._replace(bias=empty(x, (count, n_out)))
    tiles = choose_tiles(kernel, dense, n_rows * count // n_experts)
    # Any range may hold all rows, so with a program for each tile, most would start only to find none.
    tiles = tiles._replace(occupancy=tiles.occupancy or cdiv(8, tiles.warps))

    level, max_blocks = BLOCK_SIZES.index(tiles.m), n_blocks(count, n_rows, tiles.m)
    sizes, offs, schedule = (empty(x, (length,), torch.int32) for length in (count, count, max_blocks))
    own = slices._replace(sizes=sizes, offs=offs, schedule=schedule.as_strided((level + 1, max_blocks), (0, 1), 0))
    outs, ins = 32, 256
    for lowest in range(0, n_experts, count):
        launch(
            unpack_kernel, (cdiv(n_out, outs) * cdiv(n_in, ins), count), matrices, dense.bias, sizes, offs, schedule,
            kernel_weights(projection), slices.sizes, slices.offs, slices.block_offs.select(0, level),
            slices.schedule.select(0, level), n_in, n_out, lowest, min(lowest + count, n_experts), max_blocks,
            OUTS=outs, INS=ins, num_warps=4, **decoder_constants(projection, ins, False),
        )  # fmt: skip
        yield lowest, dense, own, tiles
