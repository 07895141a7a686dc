"""The PyTorch back end, for any device."""

from collections.abc import Callable, Hashable, Mapping

from .fused import experts, experts_backward
from .matmul import invariant_linear, ragged_matmul, ragged_matmul_backward
from .metadata import make_metadata, remap_metadata
from .presorted import sorted_experts, sorted_experts_backward
from .routing import route, topk, topk_backward, topk_route
from .rows import combine, slot_dots, spread, sum_into_sources

NAME = "torch"

__all__ = [
    "NAME",
    "combine",
    "experts",
    "experts_backward",
    "invariant_linear",
    "make_metadata",
    "ragged_matmul",
    "ragged_matmul_backward",
    "remap_metadata",
    "route",
    "slot_dots",
    "sorted_experts",
    "sorted_experts_backward",
    "spread",
    "sum_into_sources",
    "topk",
    "topk_backward",
    "topk_route",
    "warm_up",
]


def warm_up(calls: Mapping[Callable[[int], object], Hashable], max_tokens: int) -> None:
    """PyTorch's own kernels come compiled."""
