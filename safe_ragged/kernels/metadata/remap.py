"""Remap: new ids for the slices. The schedule is written anew from the sizes, so its length costs no scan."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ... import reference
from ...formats import cache_concrete, metadata_layout
from ..runtime.launch import cdiv, launch
from .schedule import (
    LAYOUT_NAMES,
    N_SIZES,
    N_SIZES_PADDED,
    count_blocks,
    layout_arguments,
    share_schedule,
    write_blocks,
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
    level = tl.arange(0, N_SIZES_PADDED)[:, None]
    is_level = level < N_SIZES
    ids = tl.arange(0, SLICES)
    present, wide_ids, wide_i = ids < n_slices, ids.to(tl.int64), i.to(tl.int64)

    size = tl.load(Sizes + wide_i * size_stride, mask=is_slice, other=0)
    offset = tl.load(Offs + wide_i * off_stride, mask=is_slice, other=2**31 - 1)
    block_offsets_at = level.to(tl.int64) * source_row_stride + wide_i * source_stride
    block_offsets = tl.load(BlockOffs + block_offsets_at, mask=is_level & is_slice, other=0)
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
    BlockOffsOut = Base + block_offs_at + level * offs_stride

    if is_slice:
        target = tl.max(tl.where(ids == i, targets, -1), 0)
        vacant = tl.max((targets == i).to(tl.int32), 0) == 0
        if (part == 0) & vacant:
            tl.store(Base + sizes_at + i, -1)
            tl.store(Base + offs_at + i, -1)
            tl.store(BlockOffsOut + i, -1, mask=is_level & (i != count_at))
        if target >= 0:
            if part == 0:
                tl.store(Base + sizes_at + target, size)
                tl.store(Base + offs_at + target, offset)
                tl.store(BlockOffsOut + target, block_offsets, mask=is_level)
            write_blocks(Base + schedule_at, schedule_stride, starts, tl.maximum(size, 0), target, part, n_parts, WIDTH)
    else:
        worker = (i - n_slices) * n_parts + part
        if worker == 0:
            rest = n_slices + tl.arange(0, WIDTH)[None, :]
            tl.store(Base + sizes_at + rest, -1, mask=rest < sizes_stride)
            tl.store(Base + offs_at + rest, -1, mask=rest < offs_stride)
            tl.store(BlockOffsOut + rest, -1, mask=is_level & (rest < offs_stride) & (rest != count_at))
            tl.store(BlockOffsOut + count_at, starts, mask=is_level)
        n_workers = (tl.num_programs(0) - n_slices) * n_parts
        write_tails(Base + schedule_at, schedule_stride, starts, worker, n_workers, WIDTH)


@cache_concrete
def _plan(n_slices: int, width: int) -> tuple[int, tuple[int, int], tuple[int, ...]]:
    layout = metadata_layout(n_slices, width)
    return layout.numel, share_schedule(n_slices, layout.regions[3].row_stride), layout_arguments(layout)


def remap_metadata(sizes: Tensor, offs: Tensor, block_offs: Tensor, slice_map: Tensor, width: int) -> Tensor:
    """Return the base of the metadata with slice `i` renamed to `slice_map[i]`."""
    n_slices = sizes.shape[0]
    bucket = next((bucket for bucket in _BUCKETS if guard_or_false(n_slices <= bucket[0])), None)
    if bucket is None:
        return reference.remap_metadata(sizes, offs, block_offs, slice_map, width)
    slices, warps = bucket
    if slices > _SELF_CHECKING:
        clean = torch.empty(n_slices, dtype=torch.int32, device=sizes.device)
        launch(
            clean_map_kernel, (cdiv(n_slices, _CLEAN_BLOCK), 1), clean, slice_map, slice_map.stride(0), n_slices,
            BLOCK=_CLEAN_BLOCK, SLICES=slices, num_warps=warps,
        )  # fmt: skip
        slice_map = clean
    numel, grid, layout = _plan(n_slices, width)
    base = torch.empty(numel, dtype=torch.int32, device=sizes.device)
    launch(
        remap_kernel, grid, base, sizes, offs, block_offs, slice_map,
        sizes.stride(0), offs.stride(0), *block_offs.stride(), slice_map.stride(0), n_slices, width, *layout,
        SLICES=slices, WIDTH=32 * warps, CLEAN=slices > _SELF_CHECKING, num_warps=warps,
    )  # fmt: skip
    return base
