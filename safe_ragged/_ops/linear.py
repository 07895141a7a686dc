"""`batch_invariant` for the plain linear maps of `MoE`, whose matmul would order its sums by the token count."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.dispatch import autocast
from ..weights import Projection
from .backend import backend_for
from .registration import define


def _invariant_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return backend_for(x).invariant_linear(x.contiguous(), Projection(w.T[None], None if bias is None else bias[None]))


def _invariant_linear_fake(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], w.shape[0]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, w), needs = ctx.saved_tensors, ctx.needs_input_grad
    return grad @ w if needs[0] else None, grad.T @ x if needs[1] else None, grad.sum(0) if needs[2] else None


define("invariant_linear", _invariant_linear, _invariant_linear_fake, _gradients, _save)


def invariant_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` in the dtype of `x`, `[tokens, in]`, or in autocast's. Each row's bits depend on that row alone."""
    (x,) = autocast(x)
    return torch.ops.safe_ragged.invariant_linear(x, w.to(x.dtype), None if bias is None else bias.to(x.dtype))
