"""What autograd keeps of an operator's call, and how that reaches its backward pass."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.gradients import Gradients


class Backward(NamedTuple):
    """The backward pass of one or more operators."""

    function: Callable[..., list[Tensor] | Tensor]
    """Takes `grad`, `needs`, and then by name what is to be kept of the forward's arguments and outputs.

    Those that a call may lack come last, with the forward's defaults. It returns only the gradients in `needs`.
    With one differentiable argument it takes no `needs`, and returns that one's gradient.
    """
    differentiable: Sequence[str]
    """What each entry of `needs` stands for. They are the forward operator's first arguments."""
    run: Callable[..., Any]
    """`function`, or its operator."""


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
    """For each parameter of the backward pass, its position in `tensors` followed by `options`."""


def _kept(offered: list[str], backward: Backward) -> _Kept:
    taken = [name for name in parameters_of(backward.function) if name not in ("grad", "needs")]
    positions = [offered.index(name) for name in itertools.takewhile(offered.__contains__, taken)]
    tensor_names = {name for _, name in tensor_positions(backward.function)}
    tensors = [at for at in positions if offered[at] in tensor_names]
    options = [at for at in positions if offered[at] not in tensor_names]
    return _Kept(tensors, options, [(tensors + options).index(at) for at in positions])


class Recorder:
    """Records one operator's calls for autograd."""

    def __init__(self, name: str, forward: Callable[..., object], outputs: Sequence[str], backward: Backward) -> None:
        names = list(parameters_of(forward))
        # The dispatcher leaves out trailing arguments that have their defaults, and so does the backward pass.
        self._kept = functools.cache(lambda n_given: _kept([*names[:n_given], *outputs], backward))
        self._n_differentiable = len({*names} & {*backward.differentiable})
        self._run_backward = backward.run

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
        values = (*ctx.saved_tensors, *ctx.options)
        arguments = [values[at] for at in ctx.order]
        if self._n_differentiable == 1:
            return self._run_backward(grad, *arguments), *[None] * (len(needs) - 1)
        gradients = iter(self._run_backward(grad, needs[: self._n_differentiable], *arguments))
        return tuple([next(gradients, None) if need else None for need in needs])
