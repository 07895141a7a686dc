"""From a recording to the Python code that repeats it. For a function that sums rows, the code is:

def bind(i0, i1, ...):                    # the sizes of a call
    n0 = i0 * 8
    if not n0 <= 1024: return None        # another plan has to serve them
    def run(stream, addresses):
        arg0, arg1, = addresses
        new0_ = empty((i0, i1), (i1, 1), c0); new0 = new0_.data_ptr()
        c1(i0, 1, 1, stream, ..., new0, arg0, arg1, n0, ...)
        return new0_
    return run
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ..._core import torch_private
from . import triton_private
from .descriptors import Descriptor
from .stand_ins import Memory, Recording, StandIn
from .symbols import Symbol, value_of

Run = Callable[[int, list[int]], Any]
"""From a stream and the addresses of the argument tensors to the call's result."""
Plan = Callable[..., Run | None]
"""From the sizes of a call to its `Run`, or to None if they take other branches than the recording took."""

_ALIGNMENT = 512  # as PyTorch's allocator has it
_MOST_SHARED_BYTES = 2**26


@dataclass(frozen=True)
class Address:
    """Where a stand-in lies. It keeps no tensor alive."""

    memory: Memory
    offset: int

    def __repr__(self) -> str:
        return self.memory.name + ("" if type(self.offset) is int and self.offset == 0 else f" + {self.offset}")


@dataclass
class Launched:
    binary: Any
    grid: tuple[int, int]
    arguments: list[Any]
    """From `describe`."""
    constexprs: list[Any]


def _describe(argument: Any, is_specialised: bool) -> Any:
    if isinstance(argument, StandIn):
        argument.is_aligned()
        return Address(argument.memory, argument.offset * argument.element_size())
    if isinstance(argument, Descriptor):
        stand_in: Any = argument.base
        address = stand_in.tensor().data_ptr()
        base: Any = SimpleNamespace(dtype=stand_in.dtype, data_ptr=lambda: address)  # all that Triton asks of a tensor
        return dataclasses.replace(argument, base=base), _describe(stand_in, True)
    if isinstance(argument, tuple):
        return [_describe(part, True) for part in argument]
    if type(argument) is Symbol:
        _ = argument < 2**31, is_specialised and (argument == 1 or argument % 16 == 0)
    elif argument is not None and type(argument) not in (int, float, bool):
        raise NotImplementedError(f"a {type(argument).__name__} as a kernel's argument is not recorded")
    return argument


def describe(kernel: Any, arguments: Sequence[Any]) -> list[Any]:
    """A launch's arguments without their tensors: a tuple is a list, and a descriptor a pair with its `Address`.

    It makes each comparison by which Triton chose this binary, so that the plan has it as a condition.
    """
    if any(at < len(arguments) for at in triton_private.constexprs(kernel)):
        raise NotImplementedError("a constexpr that is passed by position is not recorded")
    names = triton_private.unspecialised(kernel)
    return [_describe(argument, name not in names) for argument, name in zip(arguments, kernel.arg_names, strict=False)]


def _memories(value: Any) -> list[Memory]:
    if isinstance(value, (list, tuple)):
        return [memory for part in value for memory in _memories(part)]
    return [value.memory] if isinstance(value, (Address, StandIn)) else []


def is_complete(recording: Recording, result: Any) -> bool:
    """Whether a plan can repeat the launches and return `result`: whole allocations and None, alone or in a tuple."""
    launches = [step for step in recording.steps if isinstance(step, Launched)]
    if any(triton_private.needs_wrappers(step.binary) for step in launches):
        return False
    parts = [part for part in (result if type(result) is tuple else [result]) if part is not None]
    return all(isinstance(part, StandIn) and part.is_allocation() for part in parts)


@functools.lru_cache(maxsize=8192)
def _encode(encoder: triton_private.Encoder, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Weights stay where they are, and PyTorch's allocator hands out the same few addresses again."""
    return encoder(address, shape, strides)


class _Writer:
    """Collects the statements of `run`, and the objects that they name."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {"encode": _encode}
        self.statements: list[str] = []

    def source(self, value: Any) -> str:
        if isinstance(value, list):
            return "(" + "".join(f"{self.source(part)}, " for part in value) + ")"
        if value is None or type(value) in (int, bool, Symbol, Address):
            return repr(value)
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def allocate(self, name: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> None:
        call = self.source(torch_private.empty_on_current_device) + self.source([list(shape), list(strides), dtype])
        self.statements.append(f"{name}_ = {call}; {name} = {name}_.data_ptr()")

    def launch(self, step: Launched) -> None:
        direct, sources, n_descriptors = triton_private.Direct(step.binary), [], 0
        self.source(direct)  # keeps the binary loaded
        for argument in step.arguments:
            if isinstance(argument, tuple):
                descriptor, address = argument
                shape, strides = list(descriptor.shape), list(descriptor.strides)
                present = dataclasses.replace(
                    descriptor, shape=[*map(value_of, shape)], strides=[*map(value_of, strides)]
                )
                sources.append(
                    "*encode" + self.source([direct.encoder(n_descriptors, present), address, shape, strides])
                )
                n_descriptors += 1
            else:
                sources.append(self.source(argument))
        arguments = "".join(f"{source}, " for source in (*sources, *map(self.source, step.constexprs)))
        head = ", ".join([*map(self.source, step.grid), "1", "stream", *map(self.source, direct.head)])
        self.statements.append(
            f"{self.source(direct.function)}({head}, {f'({arguments})' if direct.is_nested else arguments})"
        )


def _plan(recording: Recording, scope: dict[str, Any], statements: list[str]) -> Plan:
    sizes = recording.arithmetic
    body = [*sizes.statements, *statements]
    exec(f"def bind({', '.join(sizes.inputs)}):\n    " + "\n    ".join(body), scope)
    return scope["bind"]


def refusal(recording: Recording, run: Any) -> Plan:
    """A plan that gives `run` for all sizes that get as far as an unfinished recording got."""
    return _plan(recording, {"run": run}, ["return run"])


def _n_bytes(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    """Of an allocation, which is dense in some order of its dimensions."""
    return (math.prod(shape) * dtype.itemsize + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def write_plan(recording: Recording, arguments: Sequence[Memory], result: Any) -> Plan:
    """Memory is allocated where the launcher did so, and freed after its last use."""
    writer, results = _Writer(), _memories(result)
    launches = [step for step in recording.steps if isinstance(step, Launched)]
    last_use = {memory: step for step in launches for memory in _memories(step.arguments) if memory not in results}
    writer.statements.append(f"[{', '.join(memory.name for memory in arguments)}] = addresses")

    # One allocation holds all scratch of a small call, and the indices of a large one.
    scratch = {memory: memory.layout for memory in last_use if memory.layout}
    is_small = sum(_n_bytes(*layout) for layout in scratch.values()) <= _MOST_SHARED_BYTES
    shared, n_bytes = {}, 0
    for memory, layout in scratch.items():
        if is_small or layout[2] == torch.int32:
            shared[memory] = n_bytes
            n_bytes += _n_bytes(*layout)
    if shared:
        writer.allocate("scratch", [n_bytes], [1], torch.uint8)
        writer.statements += [f"{memory.name} = scratch + {offset}" for memory, offset in shared.items()]

    for step in recording.steps:
        if isinstance(step, Launched):
            writer.launch(step)
            ended = [memory for memory, last in last_use.items() if last is step and memory not in shared]
            writer.statements += [f"del {memory.name}_" for memory in ended if memory.layout]
        elif step in results or (step in last_use and step not in shared):
            writer.allocate(step.name, *step.layout)

    names = [
        "None" if part is None else f"{part.memory.name}_" for part in (result if type(result) is tuple else [result])
    ]
    writer.statements.append("return " + ", ".join(names) + "," * (type(result) is tuple))
    run = ["def run(stream, addresses):", *(f"    {statement}" for statement in writer.statements), "return run"]
    return _plan(recording, writer.scope, run)
