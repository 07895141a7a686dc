"""The operator `call_upstream`. Its `function` is a name, after "package:" unless the copy has upstream's own name."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from safe_ragged._core.checks import check_memory, may_be_freed

from . import settings, upstream
from .description import parse, rebuild
from .generations.release import Release
from .installation import PACKAGE, Arguments


def _prepare(
    function: str, description: str, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> tuple[Release, str, Arguments, list[Tensor]]:
    """Return upstream, the function's name, its arguments, and the copies that stand in them for its outputs.

    A copy starts from the caller's values, because upstream skips dropped rows and raises a scale to a maximum.
    """
    package, _, name = function.rpartition(":")
    release = upstream.copy_of(package or PACKAGE)
    release.require(name)
    fields, outputs = parse(description)
    tensors = list(tensors)
    for index in outputs:
        tensors[index] = tensors[index].clone()
    return cast(Release, release), name, rebuild(fields, tensors, sizes), [tensors[index] for index in outputs]


@contextlib.contextmanager
def _transient_scratch(release: Release, device: torch.device) -> Iterator[None]:
    """Give upstream's persistent kernel scratch memory that is freed after the launch.

    Its own allocator keeps each buffer for good, and `mode="reduce-overhead"` refuses a live tensor in its memory pool
    that is no output of the graph.
    """

    def allocate(size: int, alignment: int, stream: int | None) -> Tensor:
        return torch.empty(size, dtype=torch.int8, device=device)

    matmul = release.matmul_name
    module = sys.modules.get(f"{release.package}.{matmul}_details._p_{matmul}")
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
    for tensor in filter(may_be_freed, tensors):
        check_memory(f"an argument of {function}", tensor)
    release, name, arguments, copies = _prepare(function, description, tensors, sizes)
    with _transient_scratch(release, tensors[0].device), contextlib.ExitStack() as scope:
        settings.put_in_force(release.settings, arguments.pop(settings.ARGUMENT, {}), scope)
        return release.run(name, arguments) + copies


def _call_upstream_fake(
    function: str, description: str, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> list[Tensor]:
    release, name, arguments, copies = _prepare(function, description, tensors, sizes)
    return release.empty_results(name, arguments) + copies


def _no_gradient(ctx: object, *grads: Tensor) -> None:
    raise NotImplementedError("there is no gradient through a kernel of upstream's in a compiled or exported graph")


# Not through `_ops.registration.define`, which takes no list of tensors.
_operator = torch.library.custom_op("safe_ragged::call_upstream", _call_upstream, mutates_args=())
_operator.register_fake(_call_upstream_fake)
_operator.register_autograd(_no_gradient)
