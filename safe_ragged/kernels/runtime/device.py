"""What the launchers need to know of a device."""

import functools
import threading
from typing import NamedTuple

import torch
import triton
from torch import Tensor


class Hardware(NamedTuple):
    table: str
    """The tile table that serves it."""
    sms: int
    overlap: bool
    """Whether it has programmatic dependent launch: a kernel can start while the one before it still runs."""
    shared: int = 0
    """The bytes of shared memory that a program may use, if it is NVIDIA's, and otherwise 0."""


@functools.cache
def _describe(device: torch.device) -> Hardware:
    if device.type != "cuda" or triton.knobs.runtime.interpret:
        return Hardware("generic", 4, False)
    properties = torch.cuda.get_device_properties(device)
    hopper = not torch.version.hip and properties.major == 9
    shared = 0 if torch.version.hip else properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Hardware("sm90" if hopper else "generic", properties.multi_processor_count, hopper, shared)


def hardware(tensor: Tensor) -> Hardware:
    return _describe(tensor.device)


class _ThisThread(threading.local):
    has_context = False


_this_thread = _ThisThread()


def enter_context(tensor: Tensor) -> None:
    """A new thread has no CUDA context, and Triton encodes TMA descriptors before it sees to that."""
    if not _this_thread.has_context and tensor.is_cuda:
        torch.cuda.set_device(tensor.device)
        _this_thread.has_context = True
