"""A launch whose arguments are ready for the driver, so that repeating it only fills in addresses."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import Compiled

# Triton's launcher is a C function inside two Python wrappers, which take longer than the launch, most of all to encode
# TMA descriptors. These releases are known to work without them. Any other is called the usual way.
_KNOWN_WRAPPERS = tuple(triton.__version__.split(".")[:2]) in [("3", minor) for minor in "6789"]
_NEEDS_WRAPPERS = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
_STREAM_AT = 3

Encoder = Callable[[int], Sequence[Any]]
"""From a tensor's address to the launcher's arguments for its descriptor. Only the first depends on the address."""


def descriptor_of(fields: dict[str, Any], base: Any) -> TensorDescriptor:
    """A descriptor with the `fields` of one that has passed the class's checks, and another `base`."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__.update(fields, base=base)
    return descriptor


def _encoder(descriptor: TensorDescriptor, layout: dict[str, Any] | None) -> Encoder:
    """Without the `layout` that the kernel was compiled for, the descriptor stays whole."""
    fields, dtype = vars(descriptor) | {"base": None}, descriptor.base.dtype  # it must not keep the tensor alive

    def encode(address: int) -> Sequence[Any]:
        moved = descriptor_of(fields, SimpleNamespace(dtype=dtype, data_ptr=lambda: address))
        if layout is None:
            return [moved]
        from triton.backends.nvidia.driver import make_tensordesc_arg

        return make_tensordesc_arg(*(moved, layout, None)[: make_tensordesc_arg.__code__.co_argcount])

    return encode


@functools.lru_cache(maxsize=8192)
def _encode(encoder: Encoder, address: int) -> Any:
    """Weights stay where they are, and PyTorch's allocator hands out the same few addresses again."""
    return encoder(address)[0]


def _unwrap(launcher: Any, head: list[Any]) -> tuple[Any, list[Any]]:
    """Return the C function, and what the wrappers make of `head`, the arguments before the kernel's."""
    sent: list[Any] = []
    probe = copy.copy(launcher)
    probe.launch = lambda *arguments: sent.extend(arguments)
    probe(*head)
    inner = launcher.launch
    return inspect.getclosurevars(inner).nonlocals["launcher"] if inspect.isfunction(inner) else inner, sent


class Prepared:
    """A launch of `compiled` with these `arguments`, but for where their tensors lie. It holds on to no tensor."""

    def __init__(self, compiled: Compiled, grid: tuple[int, int], arguments: Sequence[Any]) -> None:
        self.compiled = compiled  # from 3.8 on, Triton unloads a kernel that nothing refers to
        self.launcher, self.head = compiled.launcher, [*grid, 1, None, *compiled.handles]
        layouts = list(getattr(compiled.binary.metadata, "tensordesc_meta", None) or [])
        is_unwrapped = (
            _KNOWN_WRAPPERS
            and hasattr(self.launcher, "launch")
            and not any(getattr(self.launcher, name, False) for name in _NEEDS_WRAPPERS)
            and len(layouts) == sum(isinstance(argument, TensorDescriptor) for argument in arguments)
        )
        if is_unwrapped:
            self.launcher, self.head = _unwrap(self.launcher, self.head)
        self.is_nested = self.head[-1] == ()  # after Triton 3.6, the C function takes the kernel's arguments as one
        if self.is_nested:
            self.head.pop()

        self.arguments: list[Any] = []
        self.places: list[tuple[int, Encoder | None]] = []
        for argument in arguments:
            if isinstance(argument, TensorDescriptor):
                encoder = _encoder(argument, layouts.pop(0) if is_unwrapped else None)
                self.places.append((len(self.arguments), encoder))
                self.arguments += encoder(argument.base.data_ptr())
            elif isinstance(argument, Tensor):
                self.places.append((len(self.arguments), None))
                self.arguments.append(None)
            else:
                self.arguments.append(argument)
        self.arguments += compiled.constexprs

    def fill(self, stream: int, addresses: Sequence[int]) -> tuple[Any, ...]:
        """The arguments of `launcher`. There is an address for each tensor and descriptor, aligned as at first."""
        head, arguments = self.head.copy(), self.arguments.copy()
        head[_STREAM_AT] = stream
        for (at, encoder), address in zip(self.places, addresses, strict=True):
            arguments[at] = address if encoder is None else _encode(encoder, address)
        return (*head, tuple(arguments)) if self.is_nested else (*head, *arguments)
