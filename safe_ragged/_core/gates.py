"""The activations that the kernels fuse, and their derivatives, in PyTorch. `kernels.gates` has the same kinds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu


class Gate(NamedTuple):
    """An entry of `GATES`, with its constants. It holds plain values, which operators and replayed launches take."""

    kind: str
    alpha: float = 0.0
    limit: float = 0.0
    offset: float = 1.0
    input_dtype: torch.dtype | None = None
    """A fused gate rounds the sums to this first, as if they had gone through memory."""

    @property
    def n_parts(self) -> int:
        return GATES[self.kind].n_parts

    @property
    def interleaved(self) -> bool:
        return GATES[self.kind].in_halves is not None

    def in_halves(self) -> Gate:
        """The same function, for parts that follow each other."""
        return self._replace(kind=GATES[self.kind].in_halves or self.kind)


class GateKind(NamedTuple):
    forward: Callable[[Sequence[Tensor], Gate], Tensor]
    """From the parts, each `[..., inner]`, to the activation."""
    backward: Callable[[Sequence[Tensor], Tensor, Gate], Sequence[Tensor]]
    """From the parts and the activation's gradient to the parts' gradients."""
    n_parts: int = 2
    """The columns that make one output: a gating and a linear one, or one alone."""
    in_halves: str | None = None
    """If the parts' columns alternate, the kind in which the parts follow each other, as they otherwise do."""
    has_constants: bool = False
    """Whether it reads `alpha`, `limit` and `offset`, so that its name alone is no activation."""


def _glu(function: Callable[[Tensor], Tensor], derivative: Callable[[Tensor, Tensor], Tensor]) -> GateKind:
    """`function(gating) * linear`, where `derivative(grad, gating)` goes back through `function`."""

    def forward(parts: Sequence[Tensor], gate: Gate) -> Tensor:
        gating, linear = parts
        return function(gating) * linear

    def backward(parts: Sequence[Tensor], grad: Tensor, gate: Gate) -> Sequence[Tensor]:
        gating, linear = parts
        return derivative(grad * linear, gating), grad * function(gating)

    return GateKind(forward, backward)


def _clamped_factors(gating: Tensor, linear: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    gating = gating.clamp(max=gate.limit)
    return gating * torch.sigmoid(gate.alpha * gating), linear.clamp(-gate.limit, gate.limit) + gate.offset


def _clamped_swiglu(parts: Sequence[Tensor], gate: Gate) -> Tensor:
    gating, linear = parts
    return torch.mul(*_clamped_factors(gating, linear, gate))


def _clamped_swiglu_backward(parts: Sequence[Tensor], grad: Tensor, gate: Gate) -> Sequence[Tensor]:
    gating, linear = parts
    left, right = _clamped_factors(gating, linear, gate)
    d_gating = torch.ops.aten.silu_backward(grad * right, gate.alpha * gating)
    return torch.where(gating <= gate.limit, d_gating, 0), torch.where(linear.abs() <= gate.limit, grad * left, 0)


def _relu2(parts: Sequence[Tensor], gate: Gate) -> Tensor:
    return parts[0].relu() * parts[0].relu()  # on a GPU, autocast would widen `square`


def _relu2_backward(parts: Sequence[Tensor], grad: Tensor, gate: Gate) -> Sequence[Tensor]:
    return (2 * parts[0].relu() * grad,)


_CLAMPED = GateKind(_clamped_swiglu, _clamped_swiglu_backward, has_constants=True)
GATES = {
    "swiglu": _glu(silu, torch.ops.aten.silu_backward),
    "geglu": _glu(gelu, torch.ops.aten.gelu_backward),
    "geglu_tanh": _glu(partial(gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")),
    "clamped_swiglu": _CLAMPED._replace(in_halves="clamped_swiglu_halves"),
    "clamped_swiglu_halves": _CLAMPED,
    "relu2": GateKind(_relu2, _relu2_backward, n_parts=1),
}


def _parts(pre: Tensor, gate: Gate) -> Sequence[Tensor]:
    n_parts = gate.n_parts
    return [pre[..., i::n_parts] for i in range(n_parts)] if gate.interleaved else pre.tensor_split(n_parts, dim=-1)


def apply_gate(pre: Tensor, gate: Gate) -> Tensor:
    """`[..., gate.n_parts * inner]` to `[..., inner]`."""
    return GATES[gate.kind].forward(_parts(pre, gate), gate)


def gate_gradient(pre: Tensor, grad: Tensor, gate: Gate) -> Tensor:
    """Return the gradient of `pre` from that of `apply_gate(pre, gate)`."""
    d_parts = list(GATES[gate.kind].backward(_parts(pre, gate), grad, gate))
    return torch.stack(d_parts, dim=-1).flatten(-2) if gate.interleaved else torch.cat(d_parts, dim=-1)
