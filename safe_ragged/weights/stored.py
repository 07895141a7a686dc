"""Quantised matrices inside a module, where they are moved, saved and loaded with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .formats import format_for
from .quantized import FormatName, QuantizedWeights, quantize

_Layer = TypeVar("_Layer", bound="QuantizableExperts")

_MATRICES = ("w_up", "w_down")
_PARTS = ("values", "scales", "zero_points")


def without_cast(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """What `Module._apply` makes of `tensor`, less any change of dtype, which would unpack or round it."""
    probe = fn(tensor.new_empty(0))
    return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)


class StoredWeights(nn.Module, QuantizedWeights):
    """`QuantizedWeights` whose tensors are buffers. The `state_dict` has the scheme too, as bytes."""

    __repr__ = QuantizedWeights.__repr__

    def __init__(self, w: QuantizedWeights) -> None:
        super().__init__()
        self.__dict__["scheme"] = w.scheme
        for part in _PARTS:
            tensor = getattr(w, part)
            self.register_buffer(part, None if tensor is None else tensor.detach())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> StoredWeights:
        return super()._apply(lambda tensor: without_cast(fn, tensor), recurse)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(self.scheme.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """The layer has read it already."""


def _layout(w: Tensor | QuantizedWeights) -> list[Any] | None:
    if isinstance(w, Tensor):
        return None
    return [w.scheme, *[(t.shape, t.dtype) for t in (w.values, w.scales, w.zero_points) if t is not None]]


class QuantizableExperts(nn.Module):
    """A module whose `w_up` and `w_down` are each a parameter, or `QuantizedWeights`."""

    def quantize(self: _Layer, format: FormatName, **options: Any) -> _Layer:
        """Replace both matrices by what `safe_ragged.quantize` makes of them, and return the layer."""
        for name in _MATRICES:
            if isinstance(w := getattr(self, name), QuantizedWeights):
                raise ValueError(f"{name}: expected a parameter, got {w}. Assign quantize({name}.dequantize(), ...)")
        matrices = {name: quantize(getattr(self, name), format, **options) for name in _MATRICES}
        for name, w in matrices.items():
            setattr(self, name, w)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _MATRICES and isinstance(value, QuantizedWeights):
            expected = list(getattr(self, name).shape)
            if list(value.shape) != expected:
                raise ValueError(f"{name}: expected shape {expected}, got {list(value.shape)}")
            value = value if isinstance(value, StoredWeights) else StoredWeights(value)
            delattr(self, name)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Take on the format of the checkpoint first: a plain copy would cast its scales, or misread its blocks."""
        for name in _MATRICES:
            values, scales, zero_points, text = (
                state_dict.get(f"{prefix}{name}.{k}") for k in (*_PARTS, "_extra_state")
            )
            if values is None and scales is None:
                continue
            if values is None or scales is None or text is None:
                raise ValueError(f"state_dict: expected values, scales and _extra_state under {prefix}{name}, got some")
            saved, present = (
                QuantizedWeights(values, scales, zero_points, bytes(text.tolist()).decode()),
                getattr(self, name),
            )
            format_for(saved.scheme).check(f"{prefix}{name}.values", values, scales, zero_points)
            if _layout(saved) != _layout(present):
                setattr(self, name, StoredWeights(saved).to_empty(device=present.device))
        super()._load_from_state_dict(state_dict, prefix, *others)
