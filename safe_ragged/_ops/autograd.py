"""What autograd keeps of an operator's call, and how that reaches its backward pass."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.dispatch import can_skip_operator, is_autocast
from .._core.gradients import Gradients


class Backward(NamedTuple):
    """The backward pass of one or more operators."""

    function: Callable[..., list[Tensor] | Tensor]
    """Takes, by name, `grad`, `needs`, and what is to be kept of the forward's arguments and outputs.

    Those that a call may lack come last, with the forward's defaults. It returns only the gradients in `needs`.
    With one differentiable argument it takes no `needs`, and returns that one's gradient.
    """
    differentiable: Sequence[str]
    """What each entry of `needs` stands for. They are the forward operator's first arguments."""
    run: Callable[..., Any]
    """`function`, or its operator."""


def present(gradients: Gradients) -> list[Tensor]:
    """A list that an operator returns cannot hold None."""
    return [gradient for gradient in gradients if gradient is not None]


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def tensor_positions(function: Callable[..., object]) -> list[tuple[int, str]]:
    """The position and the name of each parameter that takes a tensor."""
    return [(at, p.name) for at, p in enumerate(parameters_of(function).values()) if "Tensor" in str(p.annotation)]


class _Kept(NamedTuple):
    """What a backward pass takes. Names become positions once, since eager training is bound by host time."""

    tensors: list[int]
    options: list[int]
    """Both are positions in the forward's arguments followed by its outputs."""
    order: list[int]
    """For each parameter of the backward pass, its position in `(grad, needs, *tensors, *options)`."""


def _kept(offered: list[str], backward: Backward) -> _Kept:
    given = ["grad", "needs"]
    taken = list(itertools.takewhile([*given, *offered].__contains__, parameters_of(backward.function)))
    tensors = [name for _, name in tensor_positions(backward.function) if name in taken and name not in given]
    options = [name for name in taken if name not in (*given, *tensors)]
    order = [*map([*given, *tensors, *options].index, taken)]
    return _Kept([*map(offered.index, tensors)], [*map(offered.index, options)], order)


class Recorder:
    """Records one operator's calls for autograd."""

    def __init__(self, name: str, forward: Callable[..., object], outputs: Sequence[str], backward: Backward) -> None:
        names = list(parameters_of(forward))
        # The dispatcher leaves out trailing arguments that have their defaults, and so does the backward pass.
        self._kept = functools.cache(lambda n_given: _kept([*names[:n_given], *outputs], backward))
        self._n_differentiable = len(backward.differentiable)
        self._backward = backward

        def run_and_save(ctx: Any, *arguments: Any) -> object:
            *inputs, run = arguments
            output = run(*inputs)
            self.save(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(run_and_save), "backward": staticmethod(self.gradients)}
        function: Any = type(f"safe_ragged_{name}", (torch.autograd.Function,), methods)
        self.record: Callable[..., object] = function.apply
        """`record(*inputs, run)` is `run(*inputs)`. PyTorch's own way is quadratic in the inputs: 100 us for 18."""

    def save(self, ctx: Any, inputs: Sequence[object], output: Tensor | tuple[Tensor, ...]) -> None:
        values, kept = inputs, self._kept(len(inputs))
        if isinstance(output, tuple):
            values = (*inputs, *output)
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[values[at] for at in kept.tensors])
        ctx.options, ctx.order = [values[at] for at in kept.options], kept.order

    def gradients(self, ctx: Any, grad: Tensor | None, *unused: Tensor | None) -> Gradients:
        """One entry for each input."""
        needs = ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)
        saved = ctx.saved_tensors
        values = (grad, needs[: self._n_differentiable], *saved, *ctx.options)
        is_direct = can_skip_operator(grad, *saved) and not is_autocast(grad)  # the operator turns autocast off
        run: Callable[..., Any] = self._backward.function if is_direct else self._backward.run
        result = run(*[values[at] for at in ctx.order])
        gradients = iter([result] if self._n_differentiable == 1 else result)
        return tuple([next(gradients, None) if need else None for need in needs])
