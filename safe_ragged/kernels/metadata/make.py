"""Make: the metadata from the slice sizes, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._core.layouts import layout_for_rows
from ..runtime import cdiv, empty, hardware, launch, replayed
from .writer import LAYOUT_NAMES, layout_arguments, share_schedule, write_metadata

# How many sizes a program sums at once. It has one warp, which needs no barrier.
CHUNKS = (32, 128, 256, 512, 1024)
MAX_GROUPS = 384


class Shares(NamedTuple):
    """How make shares out its work."""

    numel: int
    grid: tuple[int, int]
    arguments: tuple[int, ...]
    """The layout's, then `n_groups` and `per_group`."""
    chunk: int


def share_work(n_slices: int, n_rows: int) -> Shares:
    layout = layout_for_rows(n_slices, n_rows)
    per_group = torch.sym_max(cdiv(n_slices, MAX_GROUPS), 1)
    n_groups = cdiv(n_slices, per_group)
    # Any chunk serves any count, so a symbolic count needs no guard.
    chunk = next((chunk for chunk in CHUNKS if statically_known_true(n_slices <= chunk)), CHUNKS[-1])
    grid = share_schedule(n_groups, layout.regions[3].row_stride)
    return Shares(layout.numel, grid, (*layout_arguments(layout), n_groups, per_group), chunk)


@triton.jit(do_not_specialize=["n_slices", "n_rows", *LAYOUT_NAMES, "n_groups"])
def make_kernel(
    Base, Sizes, size_stride, n_slices, n_rows,
    sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride,
    n_groups, per_group, CHUNK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:  # unlike `await_inputs`, it does not let the next kernel in, which is seldom ours
        tl.extra.cuda.gdc_wait()
    base = Base, sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride
    write_metadata(
        base, Sizes, size_stride, n_slices, n_rows,
        tl.program_id(0), n_groups, per_group, tl.num_programs(0), tl.program_id(1), tl.num_programs(1), CHUNK, 32,
    )  # fmt: skip


@replayed
def make_metadata(slice_sizes: Tensor, n_total_rows: int) -> Tensor:
    """Return the metadata's base for `slice_sizes`, `[n]`."""
    n_slices = slice_sizes.shape[0]
    numel, (length, n_parts), arguments, chunk = share_work(n_slices, n_total_rows)
    base = empty(slice_sizes, (numel,), torch.int32)
    # For one token, upstream's matmul is a third slower after a launch that reached only some of the SMs.
    grid = torch.sym_max(length, cdiv(hardware(slice_sizes).sms, n_parts)), n_parts
    launch(
        make_kernel, grid, base, slice_sizes, slice_sizes.stride(0), n_slices, n_total_rows, *arguments,
        CHUNK=chunk, num_warps=1,
    )  # fmt: skip
    return base
