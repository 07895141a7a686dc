"""The fused experts on sorted rows in PyTorch: the whole layer, with each row as a token of its own."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.gates import Gate
from .._core.gradients import Gradients
from .._core.layouts import layout_for_rows
from ..weights import Projection
from .fused import experts, experts_backward
from .metadata import make_metadata


def _slots(x: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Ids and weights, `[rows, 1]`. A row after the counts' sum gets an id past the end, which drops it."""
    offs = layout_for_rows(counts.shape[0], x.shape[0]).views(make_metadata(counts, x.shape[0]))[1]
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    return torch.searchsorted(offs[1:], rows, right=True), x.new_ones(rows.shape)


def sorted_experts(
    x: Tensor, counts: Tensor, up: Projection, down: Projection, gate: Gate, save: bool
) -> tuple[Tensor, Tensor]:
    """Return the output, `[rows, hidden]`, and the pre-activation, as `experts` does."""
    out, pre = experts(x, *_slots(x, counts), up, down, None, gate, save, False)
    return out, pre


def sorted_experts_backward(
    grad: Tensor,
    x: Tensor,
    counts: Tensor,
    up: Projection,
    down: Projection,
    pre: Tensor,
    gate: Gate,
    needs: tuple[bool, ...],
) -> Gradients:
    """Return the gradients of `x`, the matrices up and down, and their biases."""
    needs = needs[0], False, *needs[1:]
    d_x, _, *others = experts_backward(grad, x, *_slots(x, counts), up, down, None, pre, gate, needs)
    return d_x, *others
