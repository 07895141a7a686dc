"""The expert layer as one operator, for the activations that the kernels know.

The backward pass keeps only the inputs and the pre-activation. It sorts the slots again, recomputes the activation,
and takes the gradient of the routing weights at the inner width, so the experts' outputs are never saved.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.dispatch import can_skip_operator, needs_grad
from .._core.gates import Gate
from .._core.torch_private import is_exporting
from ..weights import Projection, flatten_packing, rebuild
from .backend import backend_for
from .registration import define, fake_gradients, place_gradients

_N_DIFFERENTIABLE = 6


def _experts(
    x: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
    alpha: float,
    limit: float,
    save: bool,
    up_scales: Tensor | None = None,
    up_zero_points: Tensor | None = None,
    up_scheme: str = "dense",
    down_scales: Tensor | None = None,
    down_zero_points: Tensor | None = None,
    down_scheme: str = "dense",
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the pre-activation, which has no rows unless `save` asks for it."""
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme)
    gate = Gate(activation, alpha, limit)
    out, pre = backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, save, batch_invariant)
    return out, pre


def _experts_fake(x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    save, *packing = others[7:]
    n_rows = weights.shape[0] * weights.shape[1] if save else 0
    return x.new_empty(x.shape), x.new_empty((n_rows, rebuild(w_up, None, *packing[:3]).shape[2]))


def _experts_backward(
    grad: Tensor,
    x: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    pre: Tensor,
    activation: str,
    alpha: float,
    limit: float,
    needs: list[bool],
    up_scales: Tensor | None = None,
    up_zero_points: Tensor | None = None,
    up_scheme: str = "dense",
    down_scales: Tensor | None = None,
    down_zero_points: Tensor | None = None,
    down_scheme: str = "dense",
) -> list[Tensor]:
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme)
    gate = Gate(activation, alpha, limit)
    if grad.stride(1) != 1:  # as after `sum`; a matmul would load it element by element
        grad = grad.contiguous()
    layer = x, expert_ids, weights, up, down, expert_map
    gradients = backend_for(x).experts_backward(grad, *layer, pre.contiguous(), gate, tuple(needs))
    return [gradient for gradient in gradients if gradient is not None]


def _experts_backward_fake(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments[:_N_DIFFERENTIABLE], arguments[12])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.gate, ctx.schemes, ctx.n_inputs = inputs[8:11], (inputs[14], inputs[17]), len(inputs)
    packing = () if ctx.schemes == ("dense", "dense") else (*inputs[12:14], *inputs[15:17])
    ctx.save_for_backward(*inputs[:8], output[1], *packing)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, unused: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * ctx.n_inputs
    needs = list(ctx.needs_input_grad[:_N_DIFFERENTIABLE])
    saved = ctx.saved_tensors
    packing = saved[9:] and (*saved[9:11], ctx.schemes[0], *saved[11:], ctx.schemes[1])
    gradients = torch.ops.safe_ragged.experts_backward(grad, *saved[:9], *ctx.gate, needs, *packing)
    return place_gradients(gradients, needs, ctx.n_inputs)


define("experts", _experts, _experts_fake, _gradients, _save)
define("experts_backward", _experts_backward, _experts_backward_fake)


def fused_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    gate: Gate,
    batch_invariant: bool,
) -> Tensor:
    """`moe_experts` for checked arguments and a fused activation."""
    tensors = x, weights, up.values, down.values, up.bias, down.bias, expert_ids, expert_map
    is_direct = False
    packing: tuple[Any, ...] = ()
    if up.scales is not None or down.scales is not None or batch_invariant:
        is_direct = can_skip_operator(*tensors, up.scales, up.extra, down.scales, down.extra)
        packing = *flatten_packing(up), *flatten_packing(down), batch_invariant
    elif can_skip_operator(*tensors):
        return backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, False, False)[0]
    # A program is mostly exported for inference, though its parameters ask for gradients.
    save = needs_grad(*tensors) and not is_exporting()
    run = _experts if is_direct else torch.ops.safe_ragged.experts
    return run(*tensors, gate.kind, gate.alpha, gate.limit, save, *packing)[0]
