"""How a call reaches its operator: whether it may go round PyTorch's dispatcher, and what autocast makes of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import torch_private
from .checks import check_memory, may_be_freed

# Any other subclass of `Tensor` may hold no values, or want to see each operation.
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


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
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def refuse_tangents(values: Sequence[object]) -> None:
    """Raise if a tensor among `values` carries a forward-mode derivative."""
    if torch_private.may_have_tangents() and any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values
    ):
        raise NotImplementedError("safe_ragged has no forward-mode derivatives: use backward() or torch.autograd.grad")


def refuse_func_grad() -> None:
    """Raise inside a transform, where PyTorch cannot record an operator for autograd."""
    if torch_private.has_transforms():
        raise NotImplementedError(
            "safe_ragged has no derivatives inside torch.func's grad, vjp and jacrev: use backward() or "
            "torch.autograd.grad, with torch.func.functional_call if you need it"
        )


def can_skip_operator(*tensors: Tensor | None) -> bool:
    """Whether an operator's function may be called directly, which saves tens of microseconds.

    It is `is_plain_eager` without `needs_grad`, in one pass. A meta tensor has no memory either.
    """
    refuse_tangents(tensors)
    if torch.compiler.is_compiling() or not torch_private.shortcuts or torch_private.is_intercepted():
        return False
    records = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or (records and tensor.requires_grad)
            or tensor.is_neg()
            or may_be_freed(tensor)  # the operator names it
        ):
            return False
    return True


def own_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A new dense `tensor` that nothing else holds, in `shape`, and no view to autograd.

    An in-place operation on a view loses the hook by which FSDP gathers the weights for the backward pass.
    """
    if len(shape) == tensor.dim():
        return tensor
    # Selective checkpointing keeps results through a dispatch mode, and would not notice a write to this alias.
    if torch_private.unsafe_view is None or (not torch.compiler.is_compiling() and torch_private.is_intercepted()):
        return tensor.view(shape).clone()
    return torch_private.unsafe_view(tensor, shape)


def require(holds: Tensor, message: str, *, may_wait: bool = True) -> None:
    """Raise `ValueError` unless the boolean `holds` is true; assert on the device where the host cannot look."""
    readable = is_plain_eager(holds) and (
        holds.is_cpu or (may_wait and not (holds.is_cuda and torch.cuda.is_current_stream_capturing()))
    )
    if not readable:
        torch.ops.aten._assert_async.msg(holds, message)
    elif not holds:
        raise ValueError(message)


def is_autocast(tensor: Tensor) -> bool:
    """Whether autocast is on for the tensor's device."""
    if tensor.is_cuda:  # reading `device.type` takes longer than all the rest
        return torch.is_autocast_enabled("cuda")
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    if is_plain_eager(tensor):
        check_memory("an operand under autocast", tensor)
    return tensor.to(dtype)


def autocast(*tensors: Any) -> Sequence[Any]:
    """Cast the operands of a matmul as autocast would cast those of `linear`. Other values pass unchanged."""
    if not (isinstance(tensors[0], Tensor) and is_autocast(tensors[0])):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return [_cast(t, dtype) if isinstance(t, Tensor) and t.dtype in eligible else t for t in tensors]
