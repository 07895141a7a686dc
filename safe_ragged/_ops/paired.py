"""The expert layer for inference, with the gate's matrices and the linear half's in tensors of their own."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.dispatch import can_skip_operator, needs_grad
from .._core.gates import Gate
from .._core.torch_private import hides_gradients
from ..weights import Projection, can_pair, rebuild
from . import flops
from .backend import backend_for
from .registration import define


def _paired_experts(
    x: Tensor, weights: Tensor, w_up: Tensor, w_linear: Tensor, w_down: Tensor,
    b_up: Tensor | None, b_linear: Tensor | None, b_down: Tensor | None, expert_ids: Tensor, expert_map: Tensor | None,
    up_scales: Tensor | None, linear_scales: Tensor | None, down_scales: Tensor | None,
    up_extra: Tensor | None, linear_extra: Tensor | None, down_extra: Tensor | None,
    up_scheme: str, down_scheme: str, activation: str, alpha: float, limit: float, offset: float,
) -> Tensor:  # fmt: skip
    gating = rebuild(w_up, b_up, up_scales, up_extra, up_scheme)
    linear = rebuild(w_linear, b_linear, linear_scales, linear_extra, up_scheme)
    if not can_pair(gating, linear):
        raise ValueError("w_linear: expected the shapes, strides and dtypes of w_up, in whole blocks of outputs")
    up, down = gating._replace(linear=linear), rebuild(w_down, b_down, down_scales, down_extra, down_scheme)
    gate = Gate(activation, alpha, limit, offset).in_halves()
    return backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, False, False)[0]


define("paired_experts", _paired_experts, lambda x: x.new_empty(x.shape), flops=flops.paired_experts)


def takes_pair(x: Tensor, weights: Tensor, gating: Projection, linear: Projection, down: Projection) -> bool:
    """The operator has no backward pass."""
    projections = gating, linear, down
    return (
        all([its.low_rank is None for its in projections])
        and not needs_grad(x, weights, *[tensor for its in projections for tensor in (its.values, its.bias)])
        and not hides_gradients()
        and can_pair(gating, linear)
    )


def paired_experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor, gating: Projection, linear: Projection, down: Projection,
    expert_map: Tensor | None, gate: Gate,
) -> Tensor:  # fmt: skip
    tensors = (
        x, weights, gating.values, linear.values, down.values, gating.bias, linear.bias, down.bias, expert_ids,
        expert_map, gating.scales, linear.scales, down.scales, gating.extra, linear.extra, down.extra,
    )  # fmt: skip
    options = gating.format.scheme, down.format.scheme, gate.kind, gate.alpha, gate.limit, gate.offset
    if can_skip_operator(*tensors):
        return _paired_experts(*tensors, *options)
    return torch.ops.safe_ragged.paired_experts(*tensors, *options)
