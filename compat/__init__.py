"""Upstream's functions (`triton_kernels`) in a form that compiles whole. Importing this patches nothing."""

from safe_ragged.metadata import remap_ragged_tensor_metadata

from . import registration  # noqa: F401
from .metadata import make_ragged_tensor_metadata
from .patching import patch, unpatch
from .report import Status, status
from .routing import BitmatrixMetadata, SparseMatrix, topk
from .wrappers import matmul, reduce, swiglu

__all__ = [
    "BitmatrixMetadata",
    "SparseMatrix",
    "Status",
    "make_ragged_tensor_metadata",
    "matmul",
    "patch",
    "reduce",
    "remap_ragged_tensor_metadata",
    "status",
    "swiglu",
    "topk",
    "unpatch",
]
