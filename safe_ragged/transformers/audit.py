"""The count at the end of a load. transformers only logs what it finds missing or left over."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from ..checkpoints import Header, is_cache_scale, is_quantized_dtype, looks_quantized
from .experts import NAME, is_experts
from .packed import is_packed
from .placement import Renamer


def _prefixes(key: str) -> Iterator[str]:
    return (key[: dot.start()] for dot in re.finditer(r"\.", key))


def _some(keys: Sequence[str]) -> str:
    return keys[0] if len(keys) == 1 else f"{keys[0]} and {len(keys) - 1} more, up to {keys[-1]}"


def _needed(model: Any, keys: Collection[str], is_quantized: bool) -> list[str]:
    """Those of the keys that no sound checkpoint lacks. A new head, or a user's own parameter, may be left to draw."""
    modules = dict(model.named_modules())
    # A block holds the experts with their router and shared experts.
    blocks = {name.rpartition(".")[0] or name for name, module in modules.items() if is_experts(module)}
    blocks |= {name for name, module in modules.items() if is_packed(module)}
    if is_quantized:
        blocks |= {name for name, m in modules.items() if isinstance(m, nn.Linear) and re.search(r"\.\d+\.", name)}
    excused = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_missing or ()]
    tied = {*model.all_tied_weights_keys.keys(), *model.all_tied_weights_keys.values()}
    keys = [key for key in keys if key not in tied and not any(pattern.search(key) for pattern in excused)]
    return sorted(key for key in keys if looks_quantized(key) or not blocks.isdisjoint(_prefixes(key)))


def _wasted(model: Any, keys: Collection[str], are_codes: bool = False) -> list[str]:
    """Those of the unused keys that bear on the model. It may leave out whole layers, a tower or a head."""
    present = {prefix for key in model.state_dict() for prefix in _prefixes(key)}
    whole = {name for name, module in model.named_modules() if is_experts(module) or is_packed(module)}

    def bears(key: str) -> bool:
        layer = re.match(r".*?\.\d+(?=\.)", key)
        is_here = key.rpartition(".")[0] in present or (layer is not None and layer[0] in present)
        return not whole.isdisjoint(_prefixes(key)) or (is_here and (are_codes or looks_quantized(key)))

    def in_model(key: str) -> list[str]:
        return [key, f"{model.base_model_prefix}.{key}", key.removeprefix(f"{model.base_model_prefix}.")]

    excused = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]
    keys = [key for key in keys if not is_cache_scale(key) and not any(pattern.search(key) for pattern in excused)]
    return sorted(key for key in keys if any(map(bears, in_model(key))))


def _lost_config(model: Any) -> str:
    if getattr(model.config, "quantization_config", None):
        return ""
    if hasattr(model.config, "quantization_config"):
        return " The quantization_config is None: passing that to an Auto class erases the checkpoint's own."
    return " The config has no quantization_config."


def check_keys(model: Any, missing: Collection[str], unexpected: Collection[str], is_quantized: bool) -> None:
    needed, wasted = _needed(model, missing, is_quantized), _wasted(model, unexpected)
    faults = [f"{_some(needed)}: expected in the checkpoint, got none."] if needed else []
    if wasted:
        faults.append(f"{_some(wasted)}: expected a use for each tensor of experts or of a quantised matrix, got none.")
    if faults:
        hint = _lost_config(model) if any(map(looks_quantized, wasted)) else ""
        raise ValueError(f'{" ".join(faults)} With experts_implementation="{NAME}", such a model is refused.{hint}')


def check_fit(model: Any, mismatched: Collection[tuple[str, Any, Any]], failures: Mapping[str, str]) -> None:
    """An expert that is missing shows as a stack of another shape, or as two stacks that cannot be joined."""
    shapes = {key: (list(expected), list(got)) for key, got, expected in mismatched}
    for key in _needed(model, [*shapes, *failures], False):
        if key in shapes:
            raise ValueError("{}: expected shape {} from the checkpoint, got {}".format(key, *shapes[key]))
        raise ValueError(f"{key}: expected tensors that can be joined into it, got this error:\n{failures[key]}")


def check_codes(
    model: Any, conversions: Sequence[Any], headers: Mapping[str, Header], unexpected: Collection[str] = ()
) -> None:
    """Refuse codes that transformers drops, or casts to another dtype as if they were weights."""
    codes = {key: header for key, header in headers.items() if is_quantized_dtype(header.dtype) and header.shape[1:]}
    if not codes:
        return
    renamer = Renamer(model, conversions)
    for key, header in codes.items():
        target = renamer.target(key)
        if target.key in unexpected and _wasted(model, [target.key], are_codes=True):
            raise ValueError(f"{key}: expected a use for each quantised tensor, got none")
        loaded = renamer.state.get(target.key)
        if loaded is None or loaded.dtype == header.dtype:
            continue
        is_decoded = target.converter is not None and (
            any("scale" in source for source in target.converter.source_patterns)
            or any(hasattr(operation, "hf_quantizer") for operation in target.converter.operations)
        )
        if not is_decoded and (loaded.is_floating_point() or header.dtype.is_floating_point):
            raise ValueError(
                f"{key}: expected {loaded.dtype}, or a quantization_config that tells how to read it, got {header}."
                f"{_lost_config(model)}"
            )


def check_shapes(model: nn.Module, before: Mapping[str, tuple[int, ...]]) -> None:
    """Beside a quantizer, transformers takes whatever shape it finds, such as three experts for four."""
    for key, shape in expert_shapes(model).items():
        if before.get(key, shape) != shape:
            raise ValueError(f"{key}: expected shape {list(before[key])}, got {list(shape)} from the checkpoint")


def expert_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    experts = [(name, module) for name, module in model.named_modules() if is_experts(module)]
    return {key: tuple(p.shape) for name, module in experts for key, p in module.named_parameters(name)}
