"""What a checkpoint holds, and what keeps it from loading, as far as its config and its headers tell."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from .config import SIDECAR, Fields, Recipe, read_recipe, read_sidecar
from .headers import Header, parse_header, read_headers
from .matrices import Matrix, dense_matrix, resolve
from .names import OF_ONE_EXPERT, Group, find_matrices, looks_quantized
from .stacks import Stack

_PARTNERS = {"up_proj": "gate_proj", "w3": "w1"}  # a linear half, and its gate
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class Checkpoint(NamedTuple):
    config: Fields
    headers: Mapping[str, Header]

    def field(self, name: str) -> object:
        """A model with a vision tower has its fields in a config of their own."""
        return self.config.get(name) or (self.config.get("text_config") or {}).get(name)


class Kind(NamedTuple):
    """Matrices that differ only in their layer and their expert."""

    name: str
    """With a `*` for each number."""
    format: str
    shape: tuple[int, ...]
    n_matrices: int
    nbytes: int
    """Of all of them, with their scales."""


class Summary(NamedTuple):
    kinds: list[Kind]
    refusals: list[str]


def _read_json(path: Path) -> Fields:
    try:
        return dict(json.loads(path.read_text()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: expected a JSON object, got {error}") from None


def read_checkpoint(folder: str | os.PathLike[str]) -> Checkpoint:
    """Read the config and the headers of a folder, as `from_pretrained` chooses its files."""
    config, files = _read_json(Path(folder, "config.json")), ["model.safetensors"]
    if not Path(folder, files[0]).exists() and (index := Path(folder, "model.safetensors.index.json")).exists():
        files = sorted(set(_read_json(index).get("weight_map", {}).values()))
    headers = {key: header for file in files for key, header in read_headers(Path(folder, file)).items()}
    if not Checkpoint(config, headers).field("quantization_config") and Path(folder, SIDECAR).is_file():
        config = {**config, "quantization_config": read_sidecar(Path(folder, SIDECAR))}
    return Checkpoint(config, headers)


def fetch_checkpoint(name: str) -> Checkpoint:
    """The same for a model on the Hugging Face Hub, whose weights are not downloaded."""
    import huggingface_hub

    config = _read_json(Path(huggingface_hub.hf_hub_download(name, "config.json")))
    if not Checkpoint(config, {}).field("quantization_config"):
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            config = {**config, "quantization_config": read_sidecar(huggingface_hub.hf_hub_download(name, SIDECAR))}
    files = huggingface_hub.get_safetensors_metadata(name).files_metadata.values()
    entries = (entry for file in files for entry in file.tensors.items())
    return Checkpoint(config, {key: parse_header(key, entry.shape, entry.dtype) for key, entry in entries})


def _faults_of_experts(matrices: Mapping[str, Matrix], checkpoint: Checkpoint) -> Iterator[str]:
    """Each layer needs each expert's matrices, and the same format for those that it joins."""
    layers: dict[str, dict[str, dict[int, Matrix]]] = defaultdict(lambda: defaultdict(dict))
    for name, matrix in matrices.items():
        if (match := OF_ONE_EXPERT.fullmatch(f"{name}.weight")) and match[1].endswith("experts"):
            layers[match[1]][match[3]][int(match[2])] = matrix
    stated = next((count for count in map(checkpoint.field, _EXPERT_COUNTS) if isinstance(count, int)), 0)
    for layer, projections in layers.items():
        n_experts = max(stated, 1 + max(max(experts) for experts in projections.values()))
        for name, experts in projections.items():
            if len(experts) < n_experts:
                missing = next(index for index in range(n_experts) if index not in experts)
                yield f"{layer}.{missing}.{name}.weight: expected in the checkpoint, got none"
            joined = *projections.get(_PARTNERS.get(name, ""), {}).values(), *experts.values()
            try:
                Stack((joined,)).check_alike()
            except ValueError as error:
                yield str(error)


def _resolve_either_way(group: Group, headers: Mapping[str, Header], recipe: Recipe) -> Matrix:
    """Only the model knows whether it has its fused experts as `[in, out]`."""
    try:
        return resolve(group, headers, recipe)
    except ValueError:
        with contextlib.suppress(ValueError):
            return resolve(group, headers, recipe, is_transposed=True)
        raise


def summarize(checkpoint: Checkpoint) -> Summary:
    """Only the model can tell whether a whole matrix is missing, and only a load reads values such as `g_idx`."""
    headers, refusals, recipe = checkpoint.headers, [], Recipe(())
    try:
        if isinstance(fields := checkpoint.field("quantization_config"), Mapping):
            recipe = read_recipe(fields)
    except ValueError as error:
        refusals.append(str(error))
    is_config_refused = bool(refusals)
    sizes: dict[tuple[str, str, tuple[int, ...]], list[int]] = defaultdict(list)

    def count(name: str, format: str, shape: tuple[int, ...], keys: list[str]) -> None:
        sizes[re.sub(r"\b\d+\b", "*", name), format, shape].append(sum(headers[key].nbytes for key in keys))

    matrices, rest = {}, dict(headers)
    for group in find_matrices(headers):
        keys = [key for _, key in group.tensors]
        for key in keys:
            rest.pop(key, None)
        try:
            matrix = matrices[group.name] = _resolve_either_way(group, headers, recipe)
        except ValueError as error:
            refusals += [] if is_config_refused else [str(error)]
            count(group.name, "unknown", (), keys)
        else:
            count(group.name, matrix.description, matrix.shape[len(matrix.headers["values"].shape) < 3 :], keys)
    is_resolved = not refusals
    for key, (shape, dtype) in rest.items():
        name = key.removesuffix(".weight")
        if looks_quantized(key) and "expert" in key:
            refusals.append(f"{key}: expected beside the values of a quantised matrix, got none")
        elif len(shape) >= 2:
            count(name, str(dtype).removeprefix("torch."), shape, [key])
            if len(shape) == 2 and name != key:
                matrices[name] = dense_matrix(name, headers)
    refusals += _faults_of_experts(matrices, checkpoint) if is_resolved else []
    return Summary([Kind(*kind, len(each), sum(each)) for kind, each in sorted(sizes.items())], refusals)
