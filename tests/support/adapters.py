"""Small models with PEFT's adapters on their experts."""

import dataclasses

import peft
import tokenizers
import torch
import transformers

from tests.support import checkpoints
from tests.support.checkpoints import load
from tests.support.models import small_model, token_ids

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


@torch.no_grad()
def logits(model):
    return {"output": model(token_ids().to(model.device), use_cache=False)[0]}


def without_rounding(model):
    for module in model.modules():
        for name, packing in getattr(module, "_packings", {}).items():
            module._packings[name] = dataclasses.replace(packing, rounding=False)
    return model


def packed_and_dense(format, folder, device="cpu"):
    """Two functions that load the same model. FP8 rounds no rows here, so that the two compute the same."""
    if format == "int4":
        packed, dense = checkpoints.int4(folder)
        return lambda: load(packed, device), lambda: load(dense, device, "eager")
    path = checkpoints.mxfp4(folder) if format == "mxfp4" else checkpoints.fp8(folder, fp4=format == "fp4")
    kind = transformers.Mxfp4Config if format == "mxfp4" else transformers.FineGrainedFP8Config

    def load_dense():
        return load(path, "cpu", "eager", quantization_config=kind(dequantize=True)).to(device, torch.float32)

    return lambda: without_rounding(load(path, device)), load_dense


def with_tokenizer(path):
    """Give a small checkpoint a tokenizer, whose words are `w3` to `w49`."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(50)}, unk_token="w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special).save_pretrained(
        path
    )
    return path
