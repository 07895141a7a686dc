"""Repeat a launcher's call from a plan, because without CUDA graphs the host bounds a small model.

What a launcher allocates and launches follows from the geometry of its arguments, never from their values. Its first
call is recorded, with every integer and the sizes and strides of every vector and matrix as `Symbol`s. The plan
then serves all calls that take the same branches, so a new token count costs only some arithmetic.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.dispatch import PLAIN_TYPES
from ..._core.layouts import CACHED_PLANS
from ...weights import FORMATS, Format
from . import triton_private
from .device import enter_context
from .launching import map_tuple, requests
from .plans import Plan, Run, is_complete, refusal, write_plan
from .stand_ins import Memory, Recording, StandIn

_Launcher = TypeVar("_Launcher", bound=Callable[..., Any])

_PLAIN_VALUES = frozenset((int, bool, float, str, Format, *FORMATS.values()))
_REFUSED: Any = object()

_plans: dict[tuple[Any, ...], list[Plan]] = {}
_runs: dict[tuple[Any, ...], Run] = {}


def _inspect(arguments: tuple[Any, ...], facts: list[Any], addresses: list[int]) -> bool:
    """Fill in all that a launcher can see of the arguments, and the tensors' addresses. False for an unknown type."""
    for argument in arguments:
        if argument is None:
            facts.append(None)
        elif (its_type := type(argument)) in PLAIN_TYPES:
            addresses.append(address := argument.data_ptr())
            facts.append((argument.shape, argument.stride(), argument.dtype, argument.get_device(), address & 15))
        elif its_type in _PLAIN_VALUES:
            facts.append(argument)
        elif not isinstance(argument, tuple) or not _inspect(argument, facts, addresses):
            return False
    return True


def _split(facts: list[Any]) -> tuple[tuple[Any, ...], list[int]]:
    """Into what a plan is made for, and the sizes that it takes as symbols."""
    kind, sizes = [], []
    for fact in facts:
        if type(fact) is int:
            sizes.append(fact)
            fact = int
        elif type(fact) is tuple and len(fact[1]) < 3:
            sizes += (*fact[0], *fact[1])
            fact = len(fact[1]), *fact[2:]
        kind.append(fact)
    return tuple(kind), sizes


def _stand_in(recording: Recording, memories: list[Memory], argument: Any) -> Any:
    """Its symbols are those of `_split`, in that order."""
    if isinstance(argument, Tensor):
        memories.append(Memory(f"arg{len(memories)}", argument.data_ptr() & 15))
        number = recording.arithmetic.input if argument.dim() < 3 else int
        shape, strides = tuple(map(number, argument.shape)), tuple(map(number, argument.stride()))
        return StandIn(recording, memories[-1], argument, shape, strides)
    if isinstance(argument, tuple):
        return map_tuple(functools.partial(_stand_in, recording, memories), argument)
    return recording.arithmetic.input(argument) if type(argument) is int else argument


def _record(launcher: Callable[..., Any], arguments: tuple[Any, ...], plans: list[Plan]) -> Any:
    """Return the call's result, and add its plan or a refusal to `plans`."""
    recording, memories = Recording(), cast(list[Memory], [])
    try:
        result = launcher(*_stand_in(recording, memories, arguments))
        if not is_complete(recording, result):
            raise NotImplementedError("its result or its launches cannot be repeated")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an error that is not due to the stand-ins comes again below
        logging.getLogger("safe_ragged").debug("%s is not replayed: %r", launcher.__name__, error)
    else:
        try:
            plans.append(write_plan(recording, memories, result))
        except (AttributeError, ImportError, LookupError, NotImplementedError, TypeError) as error:
            torch_private.give_up_shortcuts(error)
        return tuple(part and part.whole for part in result) if type(result) is tuple else result.whole
    result = launcher(*arguments)
    plans.append(refusal(recording, _REFUSED))
    return result


def is_direct(tensor: Tensor) -> bool:
    """Whether a launch for `tensor` may go straight to Triton's C launcher, as one of Inductor does."""
    return (
        torch_private.shortcuts
        and type(tensor) in PLAIN_TYPES
        and tensor.is_cuda
        and not torch.version.hip
        and not triton_private.is_watched()
    )


def replayed(launcher: _Launcher) -> _Launcher:
    """For a launcher whose first argument is a tensor, and which returns new tensors, alone or in a tuple."""

    @functools.wraps(launcher)
    def call(*arguments: Any) -> Any:
        first = arguments[0]
        facts: list[Any] = [launcher]
        addresses: list[int] = []
        if not is_direct(first) or requests.get() is not None or not _inspect(arguments, facts, addresses):
            return launcher(*arguments)
        if first.is_cuda and first.get_device() != torch_private.current_device():
            with torch.cuda.device(first.get_device()):  # a plan allocates and launches on the current one
                return call(*arguments)
        if first.dtype is torch.float32:
            facts.append(torch.backends.cuda.matmul.fp32_precision)
        run = _runs.get(key := tuple(facts))
        if run is None:
            for cache in (_runs, _plans):
                if len(cache) >= CACHED_PLANS:
                    cache.clear()
            kind, sizes = _split(facts)
            for plan in _plans.setdefault(kind, []):
                if run := plan(*sizes):
                    _runs[key] = run
                    break
            else:
                return _record(launcher, arguments, _plans.setdefault(kind, []))
        if run is _REFUSED:
            return launcher(*arguments)
        enter_context(first)
        return run(torch_private.current_stream(first.get_device()), addresses)

    return cast(_Launcher, call)
