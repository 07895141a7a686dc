"""What a `quantization_config` says of its matrices. A field that changes their meaning, unknown here, is refused."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

Fields = Mapping[str, Any]
"""A JSON object."""
Rounding = bool | Literal["e8m0", "token", "static"]
"""As `quantize_input`, or "static": rows are rounded to e4m3 by a scale from the file."""
Layout = Literal["plain", "gptq", "gptqmodel", "gptq_v2", "awq"]
"""The first version of GPTQ stores each zero point less 1. GPTQModel subtracts from whole words, which may borrow."""


@dataclass(frozen=True)
class Scheme:
    """One way in which the config says that matrices are quantised."""

    field: str
    """Where it says so."""
    kind: Literal["int", "float"]
    bits: int
    block: tuple[int, int]
    """The outputs and the inputs that share a scale, with 0 for all of them."""
    symmetric: bool = True
    rounding: Rounding = False
    layout: Layout = "plain"


@dataclass(frozen=True)
class Recipe:
    """The config's schemes. Its lists of dense modules are not needed, since the files tell which those are."""

    schemes: tuple[Scheme, ...]
    by_name: Mapping[str, Scheme] = field(default_factory=dict)
    by_pattern: tuple[tuple[re.Pattern[str], Scheme], ...] = ()

    def candidates(self, names: Iterable[str]) -> tuple[Scheme, ...]:
        """The schemes that a matrix with these names may have, the likeliest first."""
        names = tuple(names)
        found = [self.by_name[name] for name in names if name in self.by_name]
        found = found or [scheme for pattern, scheme in self.by_pattern if any(map(pattern.match, names))]
        return tuple(found[:1]) or self.schemes


def _refuse(name: str, expected: str, got: object) -> ValueError:
    text = repr(got)
    return ValueError(f"quantization_config.{name}: expected {expected}, got {text[:200]}{'...' * (len(text) > 200)}")


def _choice(fields: Fields, name: str, allowed: Iterable[Any], default: Any, path: str = "") -> Any:
    value, allowed = default if fields.get(name) is None else fields[name], list(allowed)
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise _refuse(path + name, " or ".join(map(repr, allowed)), value)
    return value


def _block(name: str, sizes: Any) -> tuple[int, int]:
    if not (isinstance(sizes, (list, tuple)) and len(sizes) == 2 and all(type(n) is int and n > 0 for n in sizes)):
        raise _refuse(name, "positive sizes", sizes)
    return sizes[0], sizes[1]


def _group(name: str, size: Any) -> tuple[int, int]:
    return (1, 0) if size in (-1, None) else _block(name, (1, size))


def _require_unset(fields: Fields, names: Iterable[str], path: str = "") -> None:
    for name in names:
        if fields.get(name):
            raise _refuse(path + name, "none, since it changes the model in a way that is not served", fields[name])


def _permuted(name: str, got: object) -> ValueError:
    return _refuse(name, "columns in their own order, as permuted ones are not served", got)


_ARGUMENTS = {"num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "dynamic", "actorder"}
_ARGUMENTS |= {"scale_dtype", "zp_dtype", "observer", "observer_kwargs"}


def _rounding(rows: Fields | None, weights: Scheme) -> Rounding:
    """Only FP8 rows are rounded."""
    if not rows or (rows.get("type"), rows.get("num_bits", 8)) != ("float", 8):
        return False
    if not rows.get("dynamic"):
        return "static"
    if (group := rows.get("group_size")) in (None, -1) or (weights.bits == 8 and group != weights.block[1]):
        return "token"
    return "e8m0" if "uint8" in str(rows.get("scale_dtype")) else True


def _config_group(path: str, group: Fields) -> Scheme:
    _require_unset(group, group.keys() - {"targets", "weights", "input_activations", "format"}, f"{path}.")
    weights, at = group["weights"], f"{path}.weights."
    _require_unset(weights, weights.keys() - _ARGUMENTS | {"dynamic"}, at)
    if weights.get("actorder") not in (None, False, "weight", "static"):
        raise _permuted(f"{at}actorder", weights["actorder"])
    kind = _choice(weights, "type", ("int", "float"), "int", at)
    bits = _choice(weights, "num_bits", (2, 4, 8) if kind == "int" else (4, 8), 8, at)
    implied = "tensor" if weights.get("group_size") is None else "group"
    strategy = _choice(weights, "strategy", ("tensor", "channel", "group", "tensor_group", "block"), implied, at)
    if strategy == "block":
        block = _block(f"{at}block_structure", weights.get("block_structure"))
    else:
        block = {"tensor": (0, 0), "channel": (1, 0)}.get(strategy) or _group(f"{at}group_size", weights["group_size"])
    scheme = Scheme(path, kind, bits, block, weights.get("symmetric", True))
    return replace(scheme, rounding=_rounding(group.get("input_activations"), scheme))


def _compressed_tensors(fields: Fields) -> Recipe:
    if (fields.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refuse("sparsity_config.format", "'dense'", fields["sparsity_config"]["format"])
    if "marlin" in str(fields.get("format")):
        raise _refuse("format", "a layout that is not one kernel's own", fields["format"])
    for name, transform in ((fields.get("transform_config") or {}).get("config_groups") or {}).items():
        if online := {each["location"] for each in transform["apply"]} - {"weight_input", "weight_output"}:
            raise _refuse(f"transform_config.config_groups.{name}", "rotations of weights, not at run time", online)
    targets: dict[str, Scheme] = {}
    for name, group in (fields.get("config_groups") or {}).items():
        if group.get("weights"):
            targets |= dict.fromkeys(group["targets"], _config_group(f"config_groups.{name}", group))
    # As in compressed-tensors: a name comes before the patterns, those go by the alphabet, and a class comes last.
    patterns = tuple((re.compile(target[3:]), targets[target]) for target in sorted(targets) if target[:3] == "re:")
    schemes = dict.fromkeys(targets[target] for target in sorted(targets, key=lambda target: target != "Linear"))
    return Recipe(tuple(schemes), targets, patterns)


def _fp8(fields: Fields) -> Recipe:
    is_mx = fields["quant_method"] == "mxfp8"
    rounding: Rounding = "e8m0" if is_mx or fields.get("scale_fmt") == "ue8m0" else True
    if _choice(fields, "activation_scheme", ("dynamic", "static"), "dynamic") == "static":
        rounding = "static"
    _choice(fields, "fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    block = _block("weight_block_size", fields.get("weight_block_size") or ((1, 32) if is_mx else (128, 128)))
    schemes = [Scheme("weight_block_size", "float", 8, each, True, rounding) for each in (block, (0, 0), (1, 0))]
    return Recipe((*schemes, Scheme("expert_dtype", "float", 4, (1, 32), True, rounding)))


def _mxfp4(fields: Fields) -> Recipe:
    return Recipe((Scheme("quant_method", "float", 4, (1, 32)),))


_MODELOPT = {
    "fp8": Scheme("quant_algo", "float", 8, (0, 0), True, "static"),
    "fp8_per_channel_per_token": Scheme("quant_algo", "float", 8, (1, 0), True, "token"),
    "fp8_pb_wo": Scheme("quant_algo", "float", 8, (128, 128)),
    "mxfp8": Scheme("quant_algo", "float", 8, (1, 32), True, "e8m0"),
    "nvfp4": Scheme("quant_algo", "float", 4, (1, 16)),
    "w4a16_nvfp4": Scheme("quant_algo", "float", 4, (1, 16)),
}


def _modelopt(fields: Fields) -> Recipe:
    fields = fields.get("quantization", fields)  # as in hf_quant_config.json
    if _choice(fields, "quant_algo", (*_MODELOPT, "mixed_precision"), None) != "mixed_precision":
        scheme, groups = _MODELOPT[fields["quant_algo"].lower()], (fields.get("config_groups") or {}).values()
        is_weights_only = bool(groups) and not any(group.get("input_activations") for group in groups)
        return Recipe((replace(scheme, rounding=False) if is_weights_only else scheme,))
    layers = fields["quantized_layers"].items()
    names = [_choice(layer, "quant_algo", _MODELOPT, None, f"quantized_layers.{name}.") for name, layer in layers]
    return Recipe(tuple(_MODELOPT[name] for name in dict.fromkeys(names)))


def _integers(fields: Fields, layout: Layout) -> Recipe:
    """GPTQ and AWQ. Shapes tell their schemes apart, but for symmetry: there, heeding zero points is always right."""
    _require_unset(fields, ("adapter", "is_marlin_format", "rotation"))
    _choice(fields, "pack_dtype", ("int32",), "int32")
    overrides: dict[str, Fields] = {"": {}}
    overrides |= {
        f"{table}.{name}.": override
        for table in ("dynamic", "extra_config")
        for name, override in (fields.get(table) or {}).items()
        if not name.startswith("-:") and override.get("bits", 0) < 16
    }
    schemes: dict[Scheme, None] = {}
    for path, override in overrides.items():
        own = {**fields, **override}
        block = _group(f"{path}group_size", own.get("group_size", own.get("q_group_size", 128)))
        if own.get("desc_act") and block[1] and not own.get("static_groups"):
            raise _permuted(f"{path}desc_act", True)
        bits = _choice(own, "bits", (4,) if layout == "awq" else (2, 4, 8), own.get("w_bit", 4), path)
        symmetric = layout != "awq" and own.get("sym", False)
        schemes[Scheme("bits, group_size and sym", "int", bits, block, symmetric, False, layout)] = None
    return Recipe(tuple(sorted(schemes, key=lambda scheme: scheme.symmetric)))


def _gptq(fields: Fields) -> Recipe:
    name = "checkpoint_format" if fields.get("checkpoint_format") else "format"
    layout = _choice(fields, name, ("gptq", "gptq_v2"), "gptq")
    return _integers(fields, "gptqmodel" if layout == "gptq" and "gptqmodel" in str(fields.get("meta")) else layout)


def _awq(fields: Fields) -> Recipe:
    for name in ("version", "format"):
        _choice(fields, name, ("gemm",), "gemm")
    return _integers(fields, "awq")


_AUTO_ROUND: dict[str, Layout] = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}
_READERS: dict[str, Callable[[Fields], Recipe]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": lambda fields: _integers(fields, _AUTO_ROUND[fields["packing_format"]]),
}
_UNDERSTOOD = {"sparsity_config", "transform_config", "kv_cache_scheme", "activation_scheme", "extra_config"}
_UNDERSTOOD |= {"exllama_config"}  # it only chooses a kernel


def _method(fields: Fields) -> Any:
    return fields.get("quant_method") or (fields.get("producer") or {}).get("name")


def is_readable(fields: Fields) -> bool:
    """Whether the `quant_method` is one of ours."""
    if _method(fields) == "auto-round":
        return fields.get("packing_format") in _AUTO_ROUND
    return _method(fields) in _READERS


def read_recipe(fields: Fields) -> Recipe:
    if isinstance(inner := fields.get("quantization_config"), Mapping):  # as transformers 4 saved compressed-tensors'
        fields = {name: value for name, value in fields.items() if name != "quantization_config"} | dict(inner)
    if not is_readable(fields):
        raise _refuse("quant_method", f"one of {', '.join(_READERS)}", fields.get("quant_method"))
    _require_unset(fields, [name for name in fields.keys() - _UNDERSTOOD if name.endswith(("_config", "_scheme"))])
    try:
        return _READERS[_method(fields)](fields)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config: expected the fields of {_method(fields)}, got {error!r}") from error


SIDECAR = "hf_quant_config.json"
"""Older releases of ModelOpt describe a checkpoint only in this file."""


def read_sidecar(path: str | os.PathLike[str]) -> Fields:
    return {"quant_method": "modelopt", **json.loads(Path(path).read_text())}
