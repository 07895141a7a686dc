"""The expert layer as one operator, for the activations that the kernels know, and as another with LoRA.

The backward pass keeps only the inputs, the pre-activation, and each adapter's rank-wide rows. It sorts the slots
again and recomputes the activation, so the experts' outputs are never saved.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.dispatch import can_skip_operator, needs_grad
from .._core.gates import Gate
from .._core.torch_private import is_exporting
from ..weights import LowRank, Projection, check_packing, flatten_packing, rebuild
from . import flops
from .backend import backend_for
from .registration import define, define_backward


def _low_rank(a: Tensor | None, b: Tensor | None, scale: float, rows: Tensor | None = None) -> LowRank | None:
    return None if a is None or b is None else LowRank(a, b, scale, None if rows is None else rows.contiguous())


def _experts(
    x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None,
    expert_ids: Tensor, expert_map: Tensor | None,
    activation: str, alpha: float, limit: float,
    save: bool,
    up_scales: Tensor | None = None, up_zero_points: Tensor | None = None, up_scheme: str = "dense",
    down_scales: Tensor | None = None, down_zero_points: Tensor | None = None, down_scheme: str = "dense",
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the output, and the pre-activation, which has no rows unless `save` asks for it."""
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme)
    gate = Gate(activation, alpha, limit)
    out, pre = backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, save, batch_invariant)
    return out, pre


def _adapted_experts(
    x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None,
    lora_up_a: Tensor | None, lora_up_b: Tensor | None, lora_down_a: Tensor | None, lora_down_b: Tensor | None,
    expert_ids: Tensor, expert_map: Tensor | None,
    up_scales: Tensor | None, up_zero_points: Tensor | None,
    down_scales: Tensor | None, down_zero_points: Tensor | None,
    up_scheme: str, down_scheme: str, lora_up_scale: float, lora_down_scale: float,
    activation: str, alpha: float, limit: float,
    batch_invariant: bool, save: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """As `_experts`, and then the rank-wide rows of both adapters. Those that are not saved are `[0]`."""
    lora_up = _low_rank(lora_up_a, lora_up_b, lora_up_scale)
    lora_down = _low_rank(lora_down_a, lora_down_b, lora_down_scale)
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme, lora_up)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme, lora_down)
    gate = Gate(activation, alpha, limit)
    out, pre, *kept = backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, save, batch_invariant)
    return out, pre, kept[0] if save and lora_up else x.new_empty(0), kept[-1] if save and lora_down else x.new_empty(0)


def _experts_fake(
    x: Tensor, weights: Tensor, w_up: Tensor, up_scales: Tensor | None, up_zero_points: Tensor | None, up_scheme: str,
    save: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    width = rebuild(w_up, None, up_scales, up_zero_points, up_scheme).shape[2]
    return x.new_empty(x.shape), x.new_empty((weights.numel() if save else 0, width))


def _adapted_experts_fake(
    x: Tensor, weights: Tensor, w_up: Tensor, up_scales: Tensor | None, up_zero_points: Tensor | None, up_scheme: str,
    save: bool, lora_up_a: Tensor | None, lora_down_a: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    out, pre = _experts_fake(x, weights, w_up, up_scales, up_zero_points, up_scheme, save)
    shapes = [(pre.shape[0], a.shape[2]) if save and a is not None else (0,) for a in (lora_up_a, lora_down_a)]
    return out, pre, *map(x.new_empty, shapes)


def _experts_backward(
    grad: Tensor, needs: list[bool],
    x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None,
    expert_ids: Tensor, expert_map: Tensor | None, pre: Tensor,
    activation: str, alpha: float, limit: float,
    up_scales: Tensor | None = None, up_zero_points: Tensor | None = None, up_scheme: str = "dense",
    down_scales: Tensor | None = None, down_zero_points: Tensor | None = None, down_scheme: str = "dense",
    lora_up_a: Tensor | None = None, lora_up_b: Tensor | None = None, lora_up_scale: float = 0.0,
    lora_down_a: Tensor | None = None, lora_down_b: Tensor | None = None, lora_down_scale: float = 0.0,
    up_rows: Tensor | None = None, down_rows: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    backend, gate, lora_up, lora_down = backend_for(x), Gate(activation, alpha, limit), None, None
    if up_rows is not None and down_rows is not None:
        if up_rows.dim() == down_rows.dim() == 1:  # an exported program saves nothing
            _, pre, up_rows, down_rows = _adapted_experts(
                x, weights, w_up, w_down, b_up, b_down, lora_up_a, lora_up_b, lora_down_a, lora_down_b, expert_ids,
                expert_map, up_scales, up_zero_points, down_scales, down_zero_points, up_scheme, down_scheme,
                lora_up_scale, lora_down_scale, activation, alpha, limit, batch_invariant=False, save=True,
            )  # fmt: skip
        lora_up = _low_rank(lora_up_a, lora_up_b, lora_up_scale, up_rows)
        lora_down = _low_rank(lora_down_a, lora_down_b, lora_down_scale, down_rows)
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme, lora_up)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme, lora_down)
    if up_rows is not None or grad.stride(1) != 1:  # as after `sum`; a matmul would load it element by element
        grad = grad.contiguous()
    layer = x, expert_ids, weights, up, down, expert_map
    gradients = backend.experts_backward(grad, *layer, pre.contiguous(), gate, tuple(needs))
    return [gradient for gradient in gradients if gradient is not None]


_BACKWARD = define_backward(
    "experts_backward",
    _experts_backward,
    ("x", "weights", "w_up", "w_down", "b_up", "b_down", "lora_up_a", "lora_up_b", "lora_down_a", "lora_down_b"),
    flops=flops.experts_backward,
)
define("experts", _experts, _experts_fake, flops=flops.experts, backward=_BACKWARD, outputs=("out", "pre"))
define(
    "adapted_experts", _adapted_experts, _adapted_experts_fake, flops=flops.experts, backward=_BACKWARD,
    outputs=("out", "pre", "up_rows", "down_rows"),
)  # fmt: skip


def must_save(*differentiable: Tensor | None) -> bool:
    """A program is mostly exported for inference, though its parameters ask for gradients. So it recomputes."""
    return needs_grad(*differentiable) and not is_exporting()


def experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor, up: Projection, down: Projection, expert_map: Tensor | None,
    gate: Gate, batch_invariant: bool,
) -> Tensor:  # fmt: skip
    """`moe_experts` with a fused activation."""
    tensors = x, weights, up.values, down.values, up.bias, down.bias, expert_ids, expert_map
    is_packed = up.scales is not None or down.scales is not None
    if can_skip_operator(*((*tensors, up.scales, up.extra, down.scales, down.extra) if is_packed else tensors)):
        if is_packed:
            check_packing(up)
            check_packing(down)
        return backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, False, batch_invariant)[0]
    trailing = (*flatten_packing(up), *flatten_packing(down), batch_invariant) if is_packed or batch_invariant else ()
    return torch.ops.safe_ragged.experts(*tensors, gate.kind, gate.alpha, gate.limit, must_save(*tensors), *trailing)[0]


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
    return torch.ops.safe_ragged.adapted_experts(*tensors, *options, batch_invariant, must_save(*differentiable))[0]
