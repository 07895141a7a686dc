"""The private names of Triton that a replay needs. An error from here turns the shortcuts off.

Triton's launcher is a C function inside two Python wrappers, which take longer than the launch, most of all to encode
TMA descriptors.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import triton
from torch import Tensor

from .descriptors import Descriptor

# Before you add a release, run .ci/gpu with it.
KNOWN_RELEASES = ("3.6", "3.7", "3.8", "3.9")
_NEEDS_WRAPPERS = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")

Encoder = Callable[[int, tuple[int, ...], tuple[int, ...]], Sequence[Any]]
"""From an address, a shape and strides to the C function's arguments for a descriptor."""


def is_watched() -> bool:
    """Whether a profiler wants to hear of each launch."""
    hooks = getattr(triton.knobs.runtime, "launch_enter_hook", None)
    return bool(getattr(hooks, "calls", hooks))


def unspecialised(kernel: Any) -> Sequence[str]:
    """The parameters whose integers a kernel is not compiled for."""
    return getattr(kernel, "do_not_specialize", ())


def constexprs(kernel: Any) -> Sequence[int]:
    """The positions of the parameters whose values a kernel is compiled for."""
    return kernel.constexprs


def needs_wrappers(binary: Any) -> bool:
    """Whether the wrappers allocate for a launch, or it has no binary since it was interpreted."""
    return binary is None or any(getattr(binary.run, name, False) for name in _NEEDS_WRAPPERS)


class Direct:
    """A compiled kernel's C launcher: `function(x, y, 1, stream, *head, *arguments)`."""

    def __init__(self, binary: Any) -> None:
        if ".".join(triton.__version__.split(".")[:2]) not in KNOWN_RELEASES:
            raise NotImplementedError(f"the launcher of Triton {triton.__version__} is not known")
        self.binary = binary  # from 3.8 on, Triton unloads a kernel that nothing refers to
        sent: list[Any] = []
        probe, grid_and_stream = copy.copy(binary.run), [2, 3, 5, 7]
        probe.launch = lambda *arguments: sent.extend(arguments)
        probe(*grid_and_stream, binary.function, binary.packed_metadata, None, None, None, marker := object())
        # A nightly build has the number of a release, so hold its wrapper to what a replay does in its place.
        *head, last = sent[4:]
        if sent[:4] != grid_and_stream or last not in (marker, (marker,)) or any(isinstance(it, Tensor) for it in head):
            raise NotImplementedError("Triton's launcher orders its arguments otherwise, or allocates for a launch")
        inner = binary.run.launch
        self.function = inspect.getclosurevars(inner).nonlocals["launcher"] if inspect.isfunction(inner) else inner
        self.is_nested = last is not marker
        """After Triton 3.6, the C function takes the kernel's arguments as one tuple."""
        self.head = head

    def encoder(self, position: int, descriptor: Descriptor) -> Encoder:
        """For the kernel's descriptor number `position`. The base of `descriptor` only has to have a dtype."""
        from triton.backends.nvidia.driver import make_tensordesc_arg

        layout, template = self.binary.metadata.tensordesc_meta[position], descriptor.for_triton()
        n_parameters = make_tensordesc_arg.__code__.co_argcount

        def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Sequence[Any]:
            moved = object.__new__(type(template))  # without the class's checks, which `template` has passed
            moved.__dict__.update(vars(template), shape=shape, strides=strides)
            moved.base = SimpleNamespace(dtype=template.base.dtype, data_ptr=lambda: address)
            return make_tensordesc_arg(*(moved, layout, None)[:n_parameters])

        encode(template.base.data_ptr(), tuple(template.shape), tuple(template.strides))
        return encode
