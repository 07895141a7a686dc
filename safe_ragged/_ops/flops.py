"""What `FlopCounterMode` counts for the operators that multiply.

It counts matmuls only, as for PyTorch's own operators. Every row counts, a dropped slot's too, because the host does
not know the sizes of the slices.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._core.gates import Gate
from .._core.gradients import Needs


def matmul(x: Tensor, out_val: Tensor) -> int:
    return 2 * out_val.numel() * x.shape[1]


def matmul_backward(grad: Tensor, needs: list[bool], x: Tensor) -> int:
    need_x, need_w, _ = needs
    return matmul(x, grad) * (need_x + need_w)


class _Products(NamedTuple):
    """One product of all rows with each of the layer's matrices, and with each of LoRA's factors."""

    up: int
    down: int
    up_a: int = 0
    up_b: int = 0
    down_a: int = 0
    down_b: int = 0


def _products(n_rows: int, x: Tensor, pre: Tensor, activation: str, *factors: Tensor | None) -> _Products:
    up = 2 * n_rows * x.shape[1] * pre.shape[1]
    low_rank = [0 if factor is None else 2 * n_rows * factor.shape[1] * factor.shape[2] for factor in factors]
    return _Products(up, up // Gate(activation).n_parts, *low_rank)


def _backward(products: _Products, pre: Tensor, needs: Needs) -> int:
    """A matrix or a factor takes one product for its own gradient, and one for that of the rows which went into it."""
    need_hidden = needs.pre or needs.weights
    total = (
        products.up * (needs.w_up + needs.x)
        + products.up_a * (needs.up_a + needs.x)
        + products.up_b * (needs.up_b + (needs.x or needs.up_a))
        + products.down * (needs.w_down + need_hidden)
        + products.down_a * (needs.down_a + need_hidden)
        + products.down_b * (needs.down_b + (need_hidden or needs.down_a))
    )
    if not statically_known_true(pre.shape[0] == 0):
        return total
    # Nothing was saved. With LoRA the whole forward pass runs again, and else at most the projection up.
    has_lora = not statically_known_true(products.up_a + products.down_a == 0)
    return total + (sum(products) if has_lora else products.up * (needs.pre or needs.weights or needs.w_down))


def experts(
    x: Tensor, expert_ids: Tensor, activation: str, out_val: tuple[Tensor, ...],
    lora_up_a: Tensor | None = None, lora_up_b: Tensor | None = None,
    lora_down_a: Tensor | None = None, lora_down_b: Tensor | None = None,
) -> int:  # fmt: skip
    _, pre, *_ = out_val
    return sum(_products(expert_ids.numel(), x, pre, activation, lora_up_a, lora_up_b, lora_down_a, lora_down_b))


def experts_backward(
    needs: list[bool], x: Tensor, expert_ids: Tensor, pre: Tensor, activation: str,
    lora_up_a: Tensor | None = None, lora_up_b: Tensor | None = None,
    lora_down_a: Tensor | None = None, lora_down_b: Tensor | None = None,
) -> int:  # fmt: skip
    products = _products(expert_ids.numel(), x, pre, activation, lora_up_a, lora_up_b, lora_down_a, lora_down_b)
    return _backward(products, pre, Needs(*needs))


def paired_experts(x: Tensor, expert_ids: Tensor, w_up: Tensor, up_scales: Tensor | None) -> int:
    return 6 * expert_ids.numel() * x.shape[1] * w_up.shape[2 if up_scales is None else 1]


def sorted_experts(x: Tensor, activation: str, out_val: tuple[Tensor, Tensor]) -> int:
    _, pre = out_val
    return sum(_products(x.shape[0], x, pre, activation))


def sorted_experts_backward(needs: list[bool], x: Tensor, pre: Tensor, activation: str) -> int:
    need_x, *parameters = needs
    return _backward(_products(x.shape[0], x, pre, activation), pre, Needs(need_x, False, *parameters))
