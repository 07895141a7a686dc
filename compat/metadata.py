"""Ragged metadata from upstream in eager mode, and from our kernels everywhere else."""

from __future__ import annotations

import torch
from torch import Tensor

from safe_ragged import metadata as ours
from safe_ragged.metadata import RaggedTensorMetadata

from . import upstream


def make_obstacle(slice_sizes: Tensor, check: bool) -> str | None:
    """Why upstream cannot make the metadata for these arguments, or None if it can."""
    return "upstream has no check=True" if check else upstream.obstacle(upstream.MAKE, slice_sizes)


def make_ragged_tensor_metadata(slice_sizes: Tensor, n_total_rows: int, *, check: bool = False) -> RaggedTensorMetadata:
    """As `safe_ragged.make_ragged_tensor_metadata`, but by upstream's kernels where `status` says so.

    Those trust their input: a negative size, or a sum above `n_total_rows`, is safe only with `check=True`.
    """
    n_total_rows = ours.check_make_arguments(slice_sizes, n_total_rows)
    if make_obstacle(slice_sizes, check) is not None:
        return ours.make_ragged_tensor_metadata(slice_sizes, n_total_rows, check=check)
    made = upstream.found.functions[upstream.MAKE](slice_sizes.to(torch.int32).contiguous(), n_total_rows)
    return RaggedTensorMetadata(made.slice_sizes, made.slice_offs, made.block_offs_data, made.block_schedule_data)
