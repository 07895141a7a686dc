"""The metadata in vectorised PyTorch. No shape depends on a value, so it compiles whole."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.layouts import FIRST_BLOCK_LOG2, N_BLOCK_SIZES, layout_for_rows, metadata_layout
from ..buffers import PaddedLayout


def _running_sum(values: Tensor) -> Tensor:
    return pad(values, (1, 0)).cumsum(-1)


def _block_offs(sizes: Tensor) -> Tensor:
    """`[block sizes, n + 1]` from int64 sizes."""
    log2 = torch.arange(FIRST_BLOCK_LOG2, FIRST_BLOCK_LOG2 + N_BLOCK_SIZES, device=sizes.device)[:, None]
    return _running_sum(-(-sizes >> log2))


def _schedule(block_offs: Tensor, ids: Tensor, length: int) -> Tensor:
    """`[block sizes, length]`: the blocks of slice after slice, the i-th slice being called `ids[i]`."""
    block_offs = block_offs.clamp(max=length).int()
    positions = torch.arange(length, dtype=torch.int32, device=ids.device).repeat(N_BLOCK_SIZES, 1)
    owners = torch.searchsorted(block_offs, positions, right=True) - 1
    names = pad(ids.int(), (0, 1), value=-1)[owners]
    return torch.where(names >= 0, ((positions - block_offs.gather(1, owners)) << 16) + names, -1)


def _pack(layout: PaddedLayout, sizes: Tensor, offs: Tensor, block_offs: Tensor, schedule: Tensor) -> Tensor:
    """Join the fields into their base. The schedule comes with its padding."""
    fields = zip((sizes, offs, block_offs), layout.regions, strict=False)
    rows = [pad(field.int(), (0, region.row_stride - region.shape[-1]), value=-1) for field, region in fields]
    return torch.cat([field.flatten() for field in (*rows, schedule)])


def make_metadata(slice_sizes: Tensor, n_total_rows: int) -> Tensor:
    """Return the metadata's base for `slice_sizes`, `[n]`."""
    n = slice_sizes.shape[0]
    layout = layout_for_rows(n, n_total_rows)
    offs = _running_sum(slice_sizes.long().clamp(0, n_total_rows)).clamp(max=n_total_rows)
    sizes = offs[1:] - offs[:-1]
    block_offs = _block_offs(sizes)
    schedule = _schedule(block_offs, torch.arange(n, device=sizes.device), layout.regions[3].row_stride)
    return _pack(layout, sizes, offs, block_offs, schedule)


def remap_metadata(sizes: Tensor, offs: Tensor, block_offs: Tensor, slice_map: Tensor, width: int) -> Tensor:
    """Return the base of the metadata with slice `i` renamed to `slice_map[i]`."""
    n = sizes.shape[0]
    layout = metadata_layout(n, width)
    ids = torch.arange(n + 1, device=sizes.device)
    targets = slice_map.long()
    targets = torch.where((targets >= 0) & (targets < n), targets, n)
    # `n` stands for no slice. Of several slices with one target the first is kept.
    sources = torch.full_like(ids, n).scatter_reduce(0, targets, ids[:-1], "amin").masked_fill(ids == n, n)
    kept = sources[targets] == ids[:-1]

    def moved(field: Tensor) -> Tensor:
        return torch.where(sources < n, field[..., sources], -1)

    # Remapping moves no rows, so the order of their offsets is the order of the schedule.
    order = offs[:-1].argsort(stable=True)
    starts = _block_offs(torch.where(kept, sizes.long().clamp(min=0), 0)[order]).clamp(max=width)
    schedule = _schedule(starts, targets[order], layout.regions[3].row_stride)
    count_at = torch.where(sources < n, ids + 1, 0).amax()
    new_block_offs = torch.where(ids == count_at, starts[:, -1:], moved(block_offs))
    return _pack(layout, moved(pad(sizes, (0, 1)))[:-1], moved(offs), new_block_offs, schedule)
