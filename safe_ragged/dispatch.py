"""Which back end serves a tensor, and whether a call may go round PyTorch's dispatcher."""

from __future__ import annotations

import functools
import hashlib
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

from . import reference
from .formats import PLAIN_TYPES

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def _load_kernels() -> ModuleType | None:
    try:
        import triton
    except ImportError:
        return None
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < (3, 6):
        return None
    return importlib.import_module(".kernels", __package__)


_forced = os.environ.get("SAFE_RAGGED_BACKEND") or None
if _forced not in (None, "triton", "torch"):
    raise ValueError(f"SAFE_RAGGED_BACKEND: expected 'triton' or 'torch', got {_forced!r}")
_kernels = None if _forced == "torch" else _load_kernels()
if _forced == "triton" and _kernels is None:
    raise ImportError("SAFE_RAGGED_BACKEND=triton needs Triton 3.6 or later, which is not installed")


def backend_for(tensor: Tensor) -> Any:
    """Return `kernels` or `reference`. The two modules have the same functions."""
    if _kernels is None or _forced == "torch" or tensor.dtype == torch.float64:
        return reference
    return _kernels if tensor.is_cuda or (_forced == "triton" and not tensor.is_meta) else reference


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let the kernels repeat an operator's function from a record of its launches."""

    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        backend = backend_for(arguments[0])
        return function(*arguments) if backend is reference else backend.replay(function, arguments)

    return wrapper


def _source_digest() -> str:
    root = Path(__file__).parent
    sources = [*sorted(root.glob("*.py")), *sorted(root.glob("kernels/*.py")), *sorted(root.glob("reference/*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


_DIGEST = _source_digest()


def build_for(tensor: Tensor) -> str:
    """Name the code that serves `tensor`.

    PyTorch's cache on disk knows an inlined operator only by its arguments. Without this one, a graph would keep the
    kernels of another release or back end.
    """
    return f"{backend_for(tensor).NAME}-{_DIGEST}"


def is_plain_eager(*tensors: Tensor | None) -> bool:
    """Whether the tensors hold real values, and nothing traces or intercepts the operations on them."""
    if torch.compiler.is_compiling():
        return False
    if (
        # Set in a frame that Dynamo skipped, whose callees it still traces.
        eval_frame.get_eval_frame_callback() is not None
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_meta or tensor.is_neg()):
            return False
    return True


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on these tensors."""
    return torch.is_grad_enabled() and any([tensor is not None and tensor.requires_grad for tensor in tensors])


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def can_skip_operator(*tensors: Tensor | None) -> bool:
    """Whether an operator's function may be called directly, which saves tens of microseconds."""
    # Either way a tangent would be dropped without a word.
    if forward_ad._current_level >= 0 and any(t is not None and _has_tangent(t) for t in tensors):
        raise NotImplementedError("safe_ragged has no forward-mode derivatives: use backward() or torch.autograd.grad")
    return is_plain_eager(*tensors) and not needs_grad(*tensors)


def require(holds: Tensor, message: str, *, may_wait: bool = True) -> None:
    """Raise `ValueError` unless the boolean `holds` is true; assert on the device where the host cannot look."""
    readable = is_plain_eager(holds) and (
        holds.is_cpu or (may_wait and not (holds.is_cuda and torch.cuda.is_current_stream_capturing()))
    )
    if not readable:
        torch._assert_async(holds, message)
    elif not holds:
        raise ValueError(message)


def autocast(*tensors: Any) -> list[Any]:
    """Cast the operands of a matmul as autocast would cast those of `linear`. Other values pass unchanged."""
    device_type = tensors[0].device.type if isinstance(tensors[0], Tensor) else "meta"
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device_type)
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return [t.to(dtype) if isinstance(t, Tensor) and t.dtype in eligible else t for t in tensors]
