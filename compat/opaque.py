"""One functional operator around upstream's kernels, so that their buffers never meet functionalization."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from safe_ragged.dispatch import needs_grad
from safe_ragged.operators import define

from . import upstream
from .description import Description, parse, rebuild
from .results import EMPTY_RESULTS


def _prepare(
    function: str, description: str, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> tuple[dict[str, Any], list[Tensor]]:
    """Return the arguments, and the copies that stand in them for the tensors that upstream writes to.

    A copy starts from the caller's values, because upstream skips dropped rows and raises a scale to a maximum.
    """
    upstream.require(function)
    fields, outputs = parse(description)
    tensors = list(tensors)
    for index in outputs:
        tensors[index] = tensors[index].clone()
    return rebuild(fields, tensors, sizes), [tensors[index] for index in outputs]


@contextlib.contextmanager
def _transient_scratch(device: torch.device) -> Iterator[None]:
    """Give upstream's persistent kernel scratch memory that is freed after the launch.

    Its own allocator keeps each buffer for good, and `mode="reduce-overhead"` refuses a live tensor in its memory pool
    that is no output of the graph.
    """

    def allocate(size: int, alignment: int, stream: int | None) -> Tensor:
        return torch.empty(size, dtype=torch.int8, device=device)

    module = sys.modules.get(f"{upstream.PACKAGE}.matmul_details._p_matmul")
    allocators = getattr(module, "_per_device_alloc_fns", {})
    theirs, allocators[device] = allocators.get(device), allocate
    try:
        yield
    finally:
        if theirs is None:
            allocators.pop(device, None)
        else:
            allocators[device] = theirs


def _call_upstream(function: str, description: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    arguments, copies = _prepare(function, description, tensors, sizes)
    with _transient_scratch(tensors[0].device):
        result = upstream.found.functions[function](**arguments)
    first, *others = result if isinstance(result, tuple) else (result,)
    if "b_ragged_metadata" in arguments and first.dim() == 2:  # upstream drops a batch of 1 if the result is empty
        first = first[None]
    fresh = others if "c" in arguments or "y" in arguments else [first, *others]
    return [tensor for tensor in fresh if tensor is not None] + copies


def _call_upstream_fake(
    function: str, description: str, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> list[Tensor]:
    arguments, copies = _prepare(function, description, tensors, sizes)
    return EMPTY_RESULTS[function](arguments) + copies


def _no_gradient(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError("there is no gradient through a kernel of upstream's in a compiled or exported graph")


define("call_upstream", _call_upstream, _call_upstream_fake, _no_gradient)


def call(function: str, arguments: dict[str, Any]) -> list[Tensor]:
    """Run upstream's `function` inside the operator, fill the caller's buffers, and return the new tensors."""
    described = Description(arguments)
    for path, tensor in zip(described.paths, described.tensors, strict=True):
        if needs_grad(tensor):
            raise NotImplementedError(
                f"{path} requires a gradient, and upstream's {function} gives it none: "
                "detach it, or call under torch.no_grad()"
            )
    results = torch.ops.safe_ragged.call_upstream(function, described.text, described.tensors, described.sizes)
    n_fresh = len(results) - len(described.outputs)
    for index, written in zip(described.outputs, results[n_fresh:], strict=True):
        described.tensors[index].copy_(written)
    return results[:n_fresh]
