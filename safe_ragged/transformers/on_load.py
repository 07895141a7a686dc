"""Quantising a dense checkpoint's experts while it loads.

The load sees the file that compressed-tensors would have written, whose tensors are computed as they are asked for.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.accelerate import get_device
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoints import Fetch, Header, Recipe, find_matrices, header_of, read_recipe
from ..checkpoints.writing import config_for, tensors_for
from ..weights.quantized import FormatName
from .experts import NAME, is_experts, up_name
from .placement import OF_FUSED_EXPERTS, Placement, Renamer, is_stored_transposed, matrix_shape, place
from .quantizer import PackedQuantizer, SavedConfig


class QuantizeExperts(QuantizationConfigMixin):
    """A `quantization_config` that packs a dense checkpoint's experts while it loads, one matrix at a time.

    The other layers stay dense. `save_pretrained` writes compressed-tensors' layout.

    Args:
        format: As in `safe_ragged.quantize`.
        options: Its other arguments.
    """

    def __init__(self, format: FormatName, **options: Any) -> None:
        self.quant_method, self.format, self.options = NAME, format, options
        config_for(format, options, [])  # raises for what `quantize` would refuse, before anything is downloaded

    def check_load(self, experts_implementation: str, saved: Mapping[str, Any], is_sharded: bool) -> None:
        if experts_implementation != NAME:
            raise ValueError(
                f'experts_implementation: expected "{NAME}" for QuantizeExperts, got "{experts_implementation}"'
            )
        if saved:
            raise ValueError(f"QuantizeExperts: expected a dense checkpoint, got one in {saved.get('quant_method')}")
        if is_sharded:
            raise ValueError("distributed_config: expected none with QuantizeExperts, got one. Shard with FSDP2.")


@dataclass(frozen=True)
class _Expert:
    """One expert's projection in the dense file."""

    key: str
    """That of the model's matrix."""
    names: tuple[str, ...]
    """Those of its parts in the packed file."""
    sources: tuple[str, ...]
    """The key of each part, or one key for all."""
    index: int | None = None
    """Its place in sources that hold every expert."""
    is_transposed: bool = False
    is_interleaved: bool = False

    def read(self, tensors: Mapping[str, Any], device: Any) -> Sequence[Tensor]:
        """Each part, `[out, in]`."""
        parts = [tensors[key][... if self.index is None else self.index].to(device) for key in self.sources]
        parts = [part.T for part in parts] if self.is_transposed else parts
        if len(parts) == len(self.names):
            return parts
        return [parts[0][0::2], parts[0][1::2]] if self.is_interleaved else parts[0].chunk(2)


class _Projection(NamedTuple):
    experts: list[_Expert]
    layout: dict[str, Header]
    """The packed tensors of each of their parts, by their endings."""


def _fused_experts(model: Any, conversions: Sequence[Any], headers: Mapping[str, Header]) -> list[_Expert]:
    renamer, sources = Renamer(model, conversions), dict[str, dict[int, tuple[str, Any]]]()
    for key in (key for key, header in headers.items() if len(header.shape) == 3):
        target = renamer.target(key)
        sources.setdefault(target.key, {})[target.part] = key, target
    found = []
    for path, module in ((path, module) for path, module in model.named_modules() if is_experts(module)):
        for name in (name for name in (up_name(module), "down_proj") if f"{path}.{name}" in sources):
            keys, (target, *_) = zip(*(pair for _, pair in sorted(sources[f"{path}.{name}"].items())), strict=True)
            n_experts, n_out, n_in = matrix_shape(module, name)
            is_transposed = is_stored_transposed(module, target, headers[keys[0]])
            if target.operations not in OF_FUSED_EXPERTS:
                raise ValueError(f"{keys[0]}: expected experts that need no conversion, got {target.operations}")
            shape = (n_experts, *(n_out // len(keys), n_in)[:: -1 if is_transposed else 1])
            if wrong := [key for key in keys if headers[key].shape != shape]:
                raise ValueError(f"{wrong[0]}: expected shape {list(shape)}, got {headers[wrong[0]]}")
            is_interleaved = not module.is_concatenated or target.operations == ["Interleave(1)"]
            parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            for index in range(n_experts):
                names = tuple(f"{path}.{index}.{part}" for part in parts)
                found.append(_Expert(target.key, names, keys, index, is_transposed, is_interleaved))
    return found


class ExpertsQuantizer(PackedQuantizer):
    def __init__(self, config: QuantizeExperts) -> None:
        self.format, self.options = config.format, config.options
        super().__init__(SavedConfig(**config_for(self.format, self.options, [])))
        self.pre_quantized = False  # so transformers loads one tensor at a time
        self._projections: dict[str, _Projection] = {}

    def _place(self, model: Any, conversions: Sequence[Any], headers: Mapping[str, Header]) -> Placement:
        if quantized := find_matrices(headers):
            raise ValueError(f"{quantized[0].tensors[0][1]}: expected a dense checkpoint for QuantizeExperts, got this")
        experts = _fused_experts(model, conversions, headers)
        for key, stack in place(model, conversions, headers, Recipe(())).stacks.items():
            for row in stack.rows:
                experts.append(_Expert(key, tuple(m.name for m in row), tuple(m.keys["values"] for m in row)))
        if not experts:
            raise ValueError(
                f"QuantizeExperts: expected experts in the checkpoint, got none for {type(model).__name__}"
            )

        packed, layouts = dict(headers), dict[tuple[Any, ...], dict[str, Header]]()
        for expert in experts:
            path, _, name = expert.key.rpartition(".")
            _, n_out, n_in = matrix_shape(model.get_submodule(path), name)
            kind = n_out // len(expert.names), n_in, headers[expert.sources[0]].dtype
            if kind not in layouts:
                try:
                    (trial,) = tensors_for([torch.ones(kind[:2], dtype=kind[2])], self.format, self.options)
                except ValueError as error:
                    raise ValueError(f"{expert.key}, for QuantizeExperts: {error}") from None
                layouts[kind] = {ending: header_of(tensor) for ending, tensor in trial.items()}
            for source in expert.sources:
                packed.pop(source, None)
            projection = self._projections.setdefault(expert.key, _Projection([], layouts[kind]))
            projection.experts.append(expert)
            packed |= {f"{part}.{end}": header for part in expert.names for end, header in projection.layout.items()}
        # Programs that follow the config, as vLLM does, know the experts by these names, or by the file's.
        endings = sorted(
            {"gate_proj", "up_proj", "down_proj", *(n.rpartition(".")[2] for e in experts for n in e.names)}
        )
        target = rf"re:.*\.experts\.\d+\.({'|'.join(map(re.escape, endings))})$"
        self.quantization_config = SavedConfig(**config_for(self.format, self.options, [target]))
        self.recipe = read_recipe(self.quantization_config.to_dict())
        return place(model, conversions, packed, self.recipe)

    def substitute(self, model: Any, tensors: Mapping[str, Any], device_map: Any) -> dict[str, Any]:
        dense = {source for experts, _ in self._projections.values() for e in experts for source in e.sources}
        result = super().substitute(model, tensors, device_map)
        return {key: tensor for key, tensor in result.items() if key not in dense or tensor is not tensors[key]}

    def _quantize(self, key: str, tensors: Mapping[str, Any], device: Any) -> dict[str, Tensor]:
        """The packed file's tensors for one projection.

        They get their memory first, in one piece for each ending. Pieces that stayed between each expert's temporaries
        would keep the allocator from using those again, and double the peak.
        """
        experts, layout = self._projections[key]
        names = [name for expert in experts for name in expert.names]
        packed = {
            f"{name}.{ending}": place
            for ending, (shape, dtype) in layout.items()
            for name, place in zip(names, torch.empty(len(names), *shape, dtype=dtype, device=device), strict=True)
        }
        for expert in experts:
            parts = tensors_for(expert.read(tensors, device), self.format, self.options)
            for name, part in zip(expert.names, parts, strict=True):
                for ending, tensor in part.items():
                    packed[f"{name}.{ending}"].copy_(tensor)
        return packed

    def _fetch(self, tensors: Mapping[str, Any], device_map: Any) -> Fetch:
        owners = {name: key for key, (experts, _) in self._projections.items() for e in experts for name in e.names}
        ready: dict[str, Tensor] = {}

        def fetch(key: str) -> Tensor:
            if (owner := owners.get(key.rpartition(".")[0])) is None or key.endswith(".bias"):
                return tensors[key][...]
            if key not in ready:  # transformers asks for one projection's parameters in a row
                ready.clear()
                device = get_device(device_map or {"": "cpu"}, f"{owner}_packed", valid_torch_device=True)
                ready.update(self._quantize(owner, tensors, device))
            return ready[key]

        return fetch

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        super()._process_model_after_weight_loading(model, **options)
        self._projections = {}
