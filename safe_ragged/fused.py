"""The expert layer as one operator, for the activations that the kernels know.

The backward pass keeps only the inputs and the pre-activation. It sorts the slots again, recomputes the activation,
and takes the gradient of the routing weights at the inner width, so the experts' outputs are never saved.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .backend import backend_for
from .dispatch import can_skip_operator, needs_grad
from .formats import Gate
from .operators import define, fake_gradients, place_gradients
from .torch_private import is_exporting
from .weights import Projection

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
) -> tuple[Tensor, Tensor]:
    """Return the output, and the pre-activation, which has no rows unless `save` asks for it."""
    up, down, gate = Projection(w_up, b_up), Projection(w_down, b_down), Gate(activation, alpha, limit)
    return backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, save)


def _experts_fake(x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    n_rows = weights.shape[0] * weights.shape[1] if others[-1] else 0
    return x.new_empty((x.shape[0], w_down.shape[2])), x.new_empty((n_rows, w_up.shape[2]))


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
) -> list[Tensor]:
    up, down, gate = Projection(w_up, b_up), Projection(w_down, b_down), Gate(activation, alpha, limit)
    if grad.stride(1) != 1:  # as after `sum`; a matmul would load it element by element
        grad = grad.contiguous()
    layer = x, expert_ids, weights, up, down, expert_map
    gradients = backend_for(x).experts_backward(grad, *layer, pre.contiguous(), gate, tuple(needs))
    return [gradient for gradient in gradients if gradient is not None]


def _experts_backward_fake(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments[:_N_DIFFERENTIABLE], arguments[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, activation, alpha, limit, _ = inputs
    ctx.gate, ctx.n_inputs = (activation, alpha, limit), len(inputs)
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, unused: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * ctx.n_inputs
    needs = list(ctx.needs_input_grad[:_N_DIFFERENTIABLE])
    gradients = torch.ops.safe_ragged.experts_backward(grad, *ctx.saved_tensors, *ctx.gate, needs)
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
) -> Tensor:
    """`moe_experts` for checked arguments and a fused activation."""
    tensors = x, weights, up.values, down.values, up.bias, down.bias, expert_ids, expert_map
    # A program is mostly exported for inference, though its parameters ask for gradients.
    save = needs_grad(*tensors) and not is_exporting()
    run = _experts if can_skip_operator(*tensors) else torch.ops.safe_ragged.experts
    return run(*tensors, gate.kind, gate.alpha, gate.limit, save)[0]
