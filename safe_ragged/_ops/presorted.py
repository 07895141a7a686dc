"""The fused experts on rows that a model has sorted itself. The backward pass keeps what that of `experts` does."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.dispatch import can_skip_operator
from .._core.gates import Gate
from ..weights import Projection, check_packing, flatten_packing, rebuild
from . import flops
from .autograd import present
from .backend import backend_for
from .experts import must_save
from .registration import define, define_backward


def _sorted_experts(
    x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None, counts: Tensor,
    activation: str, alpha: float, limit: float,
    save: bool,
    up_scales: Tensor | None = None, up_zero_points: Tensor | None = None, up_scheme: str = "dense",
    down_scales: Tensor | None = None, down_zero_points: Tensor | None = None, down_scheme: str = "dense",
    offset: float = 1.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the output, and the pre-activation, which has no rows unless `save` asks for it."""
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme)
    return backend_for(x).sorted_experts(x, counts, up, down, Gate(activation, alpha, limit, offset), save)


def _sorted_experts_fake(
    x: Tensor, w_up: Tensor, up_scales: Tensor | None, up_zero_points: Tensor | None, up_scheme: str, save: bool
) -> tuple[Tensor, Tensor]:
    width = rebuild(w_up, None, up_scales, up_zero_points, up_scheme).shape[2]
    return x.new_empty(x.shape), x.new_empty((x.shape[0] if save else 0, width))


def _sorted_experts_backward(
    grad: Tensor,
    x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None, counts: Tensor, pre: Tensor,
    activation: str, alpha: float, limit: float,
    needs: list[bool],
    up_scales: Tensor | None = None, up_zero_points: Tensor | None = None, up_scheme: str = "dense",
    down_scales: Tensor | None = None, down_zero_points: Tensor | None = None, down_scheme: str = "dense",
    offset: float = 1.0,
) -> list[Tensor]:  # fmt: skip
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme)
    gate = Gate(activation, alpha, limit, offset)
    arguments = grad.contiguous(), x.contiguous(), counts, up, down, pre.contiguous(), gate, tuple(needs)
    return present(backend_for(x).sorted_experts_backward(*arguments))


_BACKWARD = define_backward(
    "sorted_experts_backward", _sorted_experts_backward, ("x", "w_up", "w_down", "b_up", "b_down"),
    flops=flops.sorted_experts_backward,
)  # fmt: skip
define(
    "sorted_experts", _sorted_experts, _sorted_experts_fake, flops=flops.sorted_experts, backward=_BACKWARD,
    outputs=("out", "pre"),
)  # fmt: skip


def sorted_experts(x: Tensor, counts: Tensor, up: Projection, down: Projection, gate: Gate) -> Tensor:
    tensors = x, up.values, down.values, up.bias, down.bias, counts
    is_packed = up.scales is not None or down.scales is not None
    if can_skip_operator(*((*tensors, up.scales, up.extra, down.scales, down.extra) if is_packed else tensors)):
        if is_packed:
            check_packing(up)
            check_packing(down)
        return backend_for(x).sorted_experts(x, counts, up, down, gate, False)[0]
    trailing = (*flatten_packing(up), *flatten_packing(down), gate.offset) if is_packed or gate.offset != 1 else ()
    options = gate.kind, gate.alpha, gate.limit, must_save(*tensors)
    return torch.ops.safe_ragged.sorted_experts(*tensors, *options, *trailing)[0]
