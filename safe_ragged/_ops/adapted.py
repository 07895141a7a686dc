"""The expert layer with LoRA, as one operator. Beside what `experts` keeps, it keeps each adapter's rank-wide rows."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.dispatch import can_skip_operator
from .._core.gates import Gate
from ..weights import LowRank, Projection, check_packing, rebuild
from . import flops
from .autograd import present
from .backend import backend_for
from .experts import DIFFERENTIABLE, experts_fake, must_save
from .registration import define, define_backward


def _low_rank(a: Tensor | None, b: Tensor | None, scale: float, rows: Tensor | None = None) -> LowRank | None:
    return None if a is None or b is None else LowRank(a, b, scale, None if rows is None else rows.contiguous())


def _adapted_experts(
    x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None,
    lora_up_a: Tensor | None, lora_up_b: Tensor | None, lora_down_a: Tensor | None, lora_down_b: Tensor | None,
    expert_ids: Tensor, expert_map: Tensor | None,
    up_scales: Tensor | None, up_zero_points: Tensor | None,
    down_scales: Tensor | None, down_zero_points: Tensor | None,
    up_scheme: str, down_scheme: str, lora_up_scale: float, lora_down_scale: float,
    activation: str, alpha: float, limit: float,
    batch_invariant: bool, save: bool, offset: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the output, the pre-activation, and the rows of both adapters. What is not to be saved is empty."""
    lora_up = _low_rank(lora_up_a, lora_up_b, lora_up_scale)
    lora_down = _low_rank(lora_down_a, lora_down_b, lora_down_scale)
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme, lora_up)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme, lora_down)
    gate = Gate(activation, alpha, limit, offset)
    out, pre, *kept = backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, save, batch_invariant)
    return out, pre, kept[0] if save and lora_up else x.new_empty(0), kept[-1] if save and lora_down else x.new_empty(0)


def _adapted_experts_fake(
    x: Tensor, weights: Tensor, w_up: Tensor, up_scales: Tensor | None, up_zero_points: Tensor | None, up_scheme: str,
    save: bool, lora_up_a: Tensor | None, lora_down_a: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    out, pre = experts_fake(x, weights, w_up, up_scales, up_zero_points, up_scheme, save)
    shapes = [(pre.shape[0], a.shape[2]) if save and a is not None else (0,) for a in (lora_up_a, lora_down_a)]
    return out, pre, *map(x.new_empty, shapes)


def _adapted_experts_backward(
    grad: Tensor,
    x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None,
    lora_up_a: Tensor | None, lora_up_b: Tensor | None, lora_down_a: Tensor | None, lora_down_b: Tensor | None,
    expert_ids: Tensor, expert_map: Tensor | None,
    up_scales: Tensor | None, up_zero_points: Tensor | None,
    down_scales: Tensor | None, down_zero_points: Tensor | None,
    pre: Tensor, up_rows: Tensor, down_rows: Tensor,
    up_scheme: str, down_scheme: str, lora_up_scale: float, lora_down_scale: float,
    activation: str, alpha: float, limit: float,
    needs: list[bool], offset: float = 1.0,
) -> list[Tensor]:  # fmt: skip
    if up_rows.dim() == down_rows.dim() == 1:  # an exported program saves nothing
        _, pre, up_rows, down_rows = _adapted_experts(
            x, weights, w_up, w_down, b_up, b_down, lora_up_a, lora_up_b, lora_down_a, lora_down_b, expert_ids,
            expert_map, up_scales, up_zero_points, down_scales, down_zero_points, up_scheme, down_scheme,
            lora_up_scale, lora_down_scale, activation, alpha, limit, batch_invariant=False, save=True, offset=offset,
        )  # fmt: skip
    lora_up = _low_rank(lora_up_a, lora_up_b, lora_up_scale, up_rows)
    lora_down = _low_rank(lora_down_a, lora_down_b, lora_down_scale, down_rows)
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme, lora_up)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme, lora_down)
    layer, gate = (x, expert_ids, weights, up, down, expert_map), Gate(activation, alpha, limit, offset)
    return present(backend_for(x).experts_backward(grad.contiguous(), *layer, pre.contiguous(), gate, tuple(needs)))


_BACKWARD = define_backward(
    "adapted_experts_backward", _adapted_experts_backward,
    (*DIFFERENTIABLE, "lora_up_a", "lora_up_b", "lora_down_a", "lora_down_b"), flops=flops.experts_backward,
)  # fmt: skip
define(
    "adapted_experts", _adapted_experts, _adapted_experts_fake, flops=flops.experts, backward=_BACKWARD,
    outputs=("out", "pre", "up_rows", "down_rows"),
)  # fmt: skip


def adapted_experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor, up: Projection, down: Projection, expert_map: Tensor | None,
    gate: Gate, batch_invariant: bool,
) -> Tensor:  # fmt: skip
    """`experts` where a projection has low-rank factors."""
    up_a, up_b, up_scale, _ = (None, None, 0.0, None) if up.low_rank is None else up.low_rank
    down_a, down_b, down_scale, _ = (None, None, 0.0, None) if down.low_rank is None else down.low_rank
    differentiable = x, weights, up.values, down.values, up.bias, down.bias, up_a, up_b, down_a, down_b
    tensors = *differentiable, expert_ids, expert_map, up.scales, up.extra, down.scales, down.extra
    if can_skip_operator(*tensors):
        check_packing(up)
        check_packing(down)
        return backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, False, batch_invariant)[0]
    options = up.format.scheme, down.format.scheme, up_scale, down_scale, gate.kind, gate.alpha, gate.limit
    save = must_save(*differentiable)
    return torch.ops.safe_ragged.adapted_experts(*tensors, *options, batch_invariant, save, gate.offset)[0]
