"""The fused activations and their derivatives in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from .._core.gates import Gate


def _halves(pre: Tensor, gate: Gate) -> tuple[Tensor, ...]:
    return (pre[..., 0::2], pre[..., 1::2]) if gate.interleaved else pre.tensor_split(2, dim=-1)


def _approximate(gate: Gate) -> str:
    return "tanh" if gate.kind == "geglu_tanh" else "none"


def _factors(gating: Tensor, linear: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    if gate.kind == "clamped_swiglu":
        gating = gating.clamp(max=gate.limit)
        return gating * torch.sigmoid(gate.alpha * gating), linear.clamp(-gate.limit, gate.limit) + 1
    return (silu(gating) if gate.kind == "swiglu" else gelu(gating, approximate=_approximate(gate))), linear


def gate_apart(gating: Tensor, linear: Tensor, gate: Gate) -> Tensor:
    """The activation of two halves, each `[..., inner]`."""
    return torch.mul(*_factors(gating, linear, gate))


def apply_gate(pre: Tensor, gate: Gate) -> Tensor:
    """`[..., gate.n_parts * inner]` to `[..., inner]`."""
    if gate.kind == "relu2":
        return pre.relu() * pre.relu()  # on a GPU, autocast would widen `square`
    gating, linear = _halves(pre, gate)
    return gate_apart(gating, linear, gate)


def gate_gradient(pre: Tensor, grad: Tensor, gate: Gate) -> Tensor:
    """Return the gradient of `pre` from that of `apply_gate(pre, gate)`."""
    if gate.kind == "relu2":
        return 2 * pre.relu() * grad
    gating, linear = _halves(pre, gate)
    left, right = _factors(gating, linear, gate)
    d_gating, d_linear = grad * right, grad * left
    if gate.kind == "clamped_swiglu":
        d_gating = torch.where(gating <= gate.limit, torch.ops.aten.silu_backward(d_gating, gate.alpha * gating), 0)
        return torch.stack([d_gating, torch.where(linear.abs() <= gate.limit, d_linear, 0)], dim=-1).flatten(-2)
    if gate.kind == "swiglu":
        d_gating = torch.ops.aten.silu_backward(d_gating, gating)
    else:
        d_gating = torch.ops.aten.gelu_backward(d_gating, gating, approximate=_approximate(gate))
    return torch.cat([d_gating, d_linear], dim=-1)
