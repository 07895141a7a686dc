"""Run Triton kernels on CPU tensors, also under `torch.compile`, with every access checked.

`TRITON_INTERPRET=1` replaces each kernel with an object that Dynamo cannot trace. Here kernels stay as they are, so
tracing and functionalization run as for a GPU, and only the launch goes to the interpreter. That works with the
`eager` and `aot_eager` back ends; Inductor has no CPU target for Triton. It patches private names of Triton and
PyTorch, which is why it is not part of the library.
"""

import contextlib
import functools
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.utils._triton
import triton
import triton.experimental.gluon  # a first launch would import it, and it would keep the patched `tl.core`
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from . import ampere

_Builder = interpreter.InterpreterBuilder


class StandInDriver:
    """All that compiling a kernel, or analysing its writes, asks of a driver."""

    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target  # Triton keeps one cache of kernels for each value

    def get_current_stream(self, device):
        return None


@contextlib.contextmanager
def pretend_gpu(target=None):
    """Let Triton and PyTorch believe in a GPU."""
    driver = StandInDriver(target or GPUTarget("cuda", 90, 32))
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(torch.utils._triton, "has_triton", lambda *args, **kwargs: True),
    ):
        yield


@dataclass
class Log:
    launches: list = field(default_factory=list)
    """The name of each kernel that ran."""
    strays: list = field(default_factory=list)
    """(kernel, "load" or "store", count) for accesses outside the storages of the launch's arguments."""
    extents: list = field(default_factory=list)

    def inside(self, kind, pointers, mask):
        """Record the stray lanes and mask them off, so that the process survives."""
        addresses = pointers.data.astype(np.int64)
        active = (mask if isinstance(mask, np.ndarray) else mask.data).astype(bool)
        allowed = np.zeros(addresses.shape, dtype=bool)
        for start, end in self.extents:
            allowed |= (start <= addresses) & (addresses < end)
        if count := int((active & ~allowed).sum()):
            self.strays.append((self.launches[-1], kind, count))
        return interpreter.TensorHandle(active & allowed, tl.int1)


@functools.cache
def _twin(function):
    return interpreter.InterpretedFunction(function)


def _call_helper(kernel, *args, **kwargs):
    return _twin(kernel.fn).rewrite()(*args, **kwargs)


def _patch_language(function, original=interpreter._patch_lang):
    """For the kernel and for Triton's own helpers, which use `tl.core`. To patch at each helper's call is slow."""
    return original(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))


_scalar_numpy_dtype = functools.cache(interpreter._get_np_dtype)  # it builds its table at each call


def _numpy_dtype(dtype):
    return _scalar_numpy_dtype(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _bfloat16_patches():
    """NumPy has no bfloat16: the interpreter would multiply its bits, and round to it by truncating."""
    cast, dot = _Builder.cast_impl, _Builder.create_dot

    def rounding_cast(self, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(self, _widen(source), dtype)
        rounded = torch.from_numpy(np.array(_widen(source).data, dtype=np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def wide_dot(self, a, b, *rest):
        a, b = (interpreter.TensorHandle(_widen(t).data.astype(np.float32), tl.float32) for t in (a, b))
        return dot(self, a, b, *rest)

    return [
        mock.patch.object(_Builder, "cast_impl", rounding_cast),
        mock.patch.object(_Builder, "create_dot", wide_dot),
    ]


@contextlib.contextmanager
def interpret():
    """Send every launch to the interpreter, and yield the `Log`.

    Atomics are not watched, and an access that lands in another argument of the same launch passes.
    """
    log = Log()
    load, store = _Builder.create_masked_load, _Builder.create_masked_store
    builder = interpreter.interpreter_builder

    def launch(kernel, *args, grid, warmup, **kwargs):
        values = [value.base if hasattr(value, "block_shape") else value for value in tree_leaves((args, kwargs))]
        storages = [value.untyped_storage() for value in values if isinstance(value, torch.Tensor)]
        log.extents = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        log.launches.append(kernel.fn.__name__)
        with mock.patch.object(JITFunction, "__call__", _call_helper), np.errstate(all="ignore"):
            _twin(kernel.fn).run(*args, grid=grid, warmup=warmup, **kwargs)

    def checked_load(self, pointers, mask, *args, **kwargs):
        return load(self, pointers, log.inside("load", pointers, mask), *args, **kwargs)

    def checked_store(self, pointers, value, mask, *args, **kwargs):
        return store(self, pointers, value, log.inside("store", pointers, mask), *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for patch in (
            pretend_gpu(),
            mock.patch.object(JITFunction, "run", launch),
            mock.patch.object(_Builder, "create_masked_load", checked_load),
            mock.patch.object(_Builder, "create_masked_store", checked_store),
            # The arguments are on the CPU already, and copying them back would count as a write to every input.
            mock.patch.object(interpreter.GridExecutor, "_restore_args_dev", lambda *args: None),
            mock.patch.object(interpreter, "_patch_lang", _patch_language),
            mock.patch.object(interpreter, "_get_np_dtype", _numpy_dtype),
            mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
            # `store_ragged` adds a shape to a list, which only the compiler allows.
            mock.patch.object(tl.tuple, "__radd__", lambda self, other: [*other, *self], create=True),
            # Outside debug mode, Triton tests each integer operation for overflow and then drops the answer.
            mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug)),
            *_bfloat16_patches(),
            *ampere.patches(),
        ):
            stack.enter_context(patch)
        yield log
