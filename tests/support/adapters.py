"""Small models with PEFT's adapters on their experts."""

import peft
import torch

from tests.support.models import small_model

MATRICES = ["experts.gate_up_proj", "experts.down_proj"]


def lora_config(targets=MATRICES, modules=(), **options):
    """Both factors are random, and the scale is not 1."""
    options = {"r": 3, "lora_alpha": 5, "init_lora_weights": False} | options
    return peft.LoraConfig(target_modules=list(modules), target_parameters=list(targets), **options)


def adapted(model, *arguments, **options):
    """A model, or the small one of a family, with an adapter that is the same at every call."""
    model = small_model(model) if isinstance(model, str) else model
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora_config(*arguments, **options))
