"""The expert layer's forward and backward pass, beside SonicMoE, compiled transformers and the bare products."""

import functools

import torch

from safe_ragged import moe_experts
from tests.support.accuracy import assert_agree

from .experts import ALL_LAYERS, ids_for
from .layers import LAYERS, randn, random_weights
from .peers import sonic
from .peers.cublas import bare_products
from .peers.transformers import transformers_grouped
from .report import mean_row, print_row
from .timing import compare_device_us

TOKENS = (8192, 32768)
CASES = [*((layer, n_tokens) for layer in ALL_LAYERS for n_tokens in TOKENS), (LAYERS[2], "layer_2")]
PEERS = ("SonicMoE", "transformers")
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
    ids = ids_for(layer, TOKENS[0])
    step(FUNCTIONS[name], ids, inputs_for(layer, ids))


def warm_up_jobs():
    ours = [functools.partial(_warm_up, layer, name) for layer in ALL_LAYERS for name in FUNCTIONS]
    return sonic.warm_up_jobs(sonic.TRAINING, ALL_LAYERS, TOKENS) + ours


def contenders(layer, ids):
    """The arguments of `step` for each. transformers is left out where it would take long to compile and to run."""
    x, weights, w_up, w_down = inputs = inputs_for(layer, ids)
    found = {name: (function, ids, inputs) for name, function in FUNCTIONS.items()}
    if len(ids) > TOKENS[0]:
        del found["transformers"]
    if sonic.installed():
        found["SonicMoE"] = sonic.sonic_layer, ids.int(), (x, weights.float(), sonic.interleaved(w_up), w_down)
    ours = step(*found["ours"])
    for name in found.keys() - {"ours"}:
        expected = (*ours[:2], sonic.interleaved(ours[2]) if name == "SonicMoE" else ours[2], ours[3])
        for got, wanted in zip(step(*found[name]), expected, strict=True):
            assert_agree(got, wanted, within=0.02)
    return found


def measure(layer, tokens):
    ids = ids_for(layer, tokens)
    found = contenders(layer, ids)
    steps = {name: [functools.partial(step, *arguments)] for name, arguments in found.items()}
    steps["cuBLAS"] = [bare_products(ids.numel(), *found["ours"][2][2:], backward=True)]
    times = compare_device_us(steps, rounds=9)
    saved = {name: saved_mib(*arguments) for name, arguments in found.items()}
    row = {"Layer": layer.name, "Tokens": f"{tokens:,}" if tokens in TOKENS else f"8,192, real {tokens}"}
    row |= {"Ours": times["ours"]} | {name: times.get(name) for name in (*PEERS, "cuBLAS")}
    row |= {f"Speed-up on {name}": row[name] and row[name] / row["Ours"] for name in PEERS}
    row["Ours over cuBLAS"] = row["Ours"] / row["cuBLAS"]
    row |= {"Our saved MiB": saved["ours"]} | {f"{name}, saved MiB": saved.get(name) for name in PEERS}
    print_row(row)
    return row


def run():
    rows = [measure(*case) for case in CASES]
    return [*rows, mean_row(rows, ["Speed-up on SonicMoE", "Ours over cuBLAS"], Layer="Geometric mean")]
