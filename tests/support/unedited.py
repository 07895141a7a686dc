"""A program that knows nothing of safe_ragged. It prints what its models turn out to be, as JSON."""

import json
import sys

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

dense, experts, packed = sys.argv[1:]
found = {}


def note(name, model):
    model(torch.tensor([[3, 4, 5]]))
    is_packed = any(".experts." in key and p.element_size() == 1 for key, p in model.named_parameters())
    found[name] = [model.config._experts_implementation == "safe_ragged", is_packed, "safe_ragged" in sys.modules]


class Subclass(transformers.Qwen3MoeForCausalLM):
    pass


note("no experts", AutoModelForCausalLM.from_pretrained(dense))
note(
    "no experts in this size",
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(experts, mlp_only_layers=[0])),
)
note("another", AutoModelForCausalLM.from_pretrained(experts, experts_implementation="eager"))
note("packed", AutoModelForCausalLM.from_pretrained(packed))
note("packed, by its class", transformers.Qwen3MoeForCausalLM.from_pretrained(packed))
note(
    "dequantised",
    AutoModelForCausalLM.from_pretrained(
        packed, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    ),
)
note("dense", AutoModelForCausalLM.from_pretrained(experts))
note("from its config", AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(experts)))
note("a subclass", Subclass(AutoConfig.from_pretrained(experts)))
note(
    "another, later",
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(experts), experts_implementation="eager"),
)
print(json.dumps(found))
