"""A load's own checks, on a model without values, from a checkpoint's headers."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

from ..checkpoints import Recipe
from ..checkpoints.summary import Checkpoint
from . import audit
from .placement import Renamer, place
from .quantizer import PackedQuantizer, SavedConfig


def check_load(checkpoint: Checkpoint) -> bool:
    """Raise the `ValueError` that a load would. Return False, with nothing checked, if transformers lacks the model."""
    architecture = next(iter(checkpoint.config.get("architectures") or ()), "")
    model_class: Any = getattr(transformers, str(architecture), None)
    if getattr(model_class, "config_class", None) is None:
        return False
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(copy.deepcopy(dict(checkpoint.config))))
    conversions, headers = get_model_conversion_mapping(model), checkpoint.headers
    tensors = {key: torch.zeros((), dtype=dtype).expand(shape) for key, (shape, dtype) in headers.items()}
    if isinstance(fields := checkpoint.field("quantization_config"), dict):
        quantizer = PackedQuantizer(SavedConfig(**fields))
        quantizer.preprocess_model(model)
        quantizer.prepare(model, conversions, headers)
        tensors = quantizer.substitute(model, tensors, None)
    renamer = Renamer(model, conversions)
    targets = {key: renamer.target(key) for key in tensors}
    shapes = [
        (target.key, headers[key].shape, tuple(renamer.state[target.key].shape))
        for key, target in targets.items()
        if target.converter is None and target.key in renamer.state and isinstance(tensors[key], torch.Tensor)
    ]
    if misfit := next((entry for entry in shapes if entry[1] != entry[2]), None):
        raise ValueError(f"{misfit[0]}: expected shape {list(misfit[2])} from the checkpoint, got {list(misfit[1])}")
    found = {key for target in targets.values() for key in target.keys}
    if not fields:
        audit.check_codes(model, conversions, headers)
        place(model, conversions, headers, Recipe(()))  # for an expert that is missing from its stack
    audit.check_keys(model, renamer.state.keys() - found, found - renamer.state.keys(), bool(fields))
    return True
