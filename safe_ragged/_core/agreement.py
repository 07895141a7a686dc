"""What the ranks of a sharded layer must agree on. Each rank sees what all the others said, so all raise alike."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh

from .checks import FLOATS

_OPTIONS = (
    "n_experts", "hidden", "inner", "k", "score", "normalize", "n_groups", "k_groups", "group_score", "scale",
    "router_dtype", "shared_inner", "batch_invariant",
)  # fmt: skip


def _describe(layer: nn.Module) -> dict[str, str]:
    activation = getattr(layer.activation, "__qualname__", None) or repr(layer.activation)
    facts = {name: repr(getattr(layer, name)) for name in _OPTIONS}
    facts["activation"] = re.sub(r" at 0x\w+", "", activation)
    for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
        facts[name] = f"{tensor.dtype} {list(tensor.shape)}" + " on the meta device" * tensor.is_meta
    return facts


def check_same_layer(layer: nn.Module, mesh: DeviceMesh) -> int:
    """Require the same options, shapes and dtypes on all ranks. Return a number that tells this layer from others."""
    own = _describe(layer), int.from_bytes(os.urandom(7), "big")
    gathered = [own] * mesh.size()
    torch.distributed.all_gather_object(gathered, own, mesh.get_group())
    first, number = gathered[0]
    for rank, (facts, _) in enumerate(gathered):
        for name in first | facts:
            if first.get(name) != facts.get(name):
                raise ValueError(
                    f"layer: expected the same {name} on every rank, got {first.get(name)} on the mesh's rank 0 and "
                    f"{facts.get(name)} on its rank {rank}"
                )
    return number


def _fold(digits: Sequence[int]) -> int:
    """A checksum of digits below 8, which a change of any one of them alters."""
    number = 0
    for digit in digits:
        number = (8 * number + digit + 1) % (2**31 - 1)
    return number


class Call(NamedTuple):
    """What a rank tells the others with its counts, in each forward pass. Every field is sent as an int64."""

    failed: int = 0
    """Whether it refused its arguments. If so it exchanges nothing more."""
    layer: Tensor | int = 0
    """From `check_same_layer`. As a tensor it lets the layers share one compiled graph."""
    dtypes: int = 0
    """Those of the rows and of the parameters."""
    trained: int = 0
    """Which parameters get a gradient."""
    wants_gradient: int = 0
    """Whether its backward pass waits for the gradient of the rows that it sent."""
    refuses_gradient: int = 0
    """Whether it cannot send back the gradient of the rows that it got."""

    @staticmethod
    def of(
        layer: nn.Module, number: Tensor | int, dtype: torch.dtype, wants_gradient: bool, refuses_gradient: bool
    ) -> Call:
        parameters, known = list(layer.parameters()), (*FLOATS, torch.float64)
        dtypes = [known.index(d) if d in known else len(known) for d in (dtype, *[p.dtype for p in parameters])]
        trained = [int(torch.is_grad_enabled() and p.requires_grad) for p in parameters]
        return Call(0, number, _fold(dtypes), _fold(trained), int(wants_gradient), int(refuses_gradient))


def check_same_call(highest: Call, differences: Call, dtype: torch.dtype) -> None:
    """Require that the same collectives will follow on all ranks, forward and backward.

    `highest` has each field's maximum over the ranks, and `differences` that less its minimum.
    """
    # No `== 0`: the compiler would replace the number by 0, and with dynamic shapes Inductor then drops the assertion.
    _require(highest.failed < 1, "x: expected valid arguments on every rank, got an error on another")
    _require(differences.layer < 1, "layer: expected every rank to call the same layer, got different ones")
    _require(
        differences.dtypes < 1,
        f"x: expected the same dtypes on every rank, after autocast and in the layer, got a mix, with {dtype} here",
    )
    _require(
        differences.trained < 1,
        "layer: expected the same parameters to train on every rank, got a difference in requires_grad or no_grad",
    )
    _require(
        highest.wants_gradient + highest.refuses_gradient < 2,
        "x: expected it to require a gradient on every rank, as it does on one, got a rank that cannot make up for it: "
        "it is under no_grad, or compiled with the whole layer frozen",
    )


def _require(holds: bool | Tensor, message: str) -> None:
    if torch.compiler.is_compiling():  # it depends on data, which a graph can assert but not branch on
        torch._check(holds)
    elif not holds:
        raise ValueError(message)
