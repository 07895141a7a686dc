"""The one way to allocate and to launch: on the tensor's device, and visibly to whatever traces or records the call."""

import dataclasses
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor

from .descriptors import Descriptor
from .device import enter_context, hardware
from .plans import Launched, describe
from .stand_ins import StandIn, dense_strides
from .symbols import Symbol, value_of

requests: ContextVar[list[Any] | None] = ContextVar("requests", default=None)
"""While this holds a list, a launch only compiles its kernel and adds it there, and every result is zeros."""


def cdiv(value: int, divisor: int) -> int:
    return (value + (divisor - 1)) // divisor


def power_of_two(value: int, at_least: int = 1) -> int:
    """The smallest power of two that is no less than `value` and `at_least`, itself one."""
    result = at_least
    while result < value:  # comparisons, so that a recording serves all values with this result
        result *= 2
    return result


def strides(tensor: Tensor | None, n_dims: int) -> tuple[int, ...]:
    return (0,) * n_dims if tensor is None else tensor.stride()


def empty(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, strides: Sequence[int] | None = None
) -> Any:
    """An uninitialised tensor on the device of `like`, by default dense and of its dtype."""
    dtype, strides = dtype or like.dtype, strides or dense_strides(shape)
    if isinstance(like, StandIn):
        return like.allocate(tuple(shape), tuple(strides), dtype)
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=like.device)
    return tensor if requests.get() is None else tensor.zero_()


def map_tuple(function: Callable[[Any], Any], items: Any) -> Any:
    """A tuple or named tuple of the results."""
    return type(items)(*map(function, items)) if hasattr(items, "_fields") else tuple(map(function, items))


class _Constant(triton.language.constexpr, dict):
    """For a compilation hook, Triton writes constants as JSON, which takes no plain constexpr."""

    def __init__(self, value: object) -> None:
        triton.language.constexpr.__init__(self, value)
        dict.__init__(self, constexpr=self.value)


def as_constants(record: Any) -> Any:
    """A named tuple whose fields a Gluon kernel can hand on to its warps."""
    return map_tuple(_Constant, record)


def present(value: Any) -> Any:
    """`value` with its stand-ins and symbols as they are in this call."""
    if isinstance(value, StandIn):
        return value.tensor()
    if isinstance(value, Descriptor):
        geometry = {name: present(tuple(getattr(value, name))) for name in ("shape", "strides")}
        return dataclasses.replace(value, base=present(value.base), **geometry).for_triton()
    return map_tuple(present, value) if isinstance(value, tuple) else value_of(value)


def _compile_and_run(kernel: Any, grid: tuple[int, int], arguments: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    """Tuned tiles fill shared memory, and other strides or another Triton can need more. Stages change no result."""
    try:
        return kernel[grid](*arguments, **constants)
    except triton.OutOfResources:
        if constants.get("num_stages", 1) == 1:
            raise
    return _compile_and_run(kernel, grid, arguments, constants | {"num_stages": constants["num_stages"] - 1})


def launch(kernel: Any, grid: tuple[int, int], *arguments: Any, follows: bool = True, **constants: Any) -> None:
    """Run `kernel`, whose first argument is a tensor from `empty`, or its descriptor.

    `constants` are its constexprs and Triton's options. A kernel that calls `await_inputs` gets `OVERLAP` here, and is
    launched early if it `follows` one of ours.
    """
    output: Any = arguments[0].base if isinstance(arguments[0], Descriptor) else arguments[0]
    is_traced = type(output) not in (Tensor, StandIn)  # fake or functional, inside a `triton_op`
    if "OVERLAP" in kernel.arg_names:
        overlap = not is_traced and hardware(output).overlap  # Inductor launches a kernel itself, and never early
        constants |= {"OVERLAP": True, "launch_pdl": follows} if overlap else {"OVERLAP": False}
    if is_traced:
        torch.library.wrap_triton(kernel)[grid](*arguments, **constants)
        return
    if grid[0] == 0 or grid[1] == 0:
        return
    constants = {name: int(value) if type(value) is Symbol else value for name, value in constants.items()}
    constants["sanitize_overflow"] = False  # those checks slow compiling, and only debug mode would keep them
    tensor = output.whole if isinstance(output, StandIn) else output
    with torch.cuda.device_of(tensor):
        if (requested := requests.get()) is not None:
            requested.append(kernel.warmup(*present(arguments), grid=grid, **constants))
            return
        enter_context(tensor)
        binary = _compile_and_run(kernel, present(grid), present(arguments), constants)
    if isinstance(output, StandIn):
        constexprs = [constants[name] for name in kernel.arg_names[len(arguments) :]]
        output.recording.steps.append(Launched(binary, grid, describe(kernel, arguments), constexprs))
