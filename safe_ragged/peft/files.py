"""From the tensors of an adapter's file to the model's: each one finds its place, or the load is refused."""

from __future__ import annotations

import copy
import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from peft.tuners import lora
from peft.utils.other import get_pattern_key
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from .wrapper import adapts_experts

_PREFIX = "base_model.model."
_OF_ONE_EXPERT = re.compile(r"(?P<experts>.*experts\.)(?P<index>\d+)\.(?P<matrix>\w+)\.lora_[AB]\.weight")
_ROLES = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}


@dataclass
class _Factors:
    """The adapter of one matrix of one expert, from a model in which each is a linear layer."""

    name: str
    expert: int
    role: str
    a: Tensor
    """`[rank, in]`."""
    b: Tensor
    """`[out, rank]`."""


def _divisor(config: lora.LoraConfig, rank: int) -> float:
    return math.sqrt(rank) if config.use_rslora else rank


def _alpha(config: lora.LoraConfig, name: str) -> float:
    return config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, name), config.lora_alpha)


def _scale(config: lora.LoraConfig, factors: _Factors) -> float:
    return _alpha(config, factors.name) / _divisor(config, len(factors.a))


def _name_in_config(name: str, layer: lora.LoraLayer) -> str:
    """What the config's patterns are matched against: the name of the module, or of the parameter."""
    name = name.replace(".base_layer", "")
    return f"{name}.{layer.parameter_name}" if isinstance(layer, lora.ParamWrapper) else name


def take_scales(model: PreTrainedModel, adapter: str, config: lora.LoraConfig) -> None:
    """Give an adapter's layers the scales of another config, whose factors are about to replace theirs."""
    config = copy.deepcopy(config)
    convert_peft_config_for_transformers(config, model, None)
    for name, layer in model.named_modules():
        if isinstance(layer, lora.LoraLayer) and adapter in layer.scaling:
            layer.lora_alpha[adapter] = _alpha(config, _name_in_config(name, layer))
            layer.use_rslora[adapter] = config.use_rslora
            layer.scaling[adapter] = layer.lora_alpha[adapter] / _divisor(config, layer.r[adapter])
    for field in ("lora_alpha", "alpha_pattern", "use_rslora"):
        setattr(model.peft_config[adapter], field, getattr(config, field))


def _outputs(wrapper: lora.ParamWrapper, role: str) -> slice:
    """Which outputs of the stacked matrix belong to a role."""
    if wrapper.parameter_name != "gate_up_proj":
        return slice(None)
    half, inner = int(role == "up"), wrapper.out_features // 2
    return slice(half * inner, (half + 1) * inner) if wrapper.get_base_layer().is_concatenated else slice(half, None, 2)


def _set_rank_and_scale(
    wrapper: lora.ParamWrapper, name: str, config: lora.LoraConfig, adapter: str, rank: int, scale: float
) -> None:
    """In the wrapper of the parameter `name`, and in the config, so that the adapter is right when saved again."""
    if rank != wrapper.r[adapter]:
        old, width = wrapper.lora_A[adapter].weight, rank * wrapper.num_experts
        options = {"bias": False, "device": old.device, "dtype": old.dtype}
        wrapper.lora_A[adapter] = nn.Linear(wrapper.in_features, width, **options).requires_grad_(old.requires_grad)
        wrapper.lora_B[adapter] = nn.Linear(width, wrapper.out_features, **options).requires_grad_(old.requires_grad)
    elif scale == wrapper.scaling[adapter]:
        return
    alpha = scale * _divisor(config, rank)
    wrapper.r[adapter], wrapper.lora_alpha[adapter], wrapper.scaling[adapter] = rank, alpha, scale
    # The first pattern that matches counts. A file sorts them, and a bracket comes before PEFT's own, which begin `.*`.
    pattern = f"({re.escape(name)})"
    config.rank_pattern = {pattern: rank} | config.rank_pattern | {pattern: rank}
    config.alpha_pattern = {pattern: alpha} | config.alpha_pattern | {pattern: alpha}


def _stack(
    wrapper: lora.ParamWrapper, name: str, config: lora.LoraConfig, adapter: str, parts: list[_Factors]
) -> tuple[Tensor, Tensor]:
    """The wrapper's A and B. The gate and the linear half get ranks of their own. Ranks left over are zero."""
    ranks = [0] * wrapper.num_experts
    for part in parts:
        n_out = len(range(wrapper.out_features)[_outputs(wrapper, part.role)])
        rank = len(part.a)
        if part.expert >= len(ranks) or (part.a.shape, part.b.shape) != ((rank, wrapper.in_features), (n_out, rank)):
            raise ValueError(
                f"{part.name}: expected factors [rank, {wrapper.in_features}] and [{n_out}, rank] for one of "
                f"{len(ranks)} experts, got {list(part.a.shape)} and {list(part.b.shape)} for expert {part.expert}"
            )
        ranks[part.expert] += rank
    rank = max(wrapper.r[adapter], *ranks)
    scale = max((_scale(config, part) for part in parts), default=0) or wrapper.scaling[adapter]
    _set_rank_and_scale(wrapper, name, config, adapter, rank, scale)

    a, b = torch.zeros(len(ranks), rank, wrapper.in_features), torch.zeros(wrapper.out_features, rank, len(ranks))
    for part in sorted(parts, key=lambda part: part.role, reverse=True):  # filled from the end, so the gate is first
        end = ranks[part.expert]
        start = ranks[part.expert] = end - len(part.a)
        a[part.expert, start:end] = part.a
        b[_outputs(wrapper, part.role), start:end, part.expert] = part.b.float() * (_scale(config, part) / scale)
    return a.flatten(0, 1), b.flatten(1)


def _wrappers(model: nn.Module, adapter: str) -> dict[str, lora.ParamWrapper]:
    """Those that hold this adapter for a matrix of experts, by their names."""
    return {name: m for name, m in model.named_modules() if adapts_experts(m) and adapter in m.lora_A}


def _unused(keys: Collection[str]) -> ValueError:
    return ValueError(
        f"{min(keys)}: expected a layer of the model for this tensor of the adapter, got none"
        f"{f', nor for {len(keys) - 1} more' * (len(keys) > 1)}. The adapter's config does not target that layer under "
        "this name, or the adapter is for another model."
    )


def _incomplete(key: str) -> ValueError:
    return ValueError(f"{key}: expected in the adapter, which has the factors that go with it, got none")


def stack_factors(model: PreTrainedModel, adapter: str, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replace the factors of each expert's own matrices by those of the stacked ones.

    PEFT has such a conversion, but it doubles rank and alpha, which rsLoRA's root does not cancel. It also ignores
    `alpha_pattern`, and misplaces the factors of the gate unless `down_proj` has some too.
    """
    modules = dict(model.named_modules())
    tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in state_dict.items()}
    found = {key.rsplit(".", 2)[0]: match for key in tensors if (match := _OF_ONE_EXPERT.fullmatch(key))}
    found = {name: match for name, match in found.items() if name not in modules}
    if not found:
        return state_dict

    wrappers = _wrappers(model, adapter)
    by_experts: dict[str, dict[bool, str]] = defaultdict(dict)
    for name, wrapper in wrappers.items():
        by_experts[name.replace(".base_layer", "") + "."][wrapper.parameter_name == "down_proj"] = name
    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    renamed = {
        path: path
        if path in by_experts
        else rename_source_key(path, renamings, [], model.base_model_prefix, by_experts)[0]
        for path in {match["experts"] for match in found.values()}
    }

    parts: dict[str, list[_Factors]] = {name: [] for name in wrappers if f"{name}.lora_A.weight" not in tensors}
    for name, match in found.items():
        role = _ROLES.get(match["matrix"], "")
        place = by_experts.get(renamed[match["experts"]], {}).get(role == "down")
        if not role or place not in parts:
            raise _unused([match[0]])
        keys = f"{name}.lora_A.weight", f"{name}.lora_B.weight"
        if lacking := [key for key in keys if key not in tensors]:
            raise _incomplete(lacking[0])
        parts[place].append(_Factors(name, int(match["index"]), role, *(tensors[key] for key in keys)))

    stacked = {key: t for key, t in state_dict.items() if not _is_among(key.removeprefix(_PREFIX), found)}
    for name, its in parts.items():
        parameter = _name_in_config(name, wrappers[name])
        a, b = _stack(wrappers[name], parameter, model.peft_config[adapter], adapter, its)
        stacked |= {f"{_PREFIX}{name}.lora_A.weight": a, f"{_PREFIX}{name}.lora_B.weight": b}
    return stacked


def _is_among(key: str, layers: Collection[str]) -> bool:
    return key.rsplit(".", 2)[0] in layers and key.endswith(".weight")


def check_keys(model: nn.Module, adapter: str, missing: Collection[str], unused: Collection[str]) -> None:
    """Refuse a file that has a tensor with no place, one factor of a pair, or factors for only some of the experts.

    Args:
        missing: The keys of the model that the file lacks. A layer that has no factors in it is left as it was.
        unused: The keys of the file that the model lacks.
    """
    # Of a module in `modules_to_save`, PEFT may write further copies that it never reads.
    if unused := [key for key in unused if not {"modules_to_save", "original_module"} & set(key.split("."))]:
        raise _unused(unused)

    def keys(name: str) -> set[str]:
        return {f"{name}.lora_{factor}.{adapter}.weight" for factor in "AB"}

    groups = [keys(name) for name, module in model.named_modules() if isinstance(module, lora.LoraLayer)]
    for group in (*groups, set().union(*map(keys, _wrappers(model, adapter)))):
        lacking = {key for key in group if key in missing}
        if lacking and lacking != group:
            raise _incomplete(min(lacking))
