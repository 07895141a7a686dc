"""LoRA in PyTorch, for a batch of rows. Factors are cast to the rows' dtype, with the scale in the first."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.rows import upcast
from ..weights import LowRank
from .matmul import Spans


def _shrink(rows: Tensor, factor: Tensor, scale: float) -> Tensor:
    return rows @ (upcast(factor) * scale).to(rows.dtype)


def add_update(total: Tensor, rows: Tensor, low_rank: LowRank | None, spans: Spans, batch: slice) -> Tensor:
    """Add the adapter's part to `total`, the product of `rows`. The rank-wide rows go to `low_rank.rows[batch]`."""
    if low_rank is not None:
        for expert, span in spans:
            narrow = _shrink(rows[span], low_rank.a[expert], low_rank.scale)
            total[span].addmm_(narrow, low_rank.b[expert].to(rows.dtype))
            if low_rank.rows is not None:
                low_rank.rows[batch][span] = narrow
    return total


def add_input_gradient(total: Tensor, grad: Tensor, low_rank: LowRank | None, spans: Spans) -> Tensor:
    """Add the adapter's part to `total`, the gradient of the rows."""
    transposed = low_rank and LowRank(low_rank.b.mT, low_rank.a.mT, low_rank.scale, None)
    return add_update(total, grad, transposed, spans, slice(None))


class FactorGradients:
    """The gradients of both factors, each if it is needed. An idle expert keeps zeros."""

    def __init__(self, low_rank: LowRank | None, need_a: bool, need_b: bool) -> None:
        self.low_rank = low_rank
        self.a = torch.zeros_like(low_rank.a) if low_rank and need_a else None
        self.b = torch.zeros_like(low_rank.b) if low_rank and need_b else None

    def fill(self, rows: Tensor, grad: Tensor, spans: Spans, batch: slice) -> None:
        """From the rows that went into `add_update`, and the gradient of its result."""
        if self.low_rank is None or self.low_rank.rows is None:
            return
        for expert, span in spans:
            if self.a is not None:
                self.a[expert] = rows[span].T @ _shrink(grad[span], self.low_rank.b[expert].T, self.low_rank.scale)
            if self.b is not None:
                self.b[expert] = self.low_rank.rows[batch][span].T @ grad[span]
