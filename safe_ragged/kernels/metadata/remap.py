"""Remap: new ids for the slices. The schedule is written anew from the sizes, so its length costs no scan."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ... import reference
from ..._core.layouts import metadata_layout
from ..runtime import cdiv, empty, launch, replayed
from .writer import (
    LAYOUT_NAMES,
    N_SIZES,
    count_blocks,
    end_block_offs,
    end_slices,
    layout_arguments,
    levels,
    share_schedule,
    write_block_offs,
    write_blocks,
    write_slices,
    write_tails,
)

# (most slices, warps). Each program holds all slices, so the work is quadratic, and more go the PyTorch path.
_BUCKETS = ((32, 1), (64, 2), (128, 4), (512, 4), (1024, 4), (2048, 8))
# Up to here each program finds the repeated targets for itself; beyond, a launch before it does.
_SELF_CHECKING = 64
_CLEAN_BLOCK = 4


@triton.jit
def _in_range(targets, n_slices):
    wide = targets.to(tl.int64)
    return tl.where((wide >= 0) & (wide < n_slices), wide, -1).to(tl.int32)


@triton.jit
def _without_repeats(targets, ids, all_targets, all_ids):
    """`targets`, with -1 where a slice with a lower id has the same."""
    earlier = (all_targets[None, :] == targets[:, None]) & (all_ids[None, :] < ids[:, None])
    return tl.where(tl.max(earlier.to(tl.int32), 1) > 0, -1, targets)


@triton.jit(do_not_specialize=["n_slices"])
def clean_map_kernel(Clean, Map, map_stride, n_slices, BLOCK: tl.constexpr, SLICES: tl.constexpr):
    ids, all_ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SLICES)
    targets = _in_range(tl.load(Map + ids.to(tl.int64) * map_stride, mask=ids < n_slices, other=0), n_slices)
    others = _in_range(tl.load(Map + all_ids.to(tl.int64) * map_stride, mask=all_ids < n_slices, other=0), n_slices)
    tl.store(Clean + ids, _without_repeats(targets, ids, others, all_ids), mask=ids < n_slices)


@triton.jit(do_not_specialize=["n_slices", "width", "source_row_stride", *LAYOUT_NAMES])
def remap_kernel(
    Base, Sizes, Offs, BlockOffs, Map, size_stride, off_stride, source_row_stride, source_stride, map_stride,
    n_slices, width, sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride,
    SLICES: tl.constexpr, WIDTH: tl.constexpr, CLEAN: tl.constexpr,
):  # fmt: skip
    """Program `i` moves slice `i`, and writes -1 at id `i` if nothing moves there. Later programs write the tails."""
    i, part, n_parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    is_slice = i < n_slices
    base = Base, sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride
    level = levels()
    ids = tl.arange(0, SLICES)
    present, wide_ids, wide_i = ids < n_slices, ids.to(tl.int64), i.to(tl.int64)

    size = tl.load(Sizes + wide_i * size_stride, mask=is_slice, other=0)
    offset = tl.load(Offs + wide_i * off_stride, mask=is_slice, other=2**31 - 1)
    block_offsets_at = level.to(tl.int64) * source_row_stride + wide_i * source_stride
    block_offsets = tl.load(BlockOffs + block_offsets_at, mask=(level < N_SIZES) & is_slice, other=0)
    sizes = tl.load(Sizes + wide_ids * size_stride, mask=present, other=0)
    offs = tl.load(Offs + wide_ids * off_stride, mask=present, other=0)
    targets = tl.where(present, _in_range(tl.load(Map + wide_ids * map_stride, mask=present, other=0), n_slices), -1)
    if not CLEAN:
        targets = _without_repeats(targets, ids, targets, ids)

    # Remapping moves no rows, so the order of their offsets is the order of the schedule.
    before = (targets >= 0) & ((offs < offset) | ((offs == offset) & (ids < i)))
    starts = tl.sum(count_blocks(tl.where(before, tl.maximum(sizes, 0), 0)[None, :]), 1, keep_dims=True)
    starts = tl.minimum(starts.to(tl.uint32), tl.cast(width, tl.uint32)).to(tl.int32)
    count_at = tl.max(targets, 0) + 1

    if is_slice:
        target = tl.max(tl.where(ids == i, targets, -1), 0)
        vacant = tl.max((targets == i).to(tl.int32), 0) == 0
        if (part == 0) & vacant:
            write_slices(base, i, -1, -1, None)
            write_block_offs(base, level, i, -1, i != count_at)
        if target >= 0:
            if part == 0:
                write_slices(base, target, size, offset, None)
                write_block_offs(base, level, target, block_offsets, True)
            write_blocks(base, starts, tl.maximum(size, 0), target, part, n_parts, WIDTH)
    else:
        worker = (i - n_slices) * n_parts + part
        if worker == 0:
            end_slices(base, n_slices, -1)
            # Only padding. If `starts` went into this wide store, Triton would sum it in that layout, and spill.
            end_block_offs(base, level, tl.maximum(n_slices, count_at + 1), -1)
            write_block_offs(base, level, count_at, starts, True)
        write_tails(base, level, starts, worker, (tl.num_programs(0) - n_slices) * n_parts, WIDTH)


@replayed
def remap_metadata(sizes: Tensor, offs: Tensor, block_offs: Tensor, slice_map: Tensor, width: int) -> Tensor:
    """Return the base of the metadata with slice `i` renamed to `slice_map[i]`."""
    n_slices = sizes.shape[0]
    bucket = next((bucket for bucket in _BUCKETS if guard_or_false(n_slices <= bucket[0])), None)
    if bucket is None:
        return reference.remap_metadata(sizes, offs, block_offs, slice_map, width)
    slices, warps = bucket
    if slices > _SELF_CHECKING:
        clean = empty(sizes, (n_slices,), torch.int32)
        launch(
            clean_map_kernel, (cdiv(n_slices, _CLEAN_BLOCK), 1), clean, slice_map, slice_map.stride(0), n_slices,
            BLOCK=_CLEAN_BLOCK, SLICES=slices, num_warps=warps,
        )  # fmt: skip
        slice_map = clean
    layout = metadata_layout(n_slices, width)
    base = empty(sizes, (layout.numel,), torch.int32)
    launch(
        remap_kernel, share_schedule(n_slices, layout.regions[3].row_stride), base, sizes, offs, block_offs, slice_map,
        sizes.stride(0), offs.stride(0), *block_offs.stride(), slice_map.stride(0), n_slices, width,
        *layout_arguments(layout), SLICES=slices, WIDTH=32 * warps, CLEAN=slices > _SELF_CHECKING, num_warps=warps,
    )  # fmt: skip
    return base
