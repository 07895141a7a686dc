"""Direct launches without a GPU: a launcher that takes addresses, as Triton's does, and runs the interpreter."""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from safe_ragged.kernels.runtime import launch, plans, prepared, records


def _tensor_at(address, dtype):
    """An address has no length, so the interpreter sees no stray access here."""
    return torch.frombuffer((ctypes.c_char * 2**30).from_address(address or 16), dtype=dtype)


def _restore(argument, dtype):
    if isinstance(argument, TensorDescriptor):
        return prepared.descriptor_of(vars(argument), _tensor_at(argument.base.data_ptr(), argument.base.dtype))
    return _tensor_at(argument, dtype) if dtype and isinstance(argument, int) else argument


def _compile_and_run(kernel, grid, arguments, constants):
    dtypes = [getattr(argument, "dtype", None) for argument in arguments]

    def launcher(x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *given):
        with torch._C._DisableTorchDispatch():  # the interpreter's own tensors are no part of a recorded call
            kernel[x, y](*map(_restore, given, dtypes), *given[len(dtypes) :])

    with torch._C._DisableTorchDispatch():
        kernel[grid](*arguments, **constants)
    return SimpleNamespace(run=launcher, function=None, packed_metadata=None, metadata=None)


@contextlib.contextmanager
def direct_launches():
    """Inside `interpret`, send CPU tensors the way that those on the current GPU go."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(launch, "_compile_and_run", _compile_and_run))
        for module in (launch, plans, records):
            stack.enter_context(mock.patch.object(module, "is_direct", lambda tensor: True))
            stack.enter_context(mock.patch.object(module, "current_stream", lambda tensor: 0))
        yield
