"""Registration of the opaque operators.

They choose kernels by the token count when they run, which keeps that choice out of a graph's guards. Each backward
pass is an operator too: Inductor's cache does not notice a change in a Python backward function, and so it holds
nothing but the call.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import check_memory, may_be_freed
from .dispatch import autocast, refuse_func_grad, refuse_tangents

# What autocast casts in an operator that multiplies, which is one whose first argument is `x`.
_OPERANDS = frozenset(("x", "w", "bias", "w_up", "w_down", "b_up", "b_down"))


class _Library(torch.library.Library):
    """Puts the refusals before PyTorch's autograd kernel, which drops a tangent without a word.

    Only that kernel sees each level of nested transforms, and the calls of an exported program.
    """

    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        def refusing(keyset: Any, *arguments: Any) -> Any:
            refuse_tangents(arguments)
            refuse_func_grad(arguments)
            return fn(keyset, *arguments)

        super().impl(op_name, refusing if dispatch_key == "Autograd" else fn, dispatch_key, **options)


_library = _Library("safe_ragged", "FRAGMENT")


def _no_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("safe_ragged has no second derivatives: its backward passes are not differentiable")


def _with_memory_checked(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    tensors = [(at, p.name) for at, p in enumerate(parameters) if "Tensor" in str(p.annotation)]

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        for at, name in tensors:
            value = arguments[at] if at < len(arguments) else None  # trailing defaults are left out
            for tensor in value if type(value) is list else (value,):
                if tensor is not None and may_be_freed(tensor):
                    check_memory(name, tensor)
        return function(*arguments)

    return run


def _under_autocast(operator: Callable[..., Any], names: list[str], device_type: str, *given: Any) -> Any:
    """Cast as the public function would, which an exported program skips. Inside the operator autocast is off."""
    arguments = list(given)
    if names[0] == "x":
        operands = [at for at, name in enumerate(names[: len(given)]) if name in _OPERANDS]
        for at, tensor in zip(operands, autocast(*[given[at] for at in operands]), strict=True):
            arguments[at] = tensor
    torch.set_autocast_enabled(device_type, False)
    try:
        return operator(*arguments)
    finally:
        torch.set_autocast_enabled(device_type, True)


def define(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = _no_second_derivative,
    setup_context: Callable[..., None] | None = None,
) -> None:
    """Register `function` as `torch.ops.safe_ragged.<name>`.

    Its signature becomes the schema, which may only gain trailing arguments with defaults.
    """
    _library.define(name + torch.library.infer_schema(function, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    operator, names = getattr(torch.ops.safe_ragged, name).default, list(inspect.signature(function).parameters)
    torch.library.register_kernel(operator, None, _with_memory_checked(function), lib=_library)
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_library)
    for device_type in ("cpu", "cuda"):
        kernel = functools.partial(_under_autocast, operator, names, device_type)
        _library.impl(name, kernel, f"Autocast{device_type.upper()}")


def fake_gradients(inputs: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor]:
    """The outputs of a backward operator: weights, `[slices, in, out]`, keep their strides, and all else is dense."""
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need and tensor is not None]
    return [torch.empty_like(tensor) if tensor.dim() == 3 else tensor.new_empty(tensor.shape) for tensor in wanted]


def place_gradients(gradients: Sequence[Tensor], needs: Sequence[bool], n_inputs: int) -> tuple[Tensor | None, ...]:
    """Spread the outputs of a backward operator over the forward's inputs, of which the differentiable come first."""
    remaining = iter(gradients)
    return *(next(remaining) if need else None for need in needs), *[None] * (n_inputs - len(needs))
