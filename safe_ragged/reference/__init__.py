"""The PyTorch path: the functions of `safe_ragged.kernels`, for any device."""

from .experts import (
    combine,
    gate_backward,
    gated_matmul,
    matmul,
    slice_sum,
    slot_dots,
    spread,
    spread_tokens,
    weight_grad,
)
from .metadata import make_metadata, remap_metadata
from .routing import route, topk, topk_backward, topk_route

NAME = "torch"

__all__ = [
    "NAME",
    "combine",
    "gate_backward",
    "gated_matmul",
    "make_metadata",
    "matmul",
    "remap_metadata",
    "route",
    "slice_sum",
    "slot_dots",
    "spread",
    "spread_tokens",
    "topk",
    "topk_backward",
    "topk_route",
    "weight_grad",
]
