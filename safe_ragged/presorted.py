"""The experts on rows that a model has sorted itself. With a fused activation they are one operator, as in `fused`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._core.checks import INTEGERS, check_count, check_devices, check_size, check_tensor
from ._core.dispatch import can_skip_operator, needs_grad
from ._core.gates import Gate
from ._core.limits import MAX_SLOTS
from ._core.torch_private import is_exporting
from ._ops.backend import backend_for
from ._ops.registration import define, fake_gradients, place_gradients
from .activations import Activation
from .metadata import make_ragged_tensor_metadata
from .moe import Bias, Matrices, Up, check_experts, unfused_experts
from .weights import Projection

_N_DIFFERENTIABLE = 5


def _sorted_experts(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    counts: Tensor,
    activation: str,
    alpha: float,
    limit: float,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the pre-activation, which has no rows unless `save` asks for it."""
    up, down, gate = Projection(w_up, b_up), Projection(w_down, b_down), Gate(activation, alpha, limit)
    return backend_for(x).sorted_experts(x, counts, up, down, gate, save)


def _sorted_experts_fake(x: Tensor, w_up: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((x.shape[0] if others[7] else 0, w_up.shape[2]))


def _sorted_experts_backward(
    grad: Tensor,
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    counts: Tensor,
    pre: Tensor,
    activation: str,
    alpha: float,
    limit: float,
    needs: list[bool],
) -> list[Tensor]:
    up, down, gate = Projection(w_up, b_up), Projection(w_down, b_down), Gate(activation, alpha, limit)
    arguments = grad.contiguous(), x.contiguous(), counts, up, down, pre.contiguous(), gate, tuple(needs)
    return [gradient for gradient in backend_for(x).sorted_experts_backward(*arguments) if gradient is not None]


def _sorted_experts_backward_fake(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments[:_N_DIFFERENTIABLE], arguments[10])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.gate, ctx.n_inputs = inputs[6:9], len(inputs)
    ctx.save_for_backward(*inputs[:6], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, unused: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * ctx.n_inputs
    needs = list(ctx.needs_input_grad[:_N_DIFFERENTIABLE])
    gradients = torch.ops.safe_ragged.sorted_experts_backward(grad, *ctx.saved_tensors, *ctx.gate, needs)
    return place_gradients(gradients, needs, ctx.n_inputs)


define("sorted_experts", _sorted_experts, _sorted_experts_fake, _gradients, _save)
define("sorted_experts_backward", _sorted_experts_backward, _sorted_experts_backward_fake)


def sorted_experts(
    x: Tensor,
    counts: Tensor,
    w_up: Up,
    w_down: Matrices,
    *,
    b_up: Bias = None,
    b_down: Tensor | None = None,
    activation: Activation = "swiglu",
) -> Tensor:
    """Send the first `counts[0]` rows through expert 0, the next `counts[1]` through expert 1, and so on.

    The other arguments are those of `moe_experts`. The activation is fused where both projections are dense tensors.

    Args:
        x: `[rows, hidden]`.
        counts: `[experts]`, of any integer dtype. A negative count is 0, and counts are cut at the last row.

    Returns:
        `[rows, hidden]`. Rows after the counts' sum are zeros, and reach no gradient even if they are NaN.

    >>> x, w_up, w_down = torch.ones(4, 1), torch.ones(2, 1, 1), torch.tensor([[[10.0]], [[20.0]]])
    >>> sorted_experts(x, torch.tensor([1, 2]), w_up, w_down, activation=torch.relu).tolist()
    [[10.0], [20.0], [20.0], [0.0]]
    """
    x, ups, down, gate = check_experts(x, "rows", w_up, w_down, b_up, b_down, activation)
    check_count("len(x)", x.shape[0], 0, MAX_SLOTS)
    check_tensor("counts", counts, ("experts",), INTEGERS)
    check_size("counts", counts, 0, down.shape[0], "the experts of w_up")
    check_devices("x", x, counts=counts)
    if gate is None or len(ups) == 2 or ups[0].scales is not None or down.scales is not None:
        return unfused_experts(x, ups, down, activation, make_ragged_tensor_metadata(counts, x.shape[0]))
    tensors = x, ups[0].values, down.values, ups[0].bias, down.bias, counts
    save = needs_grad(*tensors) and not is_exporting()
    run = _sorted_experts if can_skip_operator(*tensors) else torch.ops.safe_ragged.sorted_experts
    return run(*tensors, gate.kind, gate.alpha, gate.limit, save)[0]
