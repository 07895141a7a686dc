"""Memory that shows when it is read before it is written."""

import contextlib

import torch


@contextlib.contextmanager
def poisoned_memory():
    """Make `torch.empty` return NaN, or the largest integer."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
