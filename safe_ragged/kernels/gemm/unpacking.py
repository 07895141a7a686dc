"""Packed matrices with many rows each: a few experts at a time are unpacked, and the dense kernel multiplies them.

The main loop would decode a weight once for each block of rows, while the tensor cores wait.
"""

import torch
import triton
import triton.language as tl

from ..._core.layouts import BLOCK_SIZES, n_blocks
from ...weights import Projection
from ..formats import decoder, packing_of
from ..runtime import cdiv, empty, hardware, launch
from ..runtime.dependent import await_inputs
from .kernel import Kernel, Tiles
from .portable import ragged, table
from .problem import Kind, Problem, Result
from .sm90 import dense
from .weights import kernel_weights, load_bias

# The scratch holds fewer experts than there are, within this bound, but always one.
MOST_SCRATCH_BYTES = 2**28
# In an average slice. Below this, writing and reading the scratch costs more than it saves.
FEWEST_ROWS = 128
# Of the unpacking: 32 outputs by 256 inputs.
_TILES = Tiles(1, 32, 256, 4, 1)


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
    max_blocks, OUTS: tl.constexpr, INS: tl.constexpr, PACKING: tl.constexpr, OVERLAP: tl.constexpr,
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
        tile = decoder(PACKING.format)(w, expert, outs[:, None], is_out[:, None], first, n_in, INS, PACKING)
        tl.store(Out + rows[:, None] * n_in + ins, tile, mask=is_out[:, None] & (ins < n_in))
        if w.bias is not None:
            if first == 0:
                tl.store(Bias + rows, load_bias(w, expert, outs, is_out), mask=is_out)
    if tl.program_id(0) == 0:
        tl.store(OwnSizes + own, size)
        tl.store(OwnOffs + own, tl.load(Offs + expert, mask=expert < end, other=0))
    if own == 0:
        _copy_schedule(OwnSchedule, Schedule, BlockOffs, lowest, end, max_blocks)


def _why_not(problem: Problem) -> str | None:
    if problem.projection.scales is None or 0 in problem.projection.shape:
        return "the matrices are not packed"
    if problem.grouping.n_rows < FEWEST_ROWS * problem.projection.shape[0]:
        return f"an average slice has fewer than {FEWEST_ROWS} rows"
    if problem.invariant and hardware(problem.x.values).table != "sm90":
        return "without wgmma, the dense kernel sums in another order than the packed one"
    return None


def experts_at_a_time(projection: Projection, element_size: int) -> int:
    """As few ranges as the scratch allows, of about equal length."""
    n_experts, n_in, n_out = projection.shape
    most = max(min(MOST_SCRATCH_BYTES // (n_in * n_out * element_size), n_experts - 1), 1)
    return cdiv(n_experts, cdiv(n_experts, most))


def _launch(problem: Problem, tiles: Tiles) -> Result:
    """Each range of experts overwrites the last."""
    result, problem = problem.allocate(), ragged.with_rounded_rows(problem)
    x, projection, (slices, n_rows, *_), update = problem.x.values, problem.projection, problem.sorted, problem.update
    (n_experts, n_in, n_out), count = projection.shape, experts_at_a_time(projection, x.element_size())
    matrices, bias = empty(x, (count, n_out, n_in)), None if projection.bias is None else empty(x, (count, n_out))
    part = problem._replace(
        projection=Projection(matrices if problem.transposed else matrices.mT, bias), transposed=False
    )
    takes_hopper = dense.KERNEL.why_not(part) is None
    its_tiles = table.tiles(part._replace(grouping=problem.sorted._replace(n_rows=n_rows * count // n_experts)))
    # Any range may hold all rows, so with a program for each tile, most would start only to find none.
    its_tiles = its_tiles._replace(occupancy=its_tiles.occupancy or cdiv(8, its_tiles.warps))

    level, max_blocks = BLOCK_SIZES.index(its_tiles.m), n_blocks(count, n_rows, its_tiles.m)
    sizes, offs, schedule = (empty(x, (length,), torch.int32) for length in (count, count, max_blocks))
    own = slices._replace(sizes=sizes, offs=offs, schedule=schedule.as_strided((level + 1, max_blocks), (0, 1), 0))
    part = part._replace(grouping=problem.sorted._replace(slices=own))
    for lowest in range(0, n_experts, count):
        launch(
            unpack_kernel, (cdiv(n_out, tiles.n) * cdiv(n_in, tiles.k), count), matrices, bias, sizes, offs, schedule,
            kernel_weights(projection), slices.sizes, slices.offs, slices.block_offs.select(0, level),
            slices.schedule.select(0, level), n_in, n_out, lowest, min(lowest + count, n_experts), max_blocks,
            OUTS=tiles.n, INS=tiles.k, PACKING=packing_of(projection, tiles.k, False), num_warps=tiles.warps,
        )  # fmt: skip
        part = part._replace(update=update and update.from_expert(lowest))
        if takes_hopper:
            dense.write(result, part)
        else:
            ragged.write(result, part, its_tiles)
    return result


KERNEL = Kernel("unpacking", (Kind.SORTED,), _why_not, lambda _: _TILES, lambda _: [_TILES], _launch)
