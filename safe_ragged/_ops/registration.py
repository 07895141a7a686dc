"""Registration of the opaque operators.

They choose kernels by the token count when they run, which keeps that choice out of a graph's guards.

An operator is a function, whose signature is its schema. Its fake, its count of FLOPs and its backward pass take only
those of its arguments and outputs that they need, as parameters of the same names.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._core.checks import check_memory, may_be_freed
from .._core.dispatch import autocast, refuse_func_grad, refuse_tangents
from .autograd import Backward, Recorder, parameters_of, tensor_positions

# What autocast casts in an operator that multiplies, which is one whose first argument is `x`.
_OPERANDS = frozenset(("x", "w", "bias", "w_up", "w_linear", "w_down", "b_up", "b_linear", "b_down"))


class _Library(torch.library.Library):
    """Puts our own step before PyTorch's autograd kernel, which drops a tangent without a word.

    Only that kernel sees each level of nested transforms, and the calls of an exported program.
    """

    def impl(self, op_name: str, fn: Callable[..., Any], dispatch_key: str = "", **options: bool) -> None:
        super().impl(
            op_name, _autograd_kernel(op_name, fn) if dispatch_key == "Autograd" else fn, dispatch_key, **options
        )


_library = _Library("safe_ragged", "FRAGMENT")
_recorders: dict[str, Recorder] = {}


def _autograd_kernel(name: str, pytorchs: Callable[..., object]) -> Callable[..., object]:
    recorder = _recorders.get(name)

    def kernel(keyset: torch.DispatchKeySet, *arguments: object) -> object:
        refuse_tangents(arguments)
        if torch.is_grad_enabled() and any([getattr(argument, "requires_grad", False) for argument in arguments]):
            refuse_func_grad()
            if recorder is not None:
                return recorder.record(*arguments, functools.partial(pytorchs, keyset))
        return pytorchs(keyset, *arguments)

    return kernel


def _no_second_derivative(ctx: object, *grads: Tensor) -> None:
    raise RuntimeError("safe_ragged has no second derivatives: its backward passes are not differentiable")


def _with_memory_checked(function: Callable[..., object]) -> Callable[..., object]:
    tensors = tensor_positions(function)

    @functools.wraps(function)
    def run(*arguments: Any) -> object:
        for at, name in tensors:
            if at >= len(arguments):  # trailing defaults are left out
                break
            if arguments[at] is not None and may_be_freed(arguments[at]):
                check_memory(name, arguments[at])
        return function(*arguments)

    return run


def _under_autocast(operator: Callable[..., object], names: list[str], device_type: str, *given: object) -> object:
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


def _by_name(taker: Callable[..., object], function: Callable[..., object]) -> Callable[..., object]:
    """Let `taker` be called with the arguments of `function`. Its `out_val` is the result, as PyTorch names that."""
    wanted, parameters = parameters_of(taker), parameters_of(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values())
    defaults = {name: parameter.default for name, parameter in parameters.items()}

    def call(*given: object, **named: object) -> object:
        arguments = defaults | dict(zip(parameters, given, strict=False)) | named
        return taker(**{name: value for name, value in arguments.items() if takes_all or name in wanted})

    return call


def define(
    name: str,
    function: Callable[..., object],
    fake: Callable[..., object],
    *,
    flops: Callable[..., int] | None = None,
    backward: Backward | None = None,
    outputs: Sequence[str] = (),
) -> None:
    """Register `function` as `torch.ops.safe_ragged.<name>`.

    Exported programs store its schema, which may therefore only gain trailing arguments with defaults. It takes no
    list of tensors. Of several results only the first is differentiable, and `outputs` names them for `backward`.
    """
    _library.define(name + torch.library.infer_schema(function, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    packet = getattr(torch.ops.safe_ragged, name)
    operator = packet.default
    torch.library.register_kernel(operator, None, _with_memory_checked(function), lib=_library)
    torch.library.register_fake(operator, _by_name(fake, function), lib=_library)
    if backward is None:
        torch.library.register_autograd(operator, _no_second_derivative, lib=_library)
    else:
        recorder = _recorders[name] = Recorder(name, function, outputs, backward)
        torch.library.register_autograd(operator, recorder.gradients, setup_context=recorder.save, lib=_library)
    if flops is not None:
        register_flop_formula(packet, get_raw=True)(_by_name(flops, function))
    for device_type in ("cpu", "cuda"):
        kernel = functools.partial(_under_autocast, operator, list(parameters_of(function)), device_type)
        _library.impl(name, kernel, f"Autocast{device_type.upper()}")


def define_backward(
    name: str,
    function: Callable[..., list[Tensor] | Tensor],
    differentiable: Sequence[str],
    *,
    fake: Callable[..., Tensor] | None = None,
    flops: Callable[..., int] | None = None,
) -> Backward:
    """Register a backward pass as an operator too, whose schema may also only gain trailing arguments with defaults.

    Inductor's cache on disk keeps a compiled backward pass under the key of the forward graph, across our releases. So
    it would miss a change in a Python function, and it calls this operator as an older release did.

    It needs a `fake` only if it takes no `needs`. Otherwise the gradient of a stack of matrices has the stack's
    strides, and any other is dense.
    """

    def like_the_inputs(needs: list[bool], **arguments: Tensor) -> list[Tensor]:
        wanted = [arguments[name] for name, need in zip(differentiable, needs, strict=False) if need]
        return [torch.empty_like(tensor) if tensor.dim() == 3 else tensor.new_empty(tensor.shape) for tensor in wanted]

    define(name, function, fake or like_the_inputs, flops=flops)
    return Backward(function, differentiable, getattr(torch.ops.safe_ragged, name).default)
