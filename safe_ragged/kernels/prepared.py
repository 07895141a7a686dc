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

# Triton's launcher encodes each TMA descriptor anew, which takes longer than the launch. These releases are known to do
# so in a wrapper that can be left out. Any other gets its descriptors the usual way.
_KNOWN_WRAPPER = tuple(triton.__version__.split(".")[:2]) in [("3", minor) for minor in "6789"]
_STREAM_AT = 3

Encoder = Callable[[int], Sequence[Any]]
"""From a tensor's address to the launcher's arguments for its descriptor. Only the first depends on the address."""


def descriptor_of(fields: dict[str, Any], base: Any) -> TensorDescriptor:
    """A descriptor with the `fields` of one that has passed the class's checks, and another `base`."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__.update(fields, base=base)
    return descriptor


def _encoder(descriptor: TensorDescriptor, expand: Callable[[TensorDescriptor], Sequence[Any]]) -> Encoder:
    fields, dtype = vars(descriptor) | {"base": None}, descriptor.base.dtype  # it must not keep the tensor alive
    return lambda address: expand(descriptor_of(fields, SimpleNamespace(dtype=dtype, data_ptr=lambda: address)))


@functools.lru_cache(maxsize=8192)
def _encode(encoder: Encoder, address: int) -> Any:
    """Weights stay where they are, and PyTorch's allocator hands out the same few addresses again."""
    return encoder(address)[0]


def _expand(layout: dict[str, Any], descriptor: TensorDescriptor) -> Sequence[Any]:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    return make_tensordesc_arg(*(descriptor, layout, None)[: make_tensordesc_arg.__code__.co_argcount])


def _unwrap(compiled: Compiled, descriptors: list[TensorDescriptor]) -> tuple[Any, list[Encoder]]:
    """Return a launcher, and how to pass it each descriptor."""
    launcher, layouts = compiled.launcher, getattr(compiled.binary.metadata, "tensordesc_meta", None)
    wrapper = getattr(launcher, "launch", None)
    if _KNOWN_WRAPPER and layouts and inspect.isfunction(wrapper):
        if (inner := inspect.getclosurevars(wrapper).nonlocals.get("launcher")) is not None:
            launcher = copy.copy(launcher)
            launcher.launch = inner
            pairs = zip(descriptors, layouts, strict=True)
            return launcher, [_encoder(descriptor, functools.partial(_expand, layout)) for descriptor, layout in pairs]
    return launcher, [_encoder(descriptor, lambda whole: [whole]) for descriptor in descriptors]


class Prepared:
    """A launch of `compiled` with these `arguments`, but for where their tensors lie. It holds on to no tensor."""

    def __init__(self, compiled: Compiled, grid: tuple[int, int], arguments: Sequence[Any]) -> None:
        self.launcher, encoders = _unwrap(compiled, [a for a in arguments if isinstance(a, TensorDescriptor)])
        self.arguments: list[Any] = [*grid, 1, None, *compiled.handles]
        self.places: list[tuple[int, Encoder | None]] = []
        for argument in arguments:
            if isinstance(argument, TensorDescriptor):
                self.places.append((len(self.arguments), encoder := encoders.pop(0)))
                self.arguments += encoder(argument.base.data_ptr())
            elif isinstance(argument, Tensor):
                self.places.append((len(self.arguments), None))
                self.arguments.append(None)
            else:
                self.arguments.append(argument)
        self.arguments += compiled.constexprs

    def run(self, stream: int, addresses: Sequence[int]) -> None:
        """`addresses` has one for each tensor and descriptor, aligned as the first ones were."""
        arguments = self.arguments.copy()
        arguments[_STREAM_AT] = stream
        for (at, encoder), address in zip(self.places, addresses, strict=True):
            arguments[at] = address if encoder is None else _encode(encoder, address)
        self.launcher(*arguments)
