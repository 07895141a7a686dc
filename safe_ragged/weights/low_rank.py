"""Low-rank factors beside a projection's matrices."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .._core.checks import check_devices, check_size, check_tensor, floats_for


@dataclass(frozen=True, eq=False)
class LoRA:
    """An adapter that adds `scale * (rows @ a[e]) @ b[e]` to the product of expert `e`, and is never merged into it.

    The factors may have any strides, and any dtype that `x` could have. They are multiplied in the dtype of `x`.

    Attributes:
        a: `[experts, in, rank]`.
        b: `[experts, rank, out]`.
        scale: A finite number, such as `alpha / rank`.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


class LowRank(NamedTuple):
    """A checked `LoRA`, as a back end takes it."""

    a: Tensor
    b: Tensor
    scale: float
    rows: Tensor | None
    """In the backward pass, what the forward pass kept: `scale * rows @ a[e]`, `[rows, rank]`."""


def check_lora(name: str, lora: object, w_name: str, shape: tuple[int, ...], x: Tensor) -> LowRank:
    """Require an adapter for matrices of `shape`."""
    if not isinstance(lora, LoRA):
        raise TypeError(f"{name}: expected a LoRA or None, got {type(lora).__name__}")
    a_name, b_name = f"{name}.a", f"{name}.b"
    check_tensor(a_name, lora.a, ("experts", "in", "rank"), floats_for(x))
    check_tensor(b_name, lora.b, ("experts", "rank", "out"), floats_for(x))
    check_size(a_name, lora.a, 0, shape[0], f"the experts of {w_name}")
    check_size(a_name, lora.a, 1, shape[1], f"the input width of {w_name}")
    check_size(b_name, lora.b, 0, shape[0], f"the experts of {w_name}")
    check_size(b_name, lora.b, 1, lora.a.shape[2], f"the rank of {a_name}")
    check_size(b_name, lora.b, 2, shape[2], f"the output width of {w_name}")
    check_devices("x", x, **{a_name: lora.a, b_name: lora.b})
    if lora.a.shape[2] < 1:
        raise ValueError(f"{a_name}: expected a rank of at least 1, got shape {list(lora.a.shape)}")
    if isinstance(lora.scale, bool) or not isinstance(lora.scale, (float, int, numbers.Real)):
        raise TypeError(f"{name}.scale: expected a number, got {type(lora.scale).__name__}")
    if not -1e38 < lora.scale < 1e38:
        raise ValueError(f"{name}.scale: expected a finite number, got {lora.scale}")
    return LowRank(lora.a, lora.b, float(lora.scale), None)
