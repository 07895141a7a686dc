"""Steps on rows in plain PyTorch, which a compiler sees."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false


def upcast(tensor: Tensor) -> Tensor:
    """In float32, unless it is float64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def fill_unused(rows: Tensor, is_kept: Tensor) -> Tensor:
    """Give a caller's function ordinary values in the rows where `is_kept`, `[rows, 1]`, is false.

    Their gradient is 0, but on a row of zeros a norm's derivative is NaN, and would reach the function's parameters.
    """
    ramp = 0.25 + torch.arange(rows.shape[1], device=rows.device) % 7 / 14  # if the first row is not kept
    # Inductor in PyTorch 2.11 cannot slice a length that depends on data.
    first = slice(1) if guard_or_false(rows.shape[0] > 0) else torch.zeros_like(is_kept[:, 0], dtype=torch.int64)
    return torch.where(is_kept, rows, torch.where(is_kept[first], rows.detach()[first], ramp.type_as(rows)))
