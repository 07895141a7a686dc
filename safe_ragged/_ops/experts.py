"""The expert layer as one operator, for the activations that the kernels know.

The backward pass keeps only the inputs and the pre-activation. It sorts the slots again and recomputes the activation,
so the experts' outputs are never saved.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.dispatch import can_skip_operator, needs_grad
from .._core.gates import Gate
from .._core.torch_private import is_exporting
from ..weights import Projection, check_packing, flatten_packing, rebuild
from . import flops
from .autograd import present
from .backend import backend_for
from .registration import define, define_backward

DIFFERENTIABLE = "x", "weights", "w_up", "w_down", "b_up", "b_down"


def _experts(
    x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None,
    expert_ids: Tensor, expert_map: Tensor | None,
    activation: str, alpha: float, limit: float,
    save: bool,
    up_scales: Tensor | None = None, up_zero_points: Tensor | None = None, up_scheme: str = "dense",
    down_scales: Tensor | None = None, down_zero_points: Tensor | None = None, down_scheme: str = "dense",
    batch_invariant: bool = False, offset: float = 1.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the output, and the pre-activation, which has no rows unless `save` asks for it."""
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme)
    gate = Gate(activation, alpha, limit, offset)
    out, pre = backend_for(x).experts(x, expert_ids, weights, up, down, expert_map, gate, save, batch_invariant)
    return out, pre


def experts_fake(
    x: Tensor, weights: Tensor, w_up: Tensor, up_scales: Tensor | None, up_zero_points: Tensor | None, up_scheme: str,
    save: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    width = rebuild(w_up, None, up_scales, up_zero_points, up_scheme).shape[2]
    return x.new_empty(x.shape), x.new_empty((weights.numel() if save else 0, width))


def _experts_backward(
    grad: Tensor,
    x: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None,
    expert_ids: Tensor, expert_map: Tensor | None, pre: Tensor,
    activation: str, alpha: float, limit: float,
    needs: list[bool],
    up_scales: Tensor | None = None, up_zero_points: Tensor | None = None, up_scheme: str = "dense",
    down_scales: Tensor | None = None, down_zero_points: Tensor | None = None, down_scheme: str = "dense",
    offset: float = 1.0,
) -> list[Tensor]:  # fmt: skip
    up = rebuild(w_up, b_up, up_scales, up_zero_points, up_scheme)
    down = rebuild(w_down, b_down, down_scales, down_zero_points, down_scheme)
    if grad.stride(1) != 1:  # as after `sum`; a matmul would load it element by element
        grad = grad.contiguous()
    layer, gate = (x, expert_ids, weights, up, down, expert_map), Gate(activation, alpha, limit, offset)
    return present(backend_for(x).experts_backward(grad, *layer, pre.contiguous(), gate, tuple(needs)))


_BACKWARD = define_backward("experts_backward", _experts_backward, DIFFERENTIABLE, flops=flops.experts_backward)
define("experts", _experts, experts_fake, flops=flops.experts, backward=_BACKWARD, outputs=("out", "pre"))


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
    is_plain = not (is_packed or batch_invariant) and gate.offset == 1
    trailing = () if is_plain else (*flatten_packing(up), *flatten_packing(down), batch_invariant, gate.offset)
    return torch.ops.safe_ragged.experts(*tensors, gate.kind, gate.alpha, gate.limit, must_save(*tensors), *trailing)[0]
