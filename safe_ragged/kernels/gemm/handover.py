"""How a vector kernel leaves its result for Hopper's decoding kernel, which saves the launch that would stage it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import empty
from .problem import Problem, Result, Staged


def allocate(problem: Problem) -> tuple[Result, Tensor | None, Tensor | None, int]:
    """The result of a product slot by slot, and the kernel's `RowOf`, `Counters` and `NEXT_BITS`."""
    result, feeds, like = problem.allocate(), problem.feeds, problem.x.values
    if feeds is None or feeds.format.input_block:
        return result, result.row_indx, None, 0
    staged = Staged(None, empty(like, (2,), torch.int32), empty(like, problem.unsorted.expert_ids.shape, torch.int32))
    return Result(result.rows._replace(staged=staged)), staged.row_indx, staged.counters, feeds.format.bits


@triton.jit
def places_of(columns, NEXT_BITS: tl.constexpr):
    """Where `staging.reorder` puts these columns for weights of so many bits. With 0 they stay."""
    if NEXT_BITS:
        REGISTERS: tl.constexpr = 16 // NEXT_BITS
        within = columns % (8 * REGISTERS)
        columns += within % REGISTERS * 8 + within // REGISTERS - within
    return columns


@triton.jit
def mark_slot(RowOf, Counters, slot, is_kept):
    """Each slot's first program writes its row, and the first slot's resets the reader's counter. Both may be None."""
    if RowOf is not None:
        tl.store(RowOf + slot, tl.where(is_kept, slot, -1), mask=tl.program_id(0) == 0)
    if Counters is not None:
        tl.store(Counters + 1, 0, mask=(tl.program_id(0) == 0) & (slot == 0))
