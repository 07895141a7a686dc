"""Registration of the opaque operators.

They choose kernels by the token count when they run, which keeps that choice out of a graph's guards. Each backward
pass is an operator too: Inductor's cache does not notice a change in a Python backward function, and so it holds
nothing but the call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _no_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("safe_ragged has no second derivatives: its backward passes are not differentiable")


def define(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = _no_second_derivative,
    setup_context: Callable[..., None] | None = None,
) -> None:
    """Register `function` as `torch.ops.safe_ragged.<name>`. Its signature becomes the schema, which never changes."""
    operator = torch.library.custom_op(f"safe_ragged::{name}", function, mutates_args=())
    operator.register_fake(fake)
    operator.register_autograd(backward, setup_context=setup_context)


def fake_gradients(inputs: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor]:
    """The outputs of a backward operator: weights, `[slices, in, out]`, keep their strides, and all else is dense."""
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need and tensor is not None]
    return [torch.empty_like(tensor) if tensor.dim() == 3 else tensor.new_empty(tensor.shape) for tensor in wanted]


def place_gradients(gradients: Sequence[Tensor], needs: Sequence[bool], n_inputs: int) -> tuple[Tensor | None, ...]:
    """Spread the outputs of a backward operator over the forward's inputs, of which the differentiable come first."""
    remaining = iter(gradients)
    return *(next(remaining) if need else None for need in needs), *[None] * (n_inputs - len(needs))
