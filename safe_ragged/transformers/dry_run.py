"""A load's own checks, on a model without values, from a checkpoint's headers."""

from __future__ import annotations

import copy

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

from ..checkpoints.summary import Checkpoint
from . import audit
from .placement import Renamer
from .quantizer import PackedQuantizer, SavedConfig


def check_load(checkpoint: Checkpoint) -> bool:
    """Raise the `ValueError` that a load would. Return False, with nothing checked, if transformers lacks the model."""
    architecture = next(iter(checkpoint.config.get("architectures") or ()), "")
    model_class = getattr(transformers, str(architecture), None)
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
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
    found = {key for target in map(renamer.target, tensors) for key in target.keys}
    audit.check_keys(model, renamer.state.keys() - found, found - renamer.state.keys(), bool(fields))
    if not fields:
        audit.check_dtypes(model, conversions, headers)
    return True
