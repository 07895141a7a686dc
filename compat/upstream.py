"""Which upstream is installed, and whether it can serve a call."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from safe_ragged.dispatch import is_plain_eager

PACKAGE = "triton_kernels"
MAKE = "make_ragged_tensor_metadata"
# Each of these has a module of its own name.
KERNELS = ("topk", "matmul", "reduce", "swiglu")

Generation = Literal["routing", "matmul_ogs", "matmul"]

_SUPPORT = (
    "topk and the metadata work without upstream; matmul, reduce and swiglu need the generation with "
    "`triton_kernels.matmul`, from the python/triton_kernels folder of Triton's repository"
)


@dataclass(frozen=True)
class Installation:
    """What was found under upstream's name."""

    summary: str
    generation: Generation | None = None
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """Upstream's own functions, taken before `patch` can rebind them."""


def _failure(error: Exception) -> str:
    return f"fails to import ({type(error).__name__}: {error})"


def find() -> Installation:
    """Import upstream if it is there. The generation is read from file names, so a namesake is never imported."""
    try:
        spec = importlib.util.find_spec(PACKAGE)
    except (ImportError, ValueError) as error:
        return Installation(f"{PACKAGE} {_failure(error)}")
    if spec is None:
        return Installation(f"{PACKAGE} is not installed")
    modules = {module.name for module in pkgutil.iter_modules(spec.submodule_search_locations or [])}
    generation: Generation
    if {"matmul", "tensor", "topk"} <= modules:
        generation, title = "matmul", f"{PACKAGE} with ragged metadata and `matmul`"
    elif {"matmul_ogs", "routing"} <= modules:
        return Installation(f"{PACKAGE} with `routing` and `matmul_ogs` (Triton 3.5) has no ragged metadata", "routing")
    elif "matmul_ogs" in modules:
        generation, title = "matmul_ogs", f"{PACKAGE} with ragged metadata and `matmul_ogs` (Triton 3.6)"
    else:
        return Installation(f"the installed {PACKAGE} is not Triton's, but an unrelated package of that name")

    functions = {}
    try:
        functions[MAKE] = getattr(importlib.import_module(f"{PACKAGE}.tensor"), MAKE)
        if generation == "matmul":
            functions.update({name: getattr(importlib.import_module(f"{PACKAGE}.{name}"), name) for name in KERNELS})
    except Exception as error:  # against another Triton than its own, upstream fails in many ways
        return Installation(f"{title} {_failure(error)}", generation, functions)
    return Installation(f"{title} is installed", generation, functions)


found = find()


def require(name: str) -> None:
    """Raise `ImportError` unless upstream's function `name` is there."""
    if name not in found.functions:
        raise ImportError(f"compat needs upstream's {name}, but {found.summary}. Supported: {_SUPPORT}.")


def is_on_current_gpu(tensor: Tensor) -> bool:
    """Upstream launches on the current device, wherever its arguments are."""
    return tensor.is_cuda and tensor.device.index == torch.cuda.current_device()


def obstacle(name: str, tensor: Tensor) -> str | None:
    """Why upstream's function `name` cannot serve `tensor` now, or None if it can."""
    if not is_plain_eager(tensor):
        return "the call is being traced"
    if name not in found.functions:
        return found.summary
    if not is_on_current_gpu(tensor):
        return "the tensor is not on the current GPU"
    if tensor.numel() == 0:
        return "the tensor is empty"
    return None


def data_of(value: Any) -> Any:
    """The `torch.Tensor` inside upstream's wrapper class. Anything else passes unchanged."""
    return value if isinstance(value, Tensor) or not hasattr(value, "storage") else value.storage.data
