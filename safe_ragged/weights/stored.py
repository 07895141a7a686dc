"""Quantised matrices inside a module, where they are moved, saved and loaded with it."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core.checks import FLOATS
from .._core.sharding import is_sharded
from .label import PARTS, Label, check_same_format, tensors_of
from .quantized import FormatName, QuantizedWeights, quantize

_Layer = TypeVar("_Layer", bound="QuantizableExperts")

_MATRICES = ("w_up", "w_down")


def without_cast(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """What `Module._apply` makes of `tensor`, less any change of dtype, which would unpack or round it."""
    probe = fn(tensor.new_empty(0))
    return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)


def _is_left_empty(value: object) -> bool:
    """For a `__setattr__`: whether `from_pretrained` is setting `torch.empty`, since the checkpoint has no values."""
    if torch.compiler.is_compiling():
        return False
    return isinstance(value, Tensor) and sys._getframe(2).f_code.co_name == "_load_parameter_into_model"


class StoredWeights(nn.Module, QuantizedWeights):
    """`QuantizedWeights` whose tensors are buffers. The `state_dict` has their `Label` too."""

    __repr__ = QuantizedWeights.__repr__

    def __init__(self, w: QuantizedWeights) -> None:
        super().__init__()
        self.__dict__["scheme"] = w.scheme
        for part in PARTS:
            tensor = getattr(w, part)
            self.register_buffer(part, None if tensor is None else tensor.detach())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers.setdefault("factors", None)  # older pickles have none

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_left_empty(value):
            value._is_left_empty = True
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> StoredWeights:
        return super()._apply(lambda tensor: without_cast(fn, tensor), recurse)

    def get_extra_state(self) -> Tensor:
        return Label.of(self).write()

    def set_extra_state(self, state: Tensor) -> None:
        check_same_format(Label.read("_extra_state", state), Label.of(self))


def _layout(w: Tensor | QuantizedWeights) -> tuple[Label, list[torch.Size]] | None:
    return None if isinstance(w, Tensor) else (Label.of(w), [tensor.shape for tensor in tensors_of(w).values()])


def _read_packed(state_dict: Mapping[str, Any], key: str) -> QuantizedWeights | None:
    """The whole and sound quantised matrices that `state_dict` has under `key`, or None if it has no part of any."""
    tensors: dict[str, Any] = {part: state_dict.get(f"{key}.{part}") for part in PARTS}
    stored = state_dict.get(f"{key}._extra_state")
    if stored is None and all(tensor is None for tensor in tensors.values()):
        return None
    if stored is None or tensors["values"] is None or tensors["scales"] is None:
        raise ValueError(f"state_dict: expected values, scales and _extra_state under {key}, got some")
    label = Label.read(f"{key}._extra_state", stored)
    saved = QuantizedWeights(**tensors, scheme=label.scheme)
    try:
        saved.check()
    except (TypeError, ValueError) as error:
        raise type(error)(f"{key}.{error}") from None
    if not label.describes(Label.of(saved)):
        raise ValueError(f"state_dict: expected what was saved under {key}, {label}, got {Label.of(saved)}")
    return saved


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

    def _check_fits(self, name: str, w: QuantizedWeights, prefix: str = "") -> None:
        present = getattr(self, name)
        if is_sharded(present):
            raise TypeError(f"{prefix}{name}: expected dense matrices for a sharded parameter, got {w}")
        if w.shape != present.shape:
            raise ValueError(f"{prefix}{name}: expected shape {list(present.shape)}, got {list(w.shape)}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _MATRICES and isinstance(value, QuantizedWeights):
            self._check_fits(name, value)
            value = value if isinstance(value, StoredWeights) else StoredWeights(value)
            delattr(self, name)
        elif name == "_is_hf_initialized" and value:
            self._check_filled_by_transformers()
        super().__setattr__(name, value)
        if _is_left_empty(value):  # the model's `_init_weights` comes later, and may not know this layer
            self._reset(name)

    def _reset(self, name: str) -> None:
        """Give one of the module's own tensors its first values."""
        raise NotImplementedError

    def _check_filled_by_transformers(self) -> None:
        """`from_pretrained` marks each tensor that it read, leaves the others empty, and at last marks the module."""
        tensors = dict([*self.named_parameters(), *self.named_buffers()])
        read = {key for key, tensor in tensors.items() if getattr(tensor, "_is_hf_initialized", False)}
        # transformers initialises the linear maps, and what it has offloaded stays on the meta device.
        own = [key for key in tensors if "." not in key or key.partition(".")[0] in _MATRICES]
        missing = [key for key in own if key not in read and not tensors[key].is_meta]
        if missing and read & {*own, "router.weight"}:
            raise ValueError(
                f"checkpoint: expected all of a {type(self).__name__}'s tensors or none, got one without "
                f"{', '.join(missing)}. If it was saved quantised, quantise it in the same way in the model's __init__"
            )
        if packed := [key for key in missing if hasattr(tensors[key], "_is_left_empty")]:
            raise ValueError(
                f"checkpoint: expected {packed[0]} of a quantised {type(self).__name__}, got none. "
                "Quantise a new layer after the load, and not in the model's __init__"
            )

    def _rewrites_keys(self) -> bool:
        """Whether someone's hook or override may yet make a `state_dict` fit."""
        ours = (nn.Module._load_from_state_dict, QuantizableExperts._load_from_state_dict)
        return any(m._load_state_dict_pre_hooks or type(m)._load_from_state_dict not in ours for m in self.modules())

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As `nn.Module.load_state_dict`, but it takes on the checkpoint's format, and a refusal changes nothing."""
        if strict and isinstance(state_dict, Mapping) and not self._rewrites_keys():
            expected = set(self.state_dict())
            for name in _MATRICES:
                if (saved := _read_packed(state_dict, name)) is not None:
                    expected = {key for key in expected if key.partition(".")[0] != name}
                    expected |= {f"{name}.{part}" for part in (*tensors_of(saved), "_extra_state")}
            faults = {"Missing": expected - {*state_dict}, "Unexpected": {*state_dict} - expected}
            if lines := [f"{kind} key(s) in state_dict: {sorted(keys)}" for kind, keys in faults.items() if keys]:
                raise RuntimeError(". ".join(lines))
        return super().load_state_dict(state_dict, strict, assign)

    def _check_dense(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """PyTorch reports a wrong shape only after it has loaded all else, and takes packed codes for numbers."""
        for name, present in (*self.named_parameters(), *self.named_buffers(recurse=False)):
            key = prefix + name
            if key not in state_dict or nn.parameter.is_lazy(present) or not present.numel():  # ZeRO empties them
                continue
            saved = state_dict[key]
            if (shape := getattr(saved, "shape", type(saved).__name__)) != present.shape:
                raise RuntimeError(f"size mismatch for {key}: expected {present.shape}, got {shape}")
            if present.dtype in FLOATS and saved.dtype not in (*FLOATS, torch.float64):
                raise TypeError(f"{key}: expected a floating-point dtype of at least 16 bits, got {saved.dtype}")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *others: Any
    ) -> None:
        """Check everything, then take on the checkpoint's format: a plain copy would cast scales, or misread blocks."""
        if not self._rewrites_keys():
            self._check_dense(state_dict, prefix)
        assigns, replacements = local_metadata.get("assign_to_params_buffers"), {}
        for name in _MATRICES:
            if (saved := _read_packed(state_dict, prefix + name)) is None:
                continue
            self._check_fits(name, saved, prefix)
            present = getattr(self, name)
            if _layout(saved) != _layout(present):
                copies: dict[str, Any] = {
                    part: tensor.to(tensor.device if assigns else present.device, copy=not assigns)
                    for part, tensor in tensors_of(saved).items()
                }
                replacements[name] = dataclasses.replace(saved, **copies)
        for name, w in replacements.items():
            setattr(self, name, w)
        self._before_load(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *others)

    def _before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        """A subclass's last word, once `state_dict` has passed the checks. It may change `state_dict`."""
