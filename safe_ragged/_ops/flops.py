"""What `FlopCounterMode` counts for the operators that multiply.

It counts matmuls only, as for PyTorch's own operators. Every row counts, a dropped slot's too, because the host does
not know the sizes of the slices.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.flop_counter import register_flop_formula

from .. import matmul, presorted
from .._core.gates import Gate
from . import adapted, experts, linear


def _counts(operator: Any, function: Callable[..., Any]) -> Callable[[Callable[..., int]], None]:
    """Register a formula, which gets the arguments of the operator's `function` by name, and its `result`."""
    names = list(inspect.signature(function).parameters)

    def register(formula: Callable[..., int]) -> None:
        @register_flop_formula(operator, get_raw=True)
        def count(*arguments: Any, out_val: Any, **named: Any) -> int:
            return formula(**dict(zip(names, arguments, strict=False)), **named, result=out_val)

    return register


@_counts(torch.ops.safe_ragged.ragged_matmul, matmul._ragged_matmul)
def _ragged_matmul(x: Tensor, result: Tensor, **others: Any) -> int:
    return 2 * result.numel() * x.shape[1]


@_counts(torch.ops.safe_ragged.ragged_matmul_backward, matmul._ragged_matmul_backward)
def _ragged_matmul_backward(grad: Tensor, x: Tensor, needs: list[bool], **others: Any) -> int:
    return 2 * grad.numel() * x.shape[1] * (needs[0] + needs[1])


@_counts(torch.ops.safe_ragged.invariant_linear, linear._invariant_linear)
def _invariant_linear(x: Tensor, result: Tensor, **others: Any) -> int:
    return 2 * result.numel() * x.shape[1]


def _products(n_rows: int, x: Tensor, pre: Tensor, activation: str) -> tuple[int, int]:
    """One product of all rows with `w_up`, and one with `w_down`."""
    up = 2 * n_rows * x.shape[1] * pre.shape[1]
    return up, up // Gate(activation).n_parts


def _backward(n_rows: int, x: Tensor, pre: Tensor, activation: str, needs: Sequence[bool]) -> int:
    need_x, need_weights, need_w_up, need_w_down, need_b_up = needs[:5]
    need_hidden = need_x or need_weights or need_w_up or need_b_up
    recomputes = statically_known_true(pre.shape[0] == 0) and (need_hidden or need_w_down)
    up, down = _products(n_rows, x, pre, activation)
    return up * (recomputes + need_x + need_w_up) + down * (need_hidden + need_w_down)


@_counts(torch.ops.safe_ragged.experts, experts._experts)
def _experts(x: Tensor, expert_ids: Tensor, activation: str, result: tuple[Tensor, Tensor], **others: Any) -> int:
    return sum(_products(expert_ids.numel(), x, result[1], activation))


@_counts(torch.ops.safe_ragged.experts_backward, experts._experts_backward)
def _experts_backward(
    x: Tensor, expert_ids: Tensor, pre: Tensor, activation: str, needs: list[bool], **others: Any
) -> int:
    return _backward(expert_ids.numel(), x, pre, activation, needs)


def _factor_products(n_rows: int, arguments: dict[str, Any]) -> list[int]:
    """One product of all rows with each of LoRA's four factors."""
    factors = [arguments[f"lora_{name}"] for name in ("up_a", "up_b", "down_a", "down_b")]
    return [0 if factor is None else 2 * n_rows * factor.shape[1] * factor.shape[2] for factor in factors]


@_counts(torch.ops.safe_ragged.adapted_experts, adapted._adapted_experts)
def _adapted_experts(x: Tensor, expert_ids: Tensor, activation: str, result: tuple[Tensor, ...], **others: Any) -> int:
    n_rows = expert_ids.numel()
    return sum(_products(n_rows, x, result[1], activation)) + sum(_factor_products(n_rows, others))


@_counts(torch.ops.safe_ragged.adapted_experts_backward, adapted._adapted_experts_backward)
def _adapted_experts_backward(
    x: Tensor, expert_ids: Tensor, pre: Tensor, activation: str, needs: list[bool], **others: Any
) -> int:
    n_rows, need_hidden = expert_ids.numel(), any(needs[i] for i in (0, 1, 2, 4, 6, 7))
    matrices = _backward(n_rows, x, pre, activation, (needs[0], need_hidden, *needs[2:]))
    # A factor takes one product for its own gradient, and one for that of the rows which went into it.
    passes_on = needs[0], needs[0] or needs[6], need_hidden, need_hidden or needs[8]
    counts = zip(_factor_products(n_rows, others), needs[6:], passes_on, strict=True)
    return matrices + sum(product * (need + passes) for product, need, passes in counts)


@_counts(torch.ops.safe_ragged.sorted_experts, presorted._sorted_experts)
def _sorted_experts(x: Tensor, activation: str, result: tuple[Tensor, Tensor], **others: Any) -> int:
    return sum(_products(x.shape[0], x, result[1], activation))


@_counts(torch.ops.safe_ragged.sorted_experts_backward, presorted._sorted_experts_backward)
def _sorted_experts_backward(x: Tensor, pre: Tensor, activation: str, needs: list[bool], **others: Any) -> int:
    return _backward(x.shape[0], x, pre, activation, (needs[0], False, *needs[1:]))
