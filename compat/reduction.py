"""Upstream's `reduce` inside the opaque operator, with a gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safe_ragged._core.dispatch import needs_grad

from . import opaque
from .installation import Arguments, Installation

# Upstream's backward pass leaves the other options out of its result, or refuses them.
_DIFFERENTIABLE = ("x", "dim", "mask", "scale", "y_dtype", "unpadded_batch_size")


class _SumGradient(torch.autograd.Function):
    """Give `y`, which upstream has computed, the gradient of a masked and scaled sum of `x` over `dim`."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, dim: int, mask: Tensor | None, scale: Tensor | None, n_rows: Tensor | None
    ) -> Tensor:
        ctx.dim, ctx.shape, ctx.dtype = dim, x.shape, x.dtype
        ctx.save_for_backward(mask, scale, n_rows)
        return y.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mask, scale, n_rows = ctx.saved_tensors
        if n_rows is not None:
            grad = torch.where(torch.arange(grad.shape[0], device=grad.device)[:, None] < n_rows.reshape(()), grad, 0)
        grad = grad.float().unsqueeze(ctx.dim).expand(ctx.shape)
        if scale is not None:
            grad = grad * scale.float()
        if mask is not None:
            grad = torch.where(mask != 0, grad, 0)
        return None, grad.to(ctx.dtype), None, None, None, None


def traced_reduce(upstream: Installation, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
    """The sum, and its MX scales if it has any."""
    x, dim = arguments["x"], arguments["dim"]
    if x.dim() != 3:
        raise ValueError(f"x: expected 3 dimensions, got {list(x.shape)}")
    if not -3 <= dim < 3:
        raise ValueError(f"dim: expected a value from -3 to 2, got {dim}")
    if needs_grad(x):
        for name in arguments:
            if name not in _DIFFERENTIABLE:
                raise NotImplementedError(f"{name}: x requires a gradient, and reduce has none with this option")
        (total,) = opaque.call(upstream, "reduce", arguments | {"x": x.detach()})
        options = [arguments.get(name) for name in ("mask", "scale", "unpadded_batch_size")]
        return _SumGradient.apply(total, x, dim % 3, *options), None
    results = ([arguments["y"]] if "y" in arguments else []) + opaque.call(upstream, "reduce", arguments)
    return results[0], results[1] if len(results) == 2 else None
