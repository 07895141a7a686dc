"""Launches that are prepared once and repeated, because eager calls are bound by host time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards

from ...formats import CACHED_PLANS, Allocator, plain_allocator
from .launch import current_stream, is_direct, launch, this_thread
from .prepared import Prepared, descriptor_of


def allocator(like: Tensor) -> Allocator:
    """One for the device of `like`. On a GPU it is Inductor's, which is quicker."""
    is_current = type(like) is Tensor and like.is_cuda and like.get_device() == torch._C._cuda_getDevice()
    if is_current and not this_thread.recorder:  # which would not see Inductor's
        return guards._empty_strided_cuda  # type: ignore[attr-defined]
    return plain_allocator(like.device)


class Launch:
    """A `launch` with all but its tensors, which come first.

    `described` has, for each leading tensor, None or the form of the TMA descriptor that the kernel takes for it.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, int], *scalars: Any, described: Sequence[Any] = (), **constants: Any
    ) -> None:
        self.kernel, self.grid, self.scalars, self.constants = kernel, grid, scalars, constants
        self.forms = [(i, vars(form) | {"base": None}) for i, form in enumerate(described) if form is not None]
        self.variants: dict[tuple[Any, ...], Prepared] = {}

    def _launch(self, tensors: tuple[Any, ...], variant: tuple[Any, ...] | None) -> None:
        arguments = [*tensors, *self.scalars]
        for i, fields in self.forms:
            arguments[i] = descriptor_of(fields, tensors[i])
        compiled = launch(self.kernel, self.grid, *arguments, **self.constants)
        if compiled and variant:
            self.variants[variant] = Prepared(compiled, self.grid, arguments)

    def __call__(self, *tensors: Any) -> None:
        first = tensors[0]
        if not is_direct(first) or this_thread.recorder:
            self._launch(tensors, None)
            return
        key: list[Any] = [first.get_device()]
        addresses = []
        for tensor in tensors:
            if tensor is None:
                key.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                key += tensor.dtype, address & 15
        if found := self.variants.get(variant := tuple(key)):
            found.launcher(*found.fill(current_stream(first), addresses))
        else:
            self._launch(tensors, variant)


def layout_key(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments, with each tensor as its shape, strides, dtype, alignment and device."""
    return tuple(
        [
            (a.shape, a.stride(), a.dtype, a.data_ptr() & 15, a.device)
            if isinstance(a, Tensor)
            else (tuple(a) if type(a) is list else a)
            for a in arguments
        ]
    )


def cache_by_layout(plan: Callable[..., Launch]) -> Callable[..., Launch]:
    """Cache a function that reads no more of its arguments than `layout_key` has."""
    plans: dict[tuple[Any, ...], Launch] = {}

    def find(*arguments: Any) -> Launch:
        if (found := plans.get(key := layout_key(arguments))) is None:
            if len(plans) >= CACHED_PLANS:
                plans.clear()
            found = plans[key] = plan(*arguments)
        return found

    return find
