"""Ragged metadata from upstream in eager mode, and from our kernels everywhere else."""

from __future__ import annotations

from torch import Tensor

from safe_ragged.metadata import RaggedTensorMetadata

from . import upstream
from .generations.ragged import make_metadata


def make_ragged_tensor_metadata(slice_sizes: Tensor, n_total_rows: int, *, check: bool = False) -> RaggedTensorMetadata:
    """As `safe_ragged.make_ragged_tensor_metadata`, but by upstream's kernels where `status` says so.

    Those trust their input: a negative size, or a sum above `n_total_rows`, is safe only with `check=True`.
    """
    return make_metadata(upstream.found, slice_sizes, n_total_rows, check)
