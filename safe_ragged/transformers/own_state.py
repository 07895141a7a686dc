"""A packed model's own `state_dict`, as a checkpoint.

It names no format, and has its floats as bytes. So each matrix is held against every packing that the config allows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._core.checks import FLOATS
from ..checkpoints import Fetch, Header, Matrix, Packing, Recipe, Scheme, Stack, header_of
from ..checkpoints.matrices import FP4_FORMATS, SCALE_DTYPES, block_for
from ..checkpoints.names import Role
from ..checkpoints.stacks import Device
from .experts import is_experts
from .packed import ENDINGS, stored


@dataclass(frozen=True)
class OwnStack(Stack):
    """Its tensors are joined already, and are saved as they are."""

    packing: Packing = field(default=None)  # type: ignore[assignment]

    def read(self, role: Role, fetch: Fetch, device: Device = "cpu") -> Tensor:
        shape, dtype = self.packing.headers[role]
        return fetch(self.first.keys[role]).to(device, copy=True).view(dtype).view(shape)

    def read_dense(self, fetch: Fetch, dtype: torch.dtype, device: Device = "cpu") -> Tensor:
        tensors = {role: self.read(role, fetch, device) for role in self.packing.headers}
        return self.packing.weights(tensors).dequantize(dtype).mT

    def write(self, tensors: Mapping[Role, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for role, tensor in tensors.items():
            shape, dtype = self.first.headers[role]
            yield self.first.keys[role], tensor.view(dtype).view(shape)


def _packings(module: Any, keys: Mapping[Role, str], shape: tuple[int, int, int], scheme: Scheme) -> Iterator[Packing]:
    """What a load makes of a file in this scheme: for any dtype of scales, and with the two halves joined or apart."""
    format = (
        f"int{scheme.bits}" if scheme.kind == "int" else "fp8" if scheme.bits == 8 else FP4_FORMATS.get(scheme.block)
    )
    if format is None:
        return
    splits = (1, 2) if keys["values"].endswith("gate_up_proj_packed") else (1,)
    for dtype, n_parts in itertools.product(SCALE_DTYPES.get(format, FLOATS), splits):
        part = shape[0], shape[1] // n_parts, shape[2]
        matrix = Matrix("", keys, {"scales": Header((), dtype)}, scheme, format, part, block_for(scheme, *part[1:]))
        if packing := Stack(((matrix,) * n_parts,), interleaved=n_parts > 1 and not module.is_concatenated).packing:
            yield packing


def own_stack(
    module: Any, key: str, shape: tuple[int, int, int], headers: Mapping[str, Header], recipe: Recipe
) -> OwnStack | None:
    """The module's matrix, `(experts, out, in)`, if the tensors under `key` are those that `pack` would give it."""
    keys = {role: key + ending for role, ending in ENDINGS.items() if key + ending in headers}
    got = {role: headers[each] for role, each in keys.items()}
    if "values" not in got or "scales" not in got or got["scales"].dtype not in (torch.uint8, torch.int8):
        return None
    fits: dict[tuple[object, ...], tuple[Scheme, Packing]] = {}
    for scheme in recipe.schemes:
        for packing in _packings(module, keys, shape, scheme):
            empty = {role: torch.empty(h.shape, dtype=h.dtype, device="meta") for role, h in packing.headers.items()}
            if got == {role: header_of(stored(module, tensor)) for role, tensor in empty.items()}:
                block = tuple(map(min, packing.block, shape[1:]))
                meaning = packing.format, block, packing.rounding, packing.headers["scales"]
                fits.setdefault(meaning, (scheme, packing))
    if not fits:
        return None
    (scheme, packing), *others = fits.values()
    if packing.format == "mxfp4" and len(keys) == 2 and not is_experts(module):
        return None  # compressed-tensors writes the same
    if others:
        raise ValueError(
            f"{keys['scales']}: expected bytes that fit one scheme of quantization_config, got some that fit "
            f"{len(fits)}. Save the model with save_pretrained, or load the original and call load_state_dict."
        )
    return OwnStack(((Matrix(key, keys, got, scheme, packing.format, shape, packing.block),),), packing=packing)
