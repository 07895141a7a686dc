"""The fused expert layer with LoRA, as one operator. It keeps the pre-activation and each adapter's rank-wide rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.dispatch import can_skip_operator, needs_grad
from .._core.gates import Gate
from .._core.torch_private import is_exporting
from ..weights import LowRank, Projection, flatten_packing, rebuild
from .backend import backend_for
from .registration import define, fake_gradients, place_gradients

_N_DIFFERENTIABLE, _N_TENSORS = 10, 16


def _projection(matrices: tuple[Any, ...], a: Any, b: Any, scale: float, rows: Tensor | None = None) -> Projection:
    return rebuild(*matrices)._replace(low_rank=None if a is None else LowRank(a, b, scale, rows))


def _adapted_experts(
    x: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    lora_up_a: Tensor | None,
    lora_up_b: Tensor | None,
    lora_down_a: Tensor | None,
    lora_down_b: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    up_scales: Tensor | None,
    up_zero_points: Tensor | None,
    down_scales: Tensor | None,
    down_zero_points: Tensor | None,
    up_scheme: str,
    down_scheme: str,
    lora_up_scale: float,
    lora_down_scale: float,
    activation: str,
    alpha: float,
    limit: float,
    batch_invariant: bool,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the output, the pre-activation, and the rows of both adapters. What is not to be saved is empty."""
    up = _projection((w_up, b_up, up_scales, up_zero_points, up_scheme), lora_up_a, lora_up_b, lora_up_scale)
    down = _projection(
        (w_down, b_down, down_scales, down_zero_points, down_scheme), lora_down_a, lora_down_b, lora_down_scale
    )
    gate = Gate(activation, alpha, limit)
    out, pre, *kept = backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, save, batch_invariant)
    up_rows, down_rows = (kept.pop(0) if save and a is not None else x.new_empty(0) for a in (lora_up_a, lora_down_a))
    return out, pre, up_rows, down_rows


def _adapted_experts_fake(x: Tensor, weights: Tensor, w_up: Tensor, *others: Any) -> tuple[Tensor, ...]:
    (up_a, down_a), packing, save = others[3:7:2], (*others[9:11], others[13]), others[-1]
    n_rows = weights.shape[0] * weights.shape[1] if save else 0
    kept = [x.new_empty((n_rows, a.shape[2]) if save and a is not None else 0) for a in (up_a, down_a)]
    return x.new_empty(x.shape), x.new_empty((n_rows, rebuild(w_up, None, *packing).shape[2])), *kept


def _adapted_experts_backward(
    grad: Tensor,
    x: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    lora_up_a: Tensor | None,
    lora_up_b: Tensor | None,
    lora_down_a: Tensor | None,
    lora_down_b: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    up_scales: Tensor | None,
    up_zero_points: Tensor | None,
    down_scales: Tensor | None,
    down_zero_points: Tensor | None,
    pre: Tensor,
    up_rows: Tensor,
    down_rows: Tensor,
    up_scheme: str,
    down_scheme: str,
    lora_up_scale: float,
    lora_down_scale: float,
    activation: str,
    alpha: float,
    limit: float,
    needs: list[bool],
) -> list[Tensor]:
    def layer(up_rows: Any, down_rows: Any) -> tuple[Tensor, Tensor, Tensor, Projection, Projection, Tensor | None]:
        up = (w_up, b_up, up_scales, up_zero_points, up_scheme), lora_up_a, lora_up_b, lora_up_scale
        down = (w_down, b_down, down_scales, down_zero_points, down_scheme), lora_down_a, lora_down_b, lora_down_scale
        return x, expert_ids, weights, _projection(*up, up_rows), _projection(*down, down_rows), expert_map

    backend, gate = backend_for(x), Gate(activation, alpha, limit)
    if up_rows.dim() == down_rows.dim() == 1:  # an exported program saves nothing
        _, pre, *kept = backend.experts(*layer(None, None), gate, True, False)
        up_rows, down_rows = kept[0], kept[-1]
    saved = layer(up_rows.contiguous(), down_rows.contiguous())
    gradients = backend.experts_backward(grad.contiguous(), *saved, pre.contiguous(), gate, tuple(needs))
    return [gradient for gradient in gradients if gradient is not None]


def _adapted_experts_backward_fake(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments[:_N_DIFFERENTIABLE], arguments[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options, ctx.n_inputs = inputs[_N_TENSORS:-2], len(inputs)
    ctx.save_for_backward(*inputs[:_N_TENSORS], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * ctx.n_inputs
    needs = list(ctx.needs_input_grad[:_N_DIFFERENTIABLE])
    gradients = torch.ops.safe_ragged.adapted_experts_backward(grad, *ctx.saved_tensors, *ctx.options, needs)
    return place_gradients(gradients, needs, ctx.n_inputs)


define("adapted_experts", _adapted_experts, _adapted_experts_fake, _gradients, _save)
define("adapted_experts_backward", _adapted_experts_backward, _adapted_experts_backward_fake)


def adapted_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    gate: Gate,
    batch_invariant: bool,
) -> Tensor:
    """`fused_experts` where a projection has low-rank factors."""
    up_a, up_b, up_scale, _ = (None, None, 0.0, None) if up.low_rank is None else up.low_rank
    down_a, down_b, down_scale, _ = (None, None, 0.0, None) if down.low_rank is None else down.low_rank
    (*up_packing, up_scheme), (*down_packing, down_scheme) = flatten_packing(up), flatten_packing(down)
    differentiable = x, weights, up.values, down.values, up.bias, down.bias, up_a, up_b, down_a, down_b
    tensors = *differentiable, expert_ids, expert_map, *up_packing, *down_packing
    save = needs_grad(*differentiable) and not is_exporting()
    run: Any = _adapted_experts if can_skip_operator(*tensors) else torch.ops.safe_ragged.adapted_experts
    options = up_scheme, down_scheme, up_scale, down_scale, gate.kind, gate.alpha, gate.limit, batch_invariant, save
    return run(*tensors, *options)[0]
