"""Compile kernels for a GPU that is not there, with the arguments that the library would launch them with."""

import contextlib
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from safe_ragged._ops import backend
from safe_ragged.kernels.runtime import device, replay
from tests.support.interpreter import pretend_gpu

# The target, and the shared memory that a program may use on it.
GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "sm_120": (GPUTarget("cuda", 120, 32), 99 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


@contextlib.contextmanager
def compile_only(gpu):
    """Turn each launch into a compilation for `gpu`, or for the present one if None. Yield the compiled kernels."""
    compiled, run, empty = [], JITFunction.run, torch.empty_strided
    hardware = device.Hardware("sm90" if gpu == "sm_90" else "generic", 132, gpu == "sm_90")

    def warm_up(kernel, *args, grid, warmup, **kwargs):
        compiled.append(run(kernel, *args, grid=grid, warmup=True, **kwargs))
        return compiled[-1]

    with (
        pretend_gpu(GPUS[gpu][0]) if gpu else contextlib.nullcontext(),
        mock.patch.object(replay, "is_direct", lambda tensor: False),
        mock.patch.object(JITFunction, "run", warm_up),
        mock.patch.object(backend, "_forced", "triton"),
        # No kernel runs, and PyTorch still indexes with the results.
        mock.patch.object(torch, "empty_strided", lambda *args, **options: empty(*args, **options).zero_()),
        mock.patch.object(device, "_describe", lambda device: hardware) if gpu else contextlib.nullcontext(),
    ):
        yield compiled
