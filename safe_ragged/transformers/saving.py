"""A packed model's tensors, under the names and in the layout of the file that it came from."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading
from transformers.integrations.accelerate import load_offloaded_parameter

from ..checkpoints import Fetch, Matrix, Stack
from ..checkpoints.names import Role
from .experts import is_experts
from .packed import ENDINGS, packings, typed

_NUMBER = re.compile(r"\b(\d+)\b")
_MAX_KEPT_WEIGHTS = 1 << 24
"""A router has fewer. A larger matrix that had to be expanded is saved dense, and not held twice."""


@dataclass
class Remainder:
    """What the model has no use for, and a saved file must have again."""

    of_matrices: dict[str, Tensor] = field(default_factory=dict)
    """Such as the scales of 4-bit rows."""
    of_cache: dict[str, Tensor] = field(default_factory=dict)
    expanded: dict[str, tuple[Matrix, dict[str, Tensor]]] = field(default_factory=dict)
    """Small matrices that were loaded dense, with their tensors, by their dense keys."""
    written: set[str] = field(default_factory=set)
    """The keys that `file_tensors` has put in the file's own names."""

    @staticmethod
    def of(of_matrices: Iterable[str], of_cache: Iterable[str], loose: Mapping[str, Matrix], fetch: Fetch) -> Remainder:
        def copies(keys: Iterable[str]) -> dict[str, Tensor]:
            return {key: fetch(key).to("cpu", copy=True) for key in keys}

        expanded = {
            dense_key: (matrix, copies(key for role, key in matrix.keys.items() if role != "bias"))
            for dense_key, matrix in loose.items()
            if torch.Size(matrix.shape).numel() <= _MAX_KEPT_WEIGHTS
        }
        return Remainder(copies(of_matrices), copies(of_cache), expanded)


def _moved(file_key: str, loaded_as: str, path: str) -> str:
    """The key for a module whose layer may have another number by now, as in a model that was pruned."""
    before, after, pieces = _NUMBER.findall(loaded_as), _NUMBER.findall(path), _NUMBER.split(file_key)
    if before == after:
        return file_key
    if len(before) != len(after) or pieces[1::2][: len(before)] != before:
        raise ValueError(f"{path}: expected a packed module at {loaded_as}, or in another layer, to save it")
    pieces[1 : 2 * len(after) : 2] = after
    return "".join(pieces)


def file_tensors(model: Any, state_dict: Mapping[str, Tensor], remainder: Remainder) -> dict[str, Tensor]:
    """The `state_dict`, in which those matrices that we have read are as the file had them, on the host."""
    state, ours = dict(state_dict), dict(remainder.of_cache)

    def take(key: str) -> Tensor:
        if (tensor := state.pop(key, None)) is None:
            raise ValueError(f"state_dict: expected all of a matrix's tensors or none, got no {key}")
        if hasattr(tensor, "full_tensor"):
            raise ValueError(f"{key}: expected a plain tensor to save, got a shard. Pass a full state_dict.")
        return load_offloaded_parameter(model, key) if tensor.is_meta else tensor

    for path, module in model.named_modules():
        for name, stack in getattr(module, "_stacks", {}).items():
            key = f"{path}.{name}"
            packing, tensors = packings(module).get(name), dict[Role, Tensor]()
            if not any(key + ending in state for ending in ("", *ENDINGS.values())):
                continue
            if packing:
                tensors = {role: typed(module, h, take(key + ENDINGS[role])) for role, h in packing.headers.items()}
            else:
                tensors = {"values": take(key).mT if module.is_transposed else take(key)}
            if (count := len(tensors["values"])) != stack.shape[0]:
                raise ValueError(
                    f"{key}: expected the {stack.shape[0]} experts that were loaded, got {count}. "
                    "Call model.dequantize() before you add or remove experts."
                )
            if is_experts(module) and module.has_bias and "bias" in stack.first.keys:
                tensors["bias"] = take(f"{key}_bias")
            idle = [(k, remainder.of_matrices.get(k)) for matrix in stack.matrices for k in matrix.keys.values()]
            for file_key, tensor in itertools.chain(idle, stack.write(tensors)):
                if tensor is not None:
                    copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                    ours[_moved(file_key, module._loaded_as, path)] = copy
    remainder.written = set(ours)
    return state | ours


def revert_weight_conversion(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """As transformers' function, which must not rename a second time what has the file's names already."""
    remainder = getattr(getattr(model, "hf_quantizer", None), "remainder", None)
    if remainder is None:  # a part of a packed model has no quantizer, and is saved with its own keys
        matrices = [f"{path}.{name}" for path, module in model.named_modules() for name in packings(module)]
        if not matrices:
            return core_model_loading.revert_weight_conversion(model, state)
        remainder = Remainder(written={key + ending for key in matrices for ending in ENDINGS.values()})
    ours = {key: tensor for key, tensor in state.items() if key in remainder.written}
    theirs = core_model_loading.revert_weight_conversion(model, {k: t for k, t in state.items() if k not in ours})
    for key, (matrix, tensors) in remainder.expanded.items():
        if (dense := theirs.get(key)) is not None:
            as_loaded = Stack(((matrix,),)).read_dense(tensors.__getitem__, dense.dtype).view(dense.shape)
            if torch.equal(dense.cpu(), as_loaded):  # or else it has been trained
                del theirs[key]
                ours |= tensors
    return theirs | ours
