"""The answer to "which implementation is in use, and why?"."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from . import patching, upstream
from .generations.ragged import make_obstacle
from .installation import Generation


@dataclass(frozen=True)
class Status:
    """Who makes the metadata, and what is installed. `str` gives it in one line."""

    implementation: Literal["upstream", "safe_ragged"]
    reason: str
    """Why that one, in words."""
    installed: str
    """What was found under upstream's name, in words."""
    generation: Generation | None
    """Upstream's generation, named after its telling module; None without upstream."""
    patched: bool
    """Whether `patch` is in force."""

    def __str__(self) -> str:
        reason = "" if self.reason == self.installed else f" ({self.reason})"
        return f"{self.installed}{', patched' if self.patched else ''}; compat uses {self.implementation}{reason}"


def status(slice_sizes: Tensor | None = None, *, check: bool = False) -> Status:
    """Say who would serve `make_ragged_tensor_metadata` here and now.

    Args:
        slice_sizes: The tensor in question. By default, one on the current GPU if there is one.
        check: As in that call.
    """
    if slice_sizes is None:
        slice_sizes = torch.empty(1, dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu")
    elif not isinstance(slice_sizes, Tensor):
        raise TypeError(f"slice_sizes: expected a torch.Tensor or None, got {type(slice_sizes).__name__}")
    obstacle = make_obstacle(upstream.found, slice_sizes, check)
    return Status(
        implementation="upstream" if obstacle is None else "safe_ragged",
        reason=obstacle or "an eager call on the GPU",
        installed=upstream.found.summary,
        generation=upstream.found.generation,
        patched=patching.is_patched(),
    )
