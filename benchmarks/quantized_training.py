"""The forward and backward pass through frozen MXFP4 experts at 8,192 tokens, beside the same weights in bfloat16."""

import functools

import torch

from safe_ragged import moe_experts, quantize
from tests.support.accuracy import assert_agree

from .layers import LAYERS, randn
from .peers.contender import dense_weights
from .timing import compare_device_us

LAYER, N_TOKENS = LAYERS[1], 8192
FORMATS = ("MXFP4", "Frozen bf16")


def _step(x, ids, weights, matrices):
    leaves = x.detach().requires_grad_(), weights.detach().requires_grad_()
    return torch.autograd.grad(moe_experts(leaves[0], ids, leaves[1], *matrices), leaves, x)


def steps():
    ids = LAYER.random_ids(N_TOKENS)
    step = functools.partial(_step, randn(N_TOKENS, LAYER.hidden), ids, randn(*ids.shape).softmax(1))
    packed = [quantize(w.mT, "mxfp4") for w in dense_weights(LAYER)]
    dense = [w.dequantize(torch.bfloat16) for w in packed]
    return {name: functools.partial(step, matrices) for name, matrices in zip(FORMATS, (packed, dense), strict=True)}


def _warm_up(name):
    steps()[name]()


def warm_up_jobs():
    return [functools.partial(_warm_up, name) for name in FORMATS]


def run():
    calls = steps()
    for packed, dense in zip(*(call() for call in calls.values()), strict=True):
        assert_agree(packed, dense, within=0.02)
    times = compare_device_us({name: [call] for name, call in calls.items()}, rounds=9)
    return [{"Layer": LAYER.name, **times, "Ratio": times["MXFP4"] / times["Frozen bf16"]}]
