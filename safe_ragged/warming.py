"""Compile a model's kernels before its first request."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ._core.checks import FLOATS, check_count
from ._core.limits import MAX_ROWS
from ._core.sharding import is_sharded
from ._ops.backend import Backend, backend_for
from .layer import MoE
from .weights import LoRA


class Example(NamedTuple):
    """A module and the arguments of its `forward`."""

    module: nn.Module
    inputs: tuple[Tensor, ...]
    """Each has a row for each token."""
    options: Mapping[str, object]


def _input_dtypes(layer: MoE) -> Sequence[torch.dtype]:
    """Packed matrices take any dtype, and so does a router in float32."""
    shared = layer.shared_up.parameters() if layer.shared_inner else ()
    for dense in (layer.w_up, layer.w_down, layer.b_up, *shared):
        if isinstance(dense, Tensor):
            return (dense.dtype,)
    dtype = next(layer.router.parameters()).dtype
    return FLOATS if dtype == torch.float32 else (dtype,)


def _examples_of(layer: MoE) -> list[Example]:
    """A model's first layer may get an input that needs no gradient."""
    inputs = [
        torch.zeros(1, layer.hidden, dtype=dtype, device=layer.w_up.device, requires_grad=needs)
        for dtype in _input_dtypes(layer)
        for needs in (True, False)
    ]
    return [Example(layer, (x,), {"return_routed": True}) for x in inputs]


def _examples(model: nn.Module) -> list[Example]:
    if any(is_sharded(parameter) for parameter in model.parameters()):
        raise ValueError("model: expected plain parameters, got a DTensor. Call warm_up before you shard the model")
    examples = [example for module in model.modules() if isinstance(module, MoE) for example in _examples_of(module)]
    pretrained = next((module for module in model.modules() if hasattr(module, "dummy_inputs")), None)
    if not examples and pretrained is not None:
        from .transformers.calls import examples_of

        examples = [Example(*call) for call in examples_of(pretrained)]
    if not examples:
        expected = 'a module that holds a MoE, or a transformers model with experts_implementation="safe_ragged"'
        raise ValueError(f"model: expected {expected}, got a {type(model).__name__} with neither")
    return examples


def _call(example: Example, backward: bool, n_tokens: int) -> None:
    module, inputs, options = example
    inputs = tuple(t.new_zeros(n_tokens, *t.shape[1:], requires_grad=t.requires_grad) for t in inputs)
    with torch.no_grad():
        module.forward(*inputs, **options)
    factors = [factor for lora in options.values() if isinstance(lora, LoRA) for factor in (lora.a, lora.b)]
    if backward and (leaves := [t for t in (*inputs, *module.parameters(), *factors) if t.requires_grad]):
        # The backward pass must stay in this thread, which alone knows whether to launch or only to compile.
        with torch.autograd.set_multithreading_enabled(False):
            result = module.forward(*inputs, **options)
            out = result[0] if isinstance(result, tuple) else result
            torch.autograd.grad(out, leaves, torch.zeros_like(out), allow_unused=True)


def warm_up(model: nn.Module, max_tokens: int, *, backward: bool = False) -> None:
    """Compile, in parallel, every kernel of ours that `model` needs for 1 to `max_tokens` tokens in a call.

    Call it once the model is on its device, before you shard it, and under the autocast that it will run with. It
    changes no parameter or gradient, though hooks can see its calls. The PyTorch path has nothing to compile.

    Args:
        model: A `MoE`, a module that holds some, or a transformers model with `experts_implementation="safe_ragged"`.
        max_tokens: The most tokens in one call, over the whole batch. The layers run once at about that size.
        backward: Also compile for calls with gradients, and for their backward pass.

    >>> warm_up(MoE(hidden=16, inner=8, n_experts=4, k=2), max_tokens=512)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    max_tokens = check_count("max_tokens", max_tokens, 1, MAX_ROWS)
    calls: dict[Backend, dict[Callable[[int], object], Hashable]] = {}
    with torch.inference_mode(False), torch.set_grad_enabled(backward):
        for example in _examples(model):
            module, x = example.module, example.inputs[0]
            geometry = tuple(tensor.shape for tensor in (*module.parameters(), *module.buffers()))
            calls.setdefault(backend_for(x), {})[partial(_call, example, backward)] = geometry
        for backend, its_calls in calls.items():
            backend.warm_up(its_calls, max_tokens)
