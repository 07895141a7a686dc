"""How a call reaches its operator: whether it may go round PyTorch's dispatcher, and what autocast makes of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import torch_private
from .formats import PLAIN_TYPES


def is_plain_eager(*tensors: Tensor | None) -> bool:
    """Whether the tensors hold real values, and nothing traces or intercepts the operations on them."""
    if torch.compiler.is_compiling() or torch_private.is_intercepted():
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
    if torch_private.may_have_tangents() and any(t is not None and _has_tangent(t) for t in tensors):
        raise NotImplementedError("safe_ragged has no forward-mode derivatives: use backward() or torch.autograd.grad")
    return torch_private.shortcuts and is_plain_eager(*tensors) and not needs_grad(*tensors)


def require(holds: Tensor, message: str, *, may_wait: bool = True) -> None:
    """Raise `ValueError` unless the boolean `holds` is true; assert on the device where the host cannot look."""
    readable = is_plain_eager(holds) and (
        holds.is_cpu or (may_wait and not (holds.is_cuda and torch.cuda.is_current_stream_capturing()))
    )
    if not readable:
        torch.ops.aten._assert_async.msg(holds, message)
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
