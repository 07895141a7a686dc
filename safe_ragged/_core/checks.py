"""Checks of arguments. Each error gives the argument, what was expected and what came."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from .torch_private import is_exporting

INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Shaped(Protocol):
    """A tensor, or what stands for one."""

    @property
    def shape(self) -> tuple[int, ...]: ...


def floats_for(value: object) -> tuple[torch.dtype, ...]:
    """The dtypes that a floating-point argument may have. The CPU also takes float64, for gradient checks."""
    return (*FLOATS, torch.float64) if isinstance(value, Tensor) and value.is_cpu else FLOATS


def check_local(name: str, value: Tensor) -> None:
    """Refuse a `DTensor`, without the import of its class, which is slow."""
    if hasattr(value, "placements"):
        raise TypeError(
            f"{name}: expected a local tensor, got a DTensor. Pass its to_local() if it holds this rank's experts, "
            "and otherwise its full_tensor(). Under FSDP call the module, not its forward()"
        )


def may_be_freed(tensor: Tensor) -> bool:
    """The quick half of `check_memory`: a freed storage is at address 0, and no element has over 8 bytes."""
    return tensor.data_ptr() <= 8 * tensor.storage_offset()


def check_memory(name: str, tensor: Tensor) -> None:
    """Require that a real tensor's storage has not been freed. A kernel would read from address 0."""
    if may_be_freed(tensor) and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(
            f"{name}: expected a tensor with memory, got one of shape {list(tensor.shape)} whose storage was resized "
            "to 0, as FSDP leaves a parameter outside its module's forward and backward passes"
        )


def check_tensor(name: str, value: object, dims: Sequence[str], dtypes: Sequence[torch.dtype]) -> None:
    """Require a dense tensor with one dimension for each name in `dims`, and one of `dtypes`."""
    if type(value) is not Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name}: expected a torch.Tensor, got {type(value).__name__}")
        check_local(name, value)
    if value.layout != torch.strided:
        raise TypeError(f"{name}: expected a dense tensor, got layout {value.layout}")
    if value.dtype not in dtypes:
        expected = "an integer dtype" if dtypes is INTEGERS else " or ".join([str(dtype) for dtype in dtypes])
        raise TypeError(f"{name}: expected {expected}, got {value.dtype}")
    if value.dim() != len(dims):
        raise ValueError(f"{name}: expected shape [{', '.join(dims)}], got {list(value.shape)}")


def check_size(name: str, value: Shaped, dim: int, expected: int, reason: str) -> None:
    """Require `value.shape[dim] == expected`; `reason` says where that number comes from."""
    equal = value.shape[dim] == expected
    if equal is True:
        return
    if guard_or_false(value.shape[dim] != expected):
        raise ValueError(f"{name}: expected size {expected} in dimension {dim} ({reason}), got {list(value.shape)}")
    torch._check(equal)


def check_devices(first_name: str, first: Tensor, **others: Tensor | None) -> None:
    """Require that every given tensor is on the device of `first`."""
    device = first.device
    for name, other in others.items():
        if other is not None and other.device != device:
            raise ValueError(f"{name}: expected a tensor on {device}, as {first_name} is, got one on {other.device}")


def check_mask(mask: Tensor, x: Tensor) -> Tensor:
    """Require a mask with an entry for each token of `x`, and return it as booleans, `[tokens, 1]`."""
    check_tensor("mask", mask, [f"x.shape[{dim}]" for dim in range(x.dim() - 1)], (torch.bool, *INTEGERS))
    for dim in range(mask.dim()):
        check_size("mask", mask, dim, x.shape[dim], "as in x")
    check_devices("x", x, mask=mask)
    return mask.bool().reshape(-1, 1)


def is_known(holds: bool) -> bool:
    """Whether a comparison of sizes, which may be symbolic or depend on data, is known to hold."""
    # A guard on an upper limit would make export reject a `Dim` that has no maximum.
    return holds is True or (statically_known_true if is_exporting() else guard_or_false)(holds)


def check_count(name: str, value: int, low: int, high: int) -> int:
    """Return `value` as an integer in `[low, high]`. It may be symbolic, and may depend on data."""
    if type(value) is int and not torch.compiler.is_compiling():
        outside = not low <= value <= high
    elif isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name}: expected an int, got {type(value).__name__}")
    else:
        if type(value) is not int and not isinstance(value, torch.SymInt):
            value = int(value)
        outside = is_known(value < low) or is_known(value > high)
        if not outside:
            torch._check(value >= low)
            if not is_exporting():
                torch._check(value <= high)
    if outside:
        raise ValueError(f"{name}: expected a value from {low} to {high}, got {value}")
    return value
