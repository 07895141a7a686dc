"""The activations of the expert layer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import Tensor

from ._core.gates import GATES, Gate, apply_gate

Activation = Literal["swiglu", "geglu", "geglu_tanh", "relu2"] | Callable[[Tensor], Tensor]

_NAMED = {name: Gate(name) for name, kind in GATES.items() if not kind.has_constants}


@dataclass(frozen=True)
class ClampedSwiGLU:
    """SwiGLU with clamped inputs. The defaults are gpt-oss's.

    With `g = min(gate, limit)`, it is `g * sigmoid(alpha * g) * (clamp(linear, -limit, limit) + offset)`. Gate and
    linear columns alternate if `interleaved`, and otherwise the gate is the first half.
    """

    alpha: float = 1.702
    limit: float = 7.0
    _: KW_ONLY
    # An older pickle lacks these two, and so reads them from the class.
    offset: float = 1.0
    interleaved: bool = True

    def __post_init__(self) -> None:
        if not self.limit >= 0:
            raise ValueError(f"limit: expected a number of at least 0, got {self.limit}")
        if not abs(self.offset) < math.inf:
            raise ValueError(f"offset: expected a finite number, got {self.offset}")

    def __call__(self, pre: Tensor) -> Tensor:
        """`[..., 2 * inner]` to `[..., inner]`, in plain PyTorch."""
        return apply_gate(pre, _clamped_gate(self))


def _clamped_gate(clamp: ClampedSwiGLU) -> Gate:
    kind = "clamped_swiglu" if clamp.interleaved else "clamped_swiglu_halves"
    return Gate(kind, float(clamp.alpha), float(clamp.limit), float(clamp.offset))


def fused_gate(activation: Activation) -> Gate | None:
    """Return the kernels' form of `activation`, or None for a callable that they do not know."""
    if isinstance(activation, str):
        if activation not in _NAMED:
            names = ", ".join([repr(name) for name in _NAMED])
            raise ValueError(f"activation: expected {names} or a callable, got {activation!r}")
        return _NAMED[activation]
    if type(activation) is ClampedSwiGLU:  # a subclass may compute something else
        return _clamped_gate(activation)
    if not callable(activation):
        raise TypeError(f"activation: expected a name or a callable, got {type(activation).__name__}")
    return None
