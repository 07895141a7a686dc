"""The activations of the expert layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from ._core.gates import GATES, Gate, apply_gate

Activation = Literal["swiglu", "geglu", "geglu_tanh", "relu2"] | Callable[[Tensor], Tensor]

_NAMED = {name: Gate(name) for name, kind in GATES.items() if not kind.has_constants}


@dataclass(frozen=True)
class ClampedSwiGLU:
    """The activation of gpt-oss, whose constants are the defaults. Gate and linear columns alternate.

    With `g = min(gate, limit)`, it is `g * sigmoid(alpha * g) * (clamp(linear, -limit, limit) + 1)`.
    """

    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        if not self.limit >= 0:
            raise ValueError(f"limit: expected a number of at least 0, got {self.limit}")

    def __call__(self, pre: Tensor) -> Tensor:
        """`[..., 2 * inner]` to `[..., inner]`, in plain PyTorch."""
        return apply_gate(pre, Gate("clamped_swiglu", self.alpha, self.limit))


def fused_gate(activation: Activation) -> Gate | None:
    """Return the kernels' form of `activation`, or None for a callable that they do not know."""
    if isinstance(activation, str):
        if activation not in _NAMED:
            names = ", ".join([repr(name) for name in _NAMED])
            raise ValueError(f"activation: expected {names} or a callable, got {activation!r}")
        return _NAMED[activation]
    if type(activation) is ClampedSwiGLU:  # a subclass may compute something else
        return Gate("clamped_swiglu", float(activation.alpha), float(activation.limit))
    if not callable(activation):
        raise TypeError(f"activation: expected a name or a callable, got {type(activation).__name__}")
    return None
