"""TMA descriptors, as launchers state them. `launch` turns them into Triton's or Gluon's."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from .stand_ins import StandIn


@dataclass(frozen=True)
class Descriptor:
    """Blocks of `base`, which is seen with this shape and these strides. A Gluon kernel also names their `layout`."""

    base: Tensor
    shape: Sequence[int]
    strides: Sequence[int]
    block: Sequence[int]
    layout: Any = None

    def for_triton(self) -> Any:
        fields = self.base, list(self.shape), list(self.strides), list(self.block)
        if self.layout is None:
            return TensorDescriptor(*fields)
        from triton.experimental.gluon.nvidia import hopper

        return hopper.TensorDescriptor(*fields, self.layout)


def is_aligned(x: Tensor) -> bool:
    """Whether `x` starts on a 16-byte boundary."""
    return x.is_aligned() if isinstance(x, StandIn) else x.data_ptr() % 16 == 0


def suits_tma(x: Tensor) -> bool:
    """Whether TMA can address `x`: a dense last dimension, and all else on 16-byte boundaries."""
    *outer, last = x.stride()
    return (
        last == 1
        and all(stride > 0 and stride * x.element_size() % 16 == 0 for stride in outer)
        and all(0 < size <= 2**30 for size in x.shape)
        and is_aligned(x)
    )


def whole_descriptor(x: Tensor, block: Sequence[int], layout: Any = None) -> Descriptor:
    return Descriptor(x, x.shape, x.stride(), block, layout)


@functools.cache
def _ragged_geometry(n_columns: int, row_stride: int, dtype: torch.dtype) -> tuple[list[int], list[int]]:
    """Each access names its own slice, so the number of rows is no part of it."""
    row = torch.empty_strided((1, n_columns), (row_stride, 1), dtype=dtype, device="meta")
    descriptor = create_ragged_descriptor(row, [1, 16])
    return descriptor.shape, descriptor.strides


def ragged_descriptor(x: Tensor, rows: int, columns: int, layout: Any = None) -> Descriptor:
    """A descriptor of `x`, `[rows, columns]`, whose accesses the hardware clips to one slice."""
    return Descriptor(x, *_ragged_geometry(int(x.shape[1]), int(x.stride(0)), x.dtype), [1, 1, rows, columns], layout)
