"""LoRA in PyTorch, for the rows of one expert. Factors are cast to the rows' dtype, with the scale in the first."""

from __future__ import annotations

import torch
from torch import Tensor

from ..weights import LowRank
from .rows import wide


def _shrink(rows: Tensor, factor: Tensor, scale: float) -> Tensor:
    return rows @ (wide(factor) * scale).to(rows.dtype)


def add_update(total: Tensor, rows: Tensor, low_rank: LowRank | None, expert: int, span: slice) -> Tensor:
    """Add the adapter's part to `total`, the product of `rows`. The rank-wide rows go to `span` of `low_rank.rows`."""
    if low_rank is None:
        return total
    narrow = _shrink(rows, low_rank.a[expert], low_rank.scale)
    if low_rank.rows is not None:
        low_rank.rows[span] = narrow
    return total.addmm_(narrow, low_rank.b[expert].to(rows.dtype))


def add_input_gradient(total: Tensor, grad: Tensor, low_rank: LowRank | None, expert: int) -> Tensor:
    """Add the adapter's part to `total`, the gradient of the rows."""
    if low_rank is None:
        return total
    return total.addmm_(_shrink(grad, low_rank.b[expert].T, low_rank.scale), low_rank.a[expert].T.to(grad.dtype))


class FactorGradients:
    """The gradients of both factors, each if it is needed. An idle expert keeps zeros."""

    def __init__(self, low_rank: LowRank | None, needs: tuple[bool, ...]) -> None:
        self.low_rank = low_rank
        self.a = torch.zeros_like(low_rank.a) if low_rank and needs[0] else None
        self.b = torch.zeros_like(low_rank.b) if low_rank and needs[1] else None

    def fill(self, expert: int, span: slice, rows: Tensor, grad: Tensor) -> None:
        """From the rows that went into `add_update`, and the gradient of its result."""
        if self.low_rank is None or self.low_rank.rows is None:
            return
        if self.a is not None:
            self.a[expert] = rows.T @ _shrink(grad, self.low_rank.b[expert].T, self.low_rank.scale)
        if self.b is not None:
            self.b[expert] = self.low_rank.rows[span].T @ grad
