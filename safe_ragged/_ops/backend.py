"""What a back end offers, and which one serves a tensor."""

from __future__ import annotations

import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from .. import reference
from .._core.gates import Gate
from .._core.gradients import Gradients
from .._core.layouts import Groups, RoutingTensors
from ..weights import Projection


class Backend(Protocol):
    """The work of each operator, on checked arguments. Every result is a new tensor. `reference` has the shapes."""

    NAME: str

    def make_metadata(self, slice_sizes: Tensor, n_total_rows: int) -> Tensor: ...

    def remap_metadata(
        self, sizes: Tensor, offs: Tensor, block_offs: Tensor, slice_map: Tensor, width: int
    ) -> Tensor: ...

    def route(self, expert_ids: Tensor, n_experts: int, expert_map: Tensor | None) -> RoutingTensors: ...

    def topk(
        self,
        logits: Tensor,
        k: int,
        sigmoid: bool,
        normalize: bool,
        bias: Tensor | None,
        scale: float,
        groups: Groups | None,
        invariant: bool,
        in_float32: bool = False,
    ) -> tuple[Tensor, Tensor]: ...

    def topk_route(
        self,
        logits: Tensor,
        k: int,
        sigmoid: bool,
        normalize: bool,
        bias: Tensor | None,
        scale: float,
        groups: Groups | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]: ...

    def topk_backward(
        self, grad: Tensor, logits: Tensor, ids: Tensor, sigmoid: bool, normalize: bool, scale: float
    ) -> Tensor: ...

    def ragged_matmul(
        self, x: Tensor, projection: Projection, sizes: Tensor, offs: Tensor, gather: Tensor | None
    ) -> Tensor: ...

    def ragged_matmul_backward(
        self,
        grad: Tensor,
        x: Tensor,
        projection: Projection,
        sizes: Tensor,
        offs: Tensor,
        gather: Tensor | None,
        needs: tuple[bool, ...],
    ) -> Gradients: ...

    def invariant_linear(self, x: Tensor, projection: Projection) -> Tensor: ...

    def combine(self, rows: Tensor, row_indx: Tensor, weights: Tensor | None) -> Tensor: ...

    def spread(self, x: Tensor, gather: Tensor, scale: Tensor | None) -> Tensor: ...

    def sum_into_sources(self, rows: Tensor, gather: Tensor, n_sources: int) -> Tensor: ...

    def slot_dots(self, x: Tensor, table: Tensor, index: Tensor) -> Tensor: ...

    def experts(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        up: Projection,
        down: Projection,
        expert_map: Tensor | None,
        gate: Gate,
        save: bool,
        invariant: bool,
    ) -> tuple[Tensor, ...]: ...

    def experts_backward(
        self,
        grad: Tensor,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        up: Projection,
        down: Projection,
        expert_map: Tensor | None,
        pre: Tensor,
        gate: Gate,
        needs: tuple[bool, ...],
    ) -> Gradients: ...

    def sorted_experts(
        self, x: Tensor, counts: Tensor, up: Projection, down: Projection, gate: Gate, save: bool
    ) -> tuple[Tensor, Tensor]: ...

    def sorted_experts_backward(
        self,
        grad: Tensor,
        x: Tensor,
        counts: Tensor,
        up: Projection,
        down: Projection,
        pre: Tensor,
        gate: Gate,
        needs: tuple[bool, ...],
    ) -> Gradients: ...

    def warm_up(self, calls: Mapping[Callable[[int], object], Hashable], max_tokens: int) -> None:
        """Prepare for each call, which takes a token count, at all counts up to `max_tokens`."""


_forced = os.environ.get("SAFE_RAGGED_BACKEND") or None
if _forced not in (None, "triton", "torch"):
    raise ValueError(f"SAFE_RAGGED_BACKEND: expected 'triton' or 'torch', got {_forced!r}")


@functools.cache
def _kernels() -> Backend:
    """They are imported for the first tensor that needs them. Without a Triton that serves, it is `reference`."""
    try:
        import triton

        if tuple(int(part) for part in triton.__version__.split(".")[:2]) < (3, 6):
            raise ImportError(f"found Triton {triton.__version__}")
        from .. import kernels
    except (AttributeError, ImportError) as error:
        if _forced == "triton":
            raise ImportError(f"SAFE_RAGGED_BACKEND=triton needs Triton 3.6 or later: {error}") from error
        message = f"safe_ragged takes its slower PyTorch path, since its kernels need Triton 3.6 or later: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return reference
    # Triton's interpreter gives wrong products in bfloat16, so it runs our kernels only where they are forced.
    return reference if _forced is None and triton.knobs.runtime.interpret else kernels


if _forced == "triton":
    _kernels()


@functools.cache
def _runs_kernels(gpu: int) -> bool:
    """Triton needs compute capability 8.0. A fake tensor can name a GPU that is not there."""
    return bool(torch.version.hip) or gpu >= torch.cuda.device_count() or torch.cuda.get_device_capability(gpu)[0] >= 8


def backend_for(tensor: Tensor) -> Backend:
    """Return `kernels` or `reference`."""
    if _forced == "torch" or tensor.dtype == torch.float64:
        return reference
    if _forced == "triton":
        return reference if tensor.is_meta else _kernels()
    return _kernels() if tensor.is_cuda and _runs_kernels(tensor.device.index) else reference


def source_digest(root: Path) -> str:
    """A hash of the Python files in `root` and all its folders."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(root.rglob("*.py")))).hexdigest()[:16]


_DIGEST = source_digest(Path(__file__).parents[1])
_INTERPRETS = os.environ.get("TRITON_INTERPRET", "0")


def build_name() -> str:
    """Name this release and its choice of back end.

    PyTorch's cache on disk knows an inlined operator only by its arguments. Without this one, a graph would keep the
    kernels of another release or back end.
    """
    return f"{_forced or 'auto'}-{_INTERPRETS}-{_DIGEST}"
