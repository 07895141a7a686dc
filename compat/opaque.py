"""A call of upstream's kernels as one functional operator, so that their buffers never meet functionalization."""

from __future__ import annotations

import torch
from torch import Tensor

from safe_ragged._core.dispatch import needs_grad

from . import settings
from .description import Description
from .installation import PACKAGE, Arguments, Installation


def call(upstream: Installation, function: str, arguments: Arguments) -> list[Tensor]:
    """Run upstream's `function` inside the operator, fill the caller's buffers, and return the new tensors."""
    described = Description(arguments | {settings.ARGUMENT: settings.of_this_moment(upstream.settings)})
    for path, tensor in zip(described.paths, described.tensors, strict=True):
        if needs_grad(tensor):
            raise NotImplementedError(
                f"{path} requires a gradient, and upstream's {function} gives it none: "
                "detach it, or call under torch.no_grad()"
            )
    name = function if upstream.package == PACKAGE else f"{upstream.package}:{function}"
    results = torch.ops.safe_ragged.call_upstream(name, described.text, described.tensors, described.sizes)
    n_fresh = len(results) - len(described.outputs)
    for index, written in zip(described.outputs, results[n_fresh:], strict=True):
        described.tensors[index].copy_(written)
    return results[:n_fresh]
