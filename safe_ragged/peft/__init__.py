"""PEFT's LoRA adapters on a model's experts, run without merging them."""

from __future__ import annotations

try:
    import peft

    if tuple(int(part) for part in peft.__version__.split(".")[:2]) < (0, 22):
        raise ImportError(f"found PEFT {peft.__version__}")
except ImportError as error:
    raise ImportError(f"safe_ragged.peft needs PEFT 0.22 or later: {error}") from error

from . import hooks  # noqa: F401  (an unpickled model needs them too)
from .patching import patch, unpatch

__all__ = ["patch", "unpatch"]
