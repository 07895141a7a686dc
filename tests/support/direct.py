"""Replays without a GPU: a launcher that takes addresses, as Triton's C launcher does, and runs the interpreter."""

import contextlib
import ctypes
import dataclasses
from types import SimpleNamespace
from unittest import mock

import torch

from safe_ragged._core import torch_private
from safe_ragged._core.dispatch import PLAIN_TYPES
from safe_ragged.kernels.runtime import launching, replay, triton_private


def _tensor_at(address, dtype):
    """An address has no length, so the interpreter sees no stray access here."""
    return torch.frombuffer((ctypes.c_char * 2**30).from_address(address or 16), dtype=dtype)


def _restorer(argument):
    """From what a replay passes for this argument to what the interpreter takes. It keeps no tensor."""
    if isinstance(argument, torch.Tensor):
        return lambda address, dtype=argument.dtype: _tensor_at(address, dtype)
    if not isinstance(argument, tuple):
        return lambda value: value
    parts, make = [*map(_restorer, argument)], getattr(type(argument), "_make", tuple)
    return lambda values: make(restore(value) for restore, value in zip(parts, values, strict=True))


def _compile_and_run(kernel, grid, arguments, constants):
    kernel[grid](*arguments, **constants)
    return SimpleNamespace(run=None, kernel=kernel, restore=_restorer(arguments), n_arguments=len(arguments))


class _Direct:
    head, is_nested = (), False

    def __init__(self, binary):
        self.binary = binary

    def function(self, x, y, z, stream, *given):
        n = self.binary.n_arguments
        self.binary.kernel[x, y](*self.binary.restore(given[:n]), *given[n:])

    def encoder(self, position, descriptor):
        def encode(address, shape, strides):
            base = _tensor_at(address, descriptor.base.dtype)
            return [dataclasses.replace(descriptor, base=base, shape=shape, strides=strides).for_triton()]

        return encode


@contextlib.contextmanager
def direct_launches():
    """Inside `interpret`, send CPU tensors the way that those on the current GPU go."""
    cuda_names = {
        "current_stream": lambda device: 0,
        "empty_on_current_device": lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
    }
    with (
        mock.patch.object(launching, "_compile_and_run", _compile_and_run),
        mock.patch.object(triton_private, "Direct", _Direct),
        mock.patch.object(replay, "is_direct", lambda tensor: torch_private.shortcuts and type(tensor) in PLAIN_TYPES),
        mock.patch.multiple(torch_private, create=True, **cuda_names),
    ):
        yield
