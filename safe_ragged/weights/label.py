"""The `_extra_state` of quantised matrices, by which a load can tell that it has all of their tensors, uncast."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple, SupportsIndex

import torch
from torch import Tensor, nn

from .quantized import QuantizedWeights

PARTS = tuple(field.name for field in dataclasses.fields(QuantizedWeights) if field.name != "scheme")
"""The tensors that a format may have. Files hold positions in this and in `_DTYPES`, so both may only grow."""
_DTYPES = (
    None, torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32,
)  # fmt: skip


def tensors_of(w: QuantizedWeights) -> dict[str, Tensor]:
    return {part: tensor for part in PARTS if (tensor := getattr(w, part, None)) is not None}


class Label(NamedTuple):
    """Stored as int16: the low bytes spell the scheme, and high byte `i` is the dtype of `PARTS[i]`, or 0 for none.

    Older files have only the low bytes. The length is the same so that `torch.distributed.checkpoint`, which insists on
    equal shapes and keys, still loads them.
    """

    scheme: str
    dtypes: dict[str, torch.dtype]
    """Empty in an older file."""

    @staticmethod
    def of(w: QuantizedWeights) -> Label:
        return Label(w.scheme, {part: tensor.dtype for part, tensor in tensors_of(w).items()})

    @staticmethod
    def read(name: str, stored: Tensor) -> Label:
        is_text = isinstance(stored, Tensor) and stored.dim() == 1 and not stored.is_floating_point()
        words = stored.tolist() if is_text else []
        if not words or not all(0 <= word >> 8 < len(_DTYPES) for word in words):
            raise ValueError(f"{name}: expected the integers that state_dict() wrote, got {stored!r}")
        dtypes = {part: dtype for part, word in zip(PARTS, words, strict=False) if (dtype := _DTYPES[word >> 8])}
        return Label("".join(chr(word & 255) for word in words), dtypes)

    def write(self) -> Tensor:
        codes = [_DTYPES.index(self.dtypes.get(part)) for part in PARTS]
        words = [low | high << 8 for low, high in itertools.zip_longest(self.scheme.encode(), codes, fillvalue=0)]
        stored = torch.tensor(words, dtype=torch.int16, device="cpu")
        return stored.as_subclass(_StoredLabel) if type(stored) is Tensor else stored  # a fake tensor has its own class

    def describes(self, other: Label) -> bool:
        return self.scheme == other.scheme and self.dtypes in ({}, other.dtypes)

    def __str__(self) -> str:
        tensors = ", ".join(f"{part} in {dtype}" for part, dtype in self.dtypes.items())
        return f"{self.scheme!r} with {tensors}" if tensors else repr(self.scheme)


def check_same_format(saved: Label, present: Label) -> None:
    """For the loaders that fill a layer's tensors one by one, which cast them and skip those that it lacks."""
    if not saved.describes(present):
        raise ValueError(
            f"_extra_state: expected a checkpoint in the layer's format, {present}, got {saved}. Quantise the layer as "
            "the saved one was, from the same dtype, or use load_state_dict, which takes on the checkpoint's format"
        )


class _StoredLabel(Tensor):
    """Refuses to be overwritten by another label. It is pickled as a plain tensor, and operations on it return one.

    `torch.distributed.checkpoint` loads by `detach().copy_()` into a `state_dict`, and never calls the module.
    """

    __torch_function__ = nn.Parameter.__torch_function__

    def detach(self) -> Tensor:
        return self

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if other.dtype in (torch.uint8, torch.int16):
            check_same_format(Label.read("_extra_state", other), Label.read("_extra_state", self))
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone().as_subclass(_StoredLabel)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.clone().__reduce_ex__(protocol)
