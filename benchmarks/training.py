"""The expert layer's forward and backward pass at 8,192 tokens, beside compiled transformers."""

import functools

import torch

from safe_ragged import moe_experts
from tests.support.accuracy import assert_agree

from .experts import ids_for
from .layers import LAYERS, randn, random_weights
from .peers.transformers import transformers_grouped
from .timing import compare_device_us

CASES = [*((layer, 8192) for layer in LAYERS), (LAYERS[2], "layer_2")]
FUNCTIONS = {
    "ours": torch.compile(moe_experts, fullgraph=True, dynamic=False),
    "transformers": transformers_grouped,
}


def inputs_for(layer, ids):
    w_up = random_weights(layer.n_experts, layer.hidden, 2 * layer.inner)
    w_down = random_weights(layer.n_experts, layer.inner, layer.hidden)
    return randn(len(ids), layer.hidden), randn(*ids.shape).softmax(1), w_up, w_down


def step(function, ids, inputs):
    x, weights, w_up, w_down = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(x, ids, weights, w_up, w_down), leaves, inputs[0])


def saved_mib(function, ids, inputs):
    """The memory that a forward pass leaves allocated, apart from its output."""
    x, *rest = (tensor.detach().requires_grad_() for tensor in inputs)
    before = torch.cuda.memory_allocated()
    out = function(x, ids, *rest)
    return (torch.cuda.memory_allocated() - before - out.nbytes) / 2**20


def _warm_up(layer, name):
    ids = ids_for(layer, 8192)
    step(FUNCTIONS[name], ids, inputs_for(layer, ids))


def warm_up_jobs():
    return [functools.partial(_warm_up, layer, name) for layer in LAYERS for name in FUNCTIONS]


def measure(layer, tokens):
    ids = ids_for(layer, tokens)
    inputs = inputs_for(layer, ids)
    steps = {name: [functools.partial(step, function, ids, inputs)] for name, function in FUNCTIONS.items()}
    for ours, theirs in zip(steps["ours"][0](), steps["transformers"][0](), strict=True):
        assert_agree(ours, theirs, within=0.02)
    times = compare_device_us(steps)
    saved = {name: saved_mib(function, ids, inputs) for name, function in FUNCTIONS.items()}
    return {
        "Layer": layer.name if tokens == 8192 else f"{layer.name}, real {tokens}",
        "Roofline": 3 * layer.roofline_us(ids),
        "Ours": times["ours"],
        "transformers": times["transformers"],
        "Speed-up": times["transformers"] / times["ours"],
        "Our saved MiB": saved["ours"],
        "Its saved MiB": saved["transformers"],
    }


def run():
    return [measure(*case) for case in CASES]
