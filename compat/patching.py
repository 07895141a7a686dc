"""Rebinding upstream's names, for code that imports from upstream and cannot be edited."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from safe_ragged.metadata import remap_ragged_tensor_metadata

from . import upstream
from .metadata import make_ragged_tensor_metadata
from .routing import topk
from .wrappers import matmul, reduce, swiglu

_replaced: list[tuple[Any, str, Any]] = []
"""The owner, name and former value of each attribute that is rebound."""
_constructors: dict[type, Callable[..., None]] = {}


@functools.cache
def _traceable_constructor(cls: Any) -> Callable[..., None]:
    """Dynamo cannot build a dataclass whose default is an object, unless it reaches `__init__` through a global."""
    _constructors[cls] = cls.__init__

    @functools.wraps(cls.__init__)
    def constructor(self: Any, *args: Any, **kwargs: Any) -> None:
        _constructors[cls](self, *args, **kwargs)

    return constructor


def _has_object_default(value: Any) -> bool:
    if not (isinstance(value, type) and dataclasses.is_dataclass(value)):
        return False
    return any(dataclasses.is_dataclass(field.default) for field in dataclasses.fields(value))


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    for path in ("tensor", "tensor_details.ragged_tensor"):
        module = sys.modules.get(f"{upstream.PACKAGE}.{path}")
        for function in (make_ragged_tensor_metadata, remap_ragged_tensor_metadata):
            if hasattr(module, function.__name__):
                yield module, function.__name__, function
    for kernel in (topk, matmul, reduce, swiglu):
        if kernel.__name__ in upstream.found.functions:
            module = sys.modules[f"{upstream.PACKAGE}.{kernel.__name__}"]
            yield module, kernel.__name__, kernel
            for cls in vars(module).values():
                if _has_object_default(cls) and cls.__module__ == module.__name__:
                    yield cls, "__init__", _traceable_constructor(cls)


def patch() -> None:
    """Rebind upstream's metadata functions, `topk`, `matmul`, `reduce` and `swiglu` to those of `compat`.

    A name that was bound earlier by `from triton_kernels... import` keeps upstream's function, so call this first.
    In the `matmul_ogs` generation only the metadata functions are rebound. A second call does nothing.

    Raises:
        ImportError: There is no upstream with ragged metadata.
    """
    upstream.require(upstream.MAKE)
    if not _replaced:
        for owner, name, replacement in list(_replacements()):
            _replaced.append((owner, name, getattr(owner, name)))
            setattr(owner, name, replacement)


def unpatch() -> None:
    """Restore what `patch` rebound, if anything. A name that was imported in between keeps the function of `compat`."""
    while _replaced:
        setattr(*_replaced.pop())


def is_patched() -> bool:
    """Whether `patch` is in force."""
    return bool(_replaced)
