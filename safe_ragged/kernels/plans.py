"""Launches that are prepared once and repeated, because eager calls are bound by host time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards
from triton.tools.tensor_descriptor import TensorDescriptor

from ..formats import CACHED_PLANS
from .launch import Compiled, launch


def allocator(like: Tensor) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`empty_strided(shape, strides, dtype)` on the device of `like`. On a GPU it is Inductor's, which is quicker."""
    if type(like) is Tensor and like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        return guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=like.device)


class Launch:
    """A `launch` with all but its tensors, which come first.

    `described` has, for each leading tensor, None or the form of the TMA descriptor that the kernel takes for it.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, int], *scalars: Any, described: Sequence[Any] = (), **constants: Any
    ) -> None:
        self.kernel, self.grid, self.scalars, self.constants = kernel, grid, scalars, constants
        self.forms = [(i, vars(form) | {"base": None}) for i, form in enumerate(described) if form is not None]
        self.variants: dict[tuple[Any, ...], Compiled | None] = {}

    def _describe(self, arguments: list[Any], tensors: tuple[Tensor | None, ...]) -> list[Any]:
        for i, fields in self.forms:
            arguments[i] = descriptor = object.__new__(TensorDescriptor)  # the form has passed the class's checks
            descriptor.__dict__.update(fields, base=tensors[i])
        return arguments

    def _launch(self, tensors: tuple[Tensor | None, ...]) -> Compiled | None:
        return launch(self.kernel, self.grid, *self._describe([*tensors], tensors), *self.scalars, **self.constants)

    def __call__(self, *tensors: Any) -> None:
        first = tensors[0]
        if type(first) is not Tensor or not first.is_cuda:
            self._launch(tensors)
            return
        index = first.get_device()
        key: list[Any] = [index, torch._C._cuda_getDevice()]
        pointers: list[int | None] = []
        for tensor in tensors:
            if tensor is None:
                pointers.append(None)
                key.append(None)
            else:
                pointers.append(pointer := tensor.data_ptr())
                key += tensor.dtype, pointer & 15
        if found := self.variants.get(variant := tuple(key)):
            found.run(self.grid, index, *self._describe(pointers, tensors), *self.scalars)
        else:
            self.variants[variant] = self._launch(tensors)


def cache_by_layout(plan: Callable[..., Launch]) -> Callable[..., Launch]:
    """Cache a function that reads no more of its tensors than shape, strides, dtype, alignment and device."""
    plans: dict[tuple[Any, ...], Launch] = {}

    def find(*arguments: Any) -> Launch:
        key = tuple(
            [
                (a.shape, a.stride(), a.dtype, a.data_ptr() & 15, a.device) if isinstance(a, Tensor) else a
                for a in arguments
            ]
        )
        if (found := plans.get(key)) is None:
            if len(plans) >= CACHED_PLANS:
                plans.clear()
            found = plans[key] = plan(*arguments)
        return found

    return find
