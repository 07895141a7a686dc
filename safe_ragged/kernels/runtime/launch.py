"""Launching: on the tensor's device, with little host time, and visibly to a compiler that is tracing."""

import functools
import threading
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import PLAIN_TYPES


class Hardware(NamedTuple):
    """What the launchers need to know of a device."""

    table: str
    """The tile table that serves it."""
    processors: int
    overlap: bool
    """Whether a kernel can be launched while the one before it still runs."""


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware("generic", 4, False)
    properties = torch.cuda.get_device_properties(device)
    hopper = not torch.version.hip and properties.major == 9
    return Hardware("sm90" if hopper else "generic", properties.multi_processor_count, hopper)


def cdiv(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def power_of_two(value: int, at_least: int = 1) -> int:
    """The smallest power of two that is no less than either argument."""
    return 1 << (max(value, at_least) - 1).bit_length()


def strides(tensor: Tensor | None, n_dims: int) -> tuple[int, ...]:
    return (0,) * n_dims if tensor is None else tensor.stride()


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Come first in a kernel: wait until the kernel before has finished, and let the next one be launched."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def _variant(argument: Any) -> Any:
    """All that Triton may specialise a kernel on, for NVIDIA."""
    if type(argument) is int:
        return 1 if argument == 1 else 2 + (argument & 15 == 0) + 2 * (argument >= 2**31)
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() & 15 == 0
    if argument is None or type(argument) is float:
        return type(argument)
    return argument.base.dtype, *argument.block_shape


def _compile_and_run(kernel: Any, grid: tuple[int, int], arguments: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    """Tuned tiles fill shared memory, and other strides or another Triton can need more. Stages change no result."""
    try:
        return kernel[grid](*arguments, **constants)
    except triton.OutOfResources:
        if constants.get("num_stages", 1) == 1:
            raise
    return _compile_and_run(kernel, grid, arguments, constants | {"num_stages": constants["num_stages"] - 1})


class Compiled:
    """A compiled kernel, with what Triton's launcher takes before and after its arguments."""

    def __init__(self, binary: Any, constexprs: list[Any]) -> None:
        self.binary, self.constexprs, self.launcher = binary, constexprs, binary.run
        self.handles = binary.function, binary.packed_metadata, None, None, None


class _ThisThread(threading.local):
    recorder: Any = None
    """Set while `replay` records a call."""
    has_context = False


this_thread = _ThisThread()


def is_direct(tensor: Tensor) -> bool:
    """Whether a launch for `tensor` may go straight to Triton's launcher, as one of Inductor does."""
    if type(tensor) not in PLAIN_TYPES:
        return False
    if not tensor.is_cuda or torch.version.hip or tensor.get_device() != torch._C._cuda_getDevice():
        return False
    hooks = triton.knobs.runtime.launch_enter_hook
    return not getattr(hooks, "calls", hooks)  # no profiler listens


def _enter_context(tensor: Tensor) -> None:
    """A new thread has no CUDA context, and Triton encodes descriptors before it sees to that."""
    if not this_thread.has_context and tensor.is_cuda:
        torch.cuda.set_device(tensor.device)
        this_thread.has_context = True


def current_stream(tensor: Tensor) -> int:
    """For a tensor on the current device."""
    _enter_context(tensor)
    return torch._C._cuda_getCurrentRawStream(tensor.get_device())


def _with_overlap(kernel: Any, device: torch.device, follows: bool, constants: dict[str, Any]) -> dict[str, Any]:
    if "OVERLAP" not in kernel.arg_names:
        return constants
    return constants | ({"OVERLAP": True, "launch_pdl": follows} if hardware(device).overlap else {"OVERLAP": False})


_TRACED = torch.device("meta")  # Inductor launches the kernel itself, and never early
_compiled: dict[tuple[Any, ...], Compiled] = {}


def launch(
    kernel: Any, grid: tuple[int, int], *arguments: Any, follows: bool = True, **constants: Any
) -> Compiled | None:
    """Run `kernel`, whose first argument is a tensor that a launcher allocated.

    `constants` are its constexprs and Triton's options. A kernel that calls `await_inputs` gets `OVERLAP` here, and is
    launched early if it `follows` one of ours. The result, if any, can repeat the launch.
    """
    first = arguments[0]
    output = first if isinstance(first, Tensor) else first.base
    if type(output) is not Tensor:  # fake or functional, inside a `triton_op`
        torch.library.wrap_triton(kernel)[grid](*arguments, **_with_overlap(kernel, _TRACED, follows, constants))
        return None
    if grid[0] == 0 or grid[1] == 0:
        return None
    if not is_direct(output):
        with torch.cuda.device_of(output):
            _enter_context(output)
            _compile_and_run(kernel, grid, arguments, _with_overlap(kernel, output.device, follows, constants))
        if this_thread.recorder:
            this_thread.recorder.is_complete = False
        return None
    # Finding the compiled kernel here halves the host time of a launch.
    key = (kernel.fn, output.get_device(), follows, *map(_variant, arguments), *constants.values())
    if (found := _compiled.get(key)) is None:
        _enter_context(output)
        constants = _with_overlap(kernel, output.device, follows, constants)
        binary = _compile_and_run(kernel, grid, arguments, constants)
        found = _compiled[key] = Compiled(binary, [constants[name] for name in kernel.arg_names[len(arguments) :]])
    else:
        found.launcher(*grid, 1, current_stream(output), *found.handles, *arguments, *found.constexprs)
    if this_thread.recorder:
        this_thread.recorder.add(found, grid, arguments)
    return found
