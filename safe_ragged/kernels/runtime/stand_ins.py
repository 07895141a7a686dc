"""What a launcher gets for a tensor while it is recorded.

A stand-in has a tensor's geometry and a few of its views, and nothing else. PyTorch and Triton raise an error on it.
So a launcher cannot do work on the device that its recording lacks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .symbols import Arithmetic, value_of


@dataclass(eq=False)
class Memory:
    """An argument of the recorded call, or an allocation in it."""

    name: str
    misalignment: int = 0
    layout: tuple[tuple[int, ...], tuple[int, ...], torch.dtype] | None = None
    """The shape, strides and dtype of an allocation."""


@dataclass
class Recording:
    """What a call did, in order: a `Memory` for each allocation, and a `Launched` for each launch."""

    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    steps: list[Any] = field(default_factory=list)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(torch.sym_max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape)))


@dataclass(frozen=True, eq=False, repr=False)
class StandIn:
    """A view of `memory`, which in this call is the tensor `whole`. The offset counts elements."""

    recording: Recording
    memory: Memory
    whole: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.whole.dtype

    @property
    def device(self) -> torch.device:
        return self.whole.device

    def element_size(self) -> int:
        return self.whole.element_size()

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def is_aligned(self) -> bool:
        """Whether it starts on a 16-byte boundary."""
        return (self.memory.misalignment + self.offset * self.element_size()) % 16 == 0

    def is_allocation(self) -> bool:
        """Whether it is what `allocate` returned, and no other view of that."""
        return self.memory.layout is not None and self.shape is self.memory.layout[0]

    def _view(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> StandIn:
        return StandIn(self.recording, self.memory, self.whole, (*shape,), (*strides,), offset)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> StandIn:
        if self.memory.layout is None:
            raise NotImplementedError("an argument's offset in its storage is not recorded")
        return self._view(shape, strides, offset)

    def select(self, dim: int, index: int) -> StandIn:
        shape, strides = ((*values[:dim], *values[dim + 1 :]) for values in (self.shape, self.strides))
        return self._view(shape, strides, self.offset + index * self.strides[dim])

    def narrow(self, dim: int, start: int, length: int) -> StandIn:
        shape = *self.shape[:dim], length, *self.shape[dim + 1 :]
        return self._view(shape, self.strides, self.offset + start * self.strides[dim])

    @property
    def mT(self) -> StandIn:
        shape, strides = ((*values[:-2], values[-1], values[-2]) for values in (self.shape, self.strides))
        return self._view(shape, strides, self.offset)

    def view(self, dtype: torch.dtype) -> StandIn:
        """The bytes of a stack of matrices as another dtype."""
        if len(self.shape) != 3 or self.offset != 0:
            raise NotImplementedError("only a whole stack is recorded in another dtype")
        whole = self.tensor().view(dtype)
        return StandIn(self.recording, self.memory, whole, tuple(whole.shape), whole.stride())

    def contiguous(self) -> StandIn:
        if self.strides != dense_strides(self.shape):
            raise NotImplementedError("a copy is not recorded")
        return self

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> StandIn:
        memory = Memory(f"new{len(self.recording.steps)}", layout=(shape, strides, dtype))
        self.recording.steps.append(memory)
        whole = torch.empty_strided([*map(value_of, shape)], [*map(value_of, strides)], dtype=dtype, device=self.device)
        return StandIn(self.recording, memory, whole, shape, strides)

    def tensor(self) -> Tensor:
        """The view that this stands for in this call."""
        offset = self.whole.storage_offset() + value_of(self.offset)
        return self.whole.as_strided([*map(value_of, self.shape)], [*map(value_of, self.strides)], offset)
