"""The Qwen3 layer's forward and backward pass with LoRA, beside the frozen layer and PEFT's merged path."""

import functools
import gc

import peft
import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from safe_ragged import LoRA, moe_experts
from safe_ragged.peft import patch
from tests.support.accuracy import assert_agree

from .layers import LAYERS, randn, random_weights
from .report import print_row
from .timing import compare_device_us

LAYER, RANK, TOKENS = LAYERS[0], 16, (1024, 8192)
OURS = ("LoRA", "Patched PEFT")
WAYS = ("Frozen", *OURS, "PEFT")


def _through_peft(w_up, w_down, lora_up, lora_down, prepare):
    """transformers' experts under PEFT's wrappers, and their factors, which are given the values of ours."""
    sizes = {"hidden_size": LAYER.hidden, "moe_intermediate_size": LAYER.inner, "num_experts": LAYER.n_experts}
    with torch.device("meta"):
        experts = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm"))
    experts.gate_up_proj, experts.down_proj = torch.nn.Parameter(w_up.mT), torch.nn.Parameter(w_down.mT)
    targets = ["gate_up_proj", "down_proj"]
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=[], target_parameters=targets)
    model = prepare(peft.get_peft_model(torch.nn.ModuleDict({"experts": experts}), config))
    outer, factors = model.get_base_model()["experts"], []
    for wrapper, lora in ((outer.base_layer, lora_up), (outer, lora_down)):
        factors += [wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight]
        for factor, value in zip(factors[-2:], _flat(lora.a, lora.b), strict=True):
            factor.data.copy_(value.detach())
    return outer, factors


def _flat(a, b):
    return a.mT.flatten(0, 1), b.permute(2, 1, 0).flatten(1)


def layers():
    """Each way as `f(x, ids, weights)`, with its factors. All have the same matrices."""
    shapes = (LAYER.hidden, 2 * LAYER.inner), (LAYER.inner, LAYER.hidden)
    matrices = [random_weights(LAYER.n_experts, *shape) for shape in shapes]
    factors = [
        random_weights(LAYER.n_experts, *shape, k_major=False).float().requires_grad_()
        for n_in, n_out in shapes
        for shape in ((n_in, RANK), (RANK, n_out))
    ]
    lora_up, lora_down = LoRA(*factors[:2]), LoRA(*factors[2:])
    frozen = functools.partial(moe_experts, w_up=matrices[0], w_down=matrices[1])
    return {
        "Frozen": (frozen, []),
        "LoRA": (functools.partial(frozen, lora_up=lora_up, lora_down=lora_down), factors),
        "Patched PEFT": _through_peft(*matrices, lora_up, lora_down, patch),
        "PEFT": _through_peft(*matrices, lora_up, lora_down, lambda model: model),
    }


def inputs_for(n_tokens):
    return randn(n_tokens, LAYER.hidden), LAYER.random_ids(n_tokens), randn(n_tokens, LAYER.k).softmax(1)


def step(layer, factors, x, ids, weights):
    leaves = x.detach().requires_grad_(), weights.detach().requires_grad_()
    return torch.autograd.grad(layer(leaves[0], ids, leaves[1]), (*leaves, *factors), x)


def saved_mib(layer, x, ids, weights):
    """The memory that a forward pass leaves allocated, apart from its output."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    out = layer(x.detach().requires_grad_(), ids, weights.detach().requires_grad_())
    gc.collect()  # PEFT leaves cycles
    return (torch.cuda.memory_allocated() - before - out.nbytes) / 2**20


def _warm_up(way, n_tokens):
    step(*layers()[way], *inputs_for(n_tokens))


def warm_up_jobs():
    return [functools.partial(_warm_up, way, n_tokens) for way in ("Frozen", *OURS) for n_tokens in TOKENS]


def measure(ways, n_tokens):
    inputs = inputs_for(n_tokens)
    steps = {way: functools.partial(step, *ways[way], *inputs) for way in WAYS}
    gc.collect()  # an autograd node that is left from another stream would break the capture
    times = compare_device_us({way: [call] for way, call in steps.items()}, rounds=9)
    saved = {way: saved_mib(ways[way][0], *inputs) for way in WAYS}
    ours, patched, theirs = (steps[way]() for way in (*OURS, "PEFT"))
    for gradients in ((*ours[:2], *_flat(*ours[2:4]), *_flat(*ours[4:])), patched):
        for got, expected in zip(gradients, theirs, strict=True):
            assert_agree(got, expected, within=0.02)
    for way in WAYS:
        row = {"Tokens": f"{n_tokens:,}", "Way": way, "Time": times[way], "Saved MiB": saved[way]}
        row["Time over frozen"], row["Saved over frozen"] = times[way] / times["Frozen"], saved[way] / saved["Frozen"]
        row["Speed-up on PEFT"] = times["PEFT"] / times[way] if way in OURS else None
        print_row(row)
        yield row


def run():
    ways = layers()
    return [row for n_tokens in TOKENS for row in measure(ways, n_tokens)]
