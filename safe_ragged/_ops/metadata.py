"""The metadata's operators, whose `build` is only a cache key.

Unlike the others they are `triton_op`s: a compiler sees their kernels, and AOTInductor builds them into its package.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.checks import check_count, check_memory
from .._core.dispatch import PLAIN_TYPES
from .._core.layouts import layout_for_rows, metadata_layout
from .._core.limits import MAX_ROWS
from .backend import backend_for


def _check_memory(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if type(tensor) in PLAIN_TYPES:  # a compiler runs these operators on fake tensors
            check_memory(name, tensor)


@torch.library.triton_op("safe_ragged::make_metadata", mutates_args=())
def _make_op(slice_sizes: Tensor, n_total_rows: int, build: str) -> Tensor:
    if type(n_total_rows) is int:  # an exported program has no guard for the limit
        check_count("n_total_rows", n_total_rows, 0, MAX_ROWS)
    _check_memory(slice_sizes=slice_sizes)
    return backend_for(slice_sizes).make_metadata(slice_sizes, n_total_rows)


@_make_op.register_fake
def _(slice_sizes: Tensor, n_total_rows: int, build: str) -> Tensor:
    return layout_for_rows(slice_sizes.shape[0], n_total_rows).empty(dtype=torch.int32, device=slice_sizes.device)


@torch.library.triton_op("safe_ragged::remap_metadata", mutates_args=())
def _remap_op(
    slice_sizes: Tensor, slice_offs: Tensor, block_offs: Tensor, slice_map: Tensor, width: int, build: str
) -> Tensor:
    _check_memory(slice_sizes=slice_sizes, slice_offs=slice_offs, block_offs_data=block_offs, slice_map=slice_map)
    return backend_for(slice_sizes).remap_metadata(slice_sizes, slice_offs, block_offs, slice_map, width)


@_remap_op.register_fake
def _(slice_sizes: Tensor, slice_offs: Tensor, block_offs: Tensor, slice_map: Tensor, width: int, build: str) -> Tensor:
    return metadata_layout(slice_sizes.shape[0], width).empty(dtype=torch.int32, device=slice_sizes.device)
