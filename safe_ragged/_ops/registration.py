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

from .._core.checks import check_memory, may_be_freed
from .._core.dispatch import autocast, refuse_func_grad, refuse_tangents

# What autocast casts in an operator that multiplies, which is one whose first argument is `x`.
_OPERANDS = frozenset(("x", "w", "bias", "w_up", "w_down", "b_up", "b_down"))


class _Library(torch.library.Library):
    """Puts our own step before PyTorch's autograd kernel, which drops a tangent without a word.

    Only that kernel sees each level of nested transforms, and the calls of an exported program.
    """

    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        super().impl(
            op_name, _autograd_kernel(op_name, fn) if dispatch_key == "Autograd" else fn, dispatch_key, **options
        )


_library = _Library("safe_ragged", "FRAGMENT")
_recorders: dict[str, Callable[..., Any]] = {}


def _autograd_kernel(name: str, pytorchs: Callable[..., Any]) -> Callable[..., Any]:
    record = _recorders.get(name)

    def kernel(keyset: Any, *arguments: Any) -> Any:
        refuse_tangents(arguments)
        if torch.is_grad_enabled() and any([getattr(argument, "requires_grad", False) for argument in arguments]):
            refuse_func_grad()
            if record is not None:
                return record(functools.partial(pytorchs, keyset), arguments)
        return pytorchs(keyset, *arguments)

    return kernel


def _recorder(
    name: str, defaults: tuple[Any, ...], backward: Callable[..., Any], setup_context: Callable[..., None]
) -> Callable[..., Any]:
    """Record a call for autograd. PyTorch's own way is quadratic in the number of arguments: 100 us for 18."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, (run, n_given) = arguments
        output = run(*inputs[:n_given])
        setup_context(ctx, tuple(inputs), output)
        return output

    def gradients(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return *backward(ctx, *grads), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(f"safe_ragged_{name}", (torch.autograd.Function,), methods)
    return lambda run, given: function.apply(*given, *defaults[len(given) :], (run, len(given)))


def _no_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("safe_ragged has no second derivatives: its backward passes are not differentiable")


def _with_memory_checked(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    tensors = [(at, p.name) for at, p in enumerate(parameters) if "Tensor" in str(p.annotation)]

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        for at, name in tensors:
            if at >= len(arguments):  # trailing defaults are left out
                break
            if arguments[at] is not None and may_be_freed(arguments[at]):
                check_memory(name, arguments[at])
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

    Its signature becomes the schema, which may only gain trailing arguments with defaults. It takes no list of
    tensors. `backward` returns a tuple with an entry for each argument, those with defaults included.
    """
    _library.define(name + torch.library.infer_schema(function, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    operator, parameters = getattr(torch.ops.safe_ragged, name).default, inspect.signature(function).parameters
    if setup_context is not None:
        _recorders[name] = _recorder(name, tuple(p.default for p in parameters.values()), backward, setup_context)
    torch.library.register_kernel(operator, None, _with_memory_checked(function), lib=_library)
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_library)
    for device_type in ("cpu", "cuda"):
        kernel = functools.partial(_under_autocast, operator, list(parameters), device_type)
        _library.impl(name, kernel, f"Autocast{device_type.upper()}")


def fake_gradients(inputs: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor]:
    """The outputs of a backward operator: weights, `[slices, in, out]`, keep their strides, and all else is dense."""
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need and tensor is not None]
    return [torch.empty_like(tensor) if tensor.dim() == 3 else tensor.new_empty(tensor.shape) for tensor in wanted]


def place_gradients(gradients: Sequence[Tensor], needs: Sequence[bool], n_inputs: int) -> tuple[Tensor | None, ...]:
    """Spread the outputs of a backward operator over the forward's inputs, of which the differentiable come first."""
    remaining = iter(gradients)
    return *(next(remaining) if need else None for need in needs), *[None] * (n_inputs - len(needs))
