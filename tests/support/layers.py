"""Inputs for the expert layer, and the layer beside its plain twin as functions of the same tensors."""

import functools

import torch
from torch.nn.functional import gelu

from safe_ragged import ClampedSwiGLU, moe_experts
from tests.support import oracle


def geglu(pre, approximate="none"):
    gate, rest = pre.chunk(2, dim=-1)
    return gelu(gate, approximate=approximate) * rest


def clamped(pre, offset=1, interleaved=True):
    """Without `clamp`, whose gradient exactly at a limit is 1 in PyTorch 2.13 and 0 in 2.16. Ours is 1."""
    gate, rest = (pre[:, ::2], pre[:, 1::2]) if interleaved else pre.chunk(2, dim=-1)
    gate, rest = torch.where(gate > 1.5, 1.5, gate), torch.where(rest.abs() > 1.5, 1.5 * rest.sign(), rest)
    return gate * torch.sigmoid(1.702 * gate) * (rest + offset)


# What is passed, and the same in plain PyTorch.
ACTIVATIONS = {
    "swiglu": ("swiglu", oracle.swiglu),
    "geglu": ("geglu", geglu),
    "geglu_tanh": ("geglu_tanh", functools.partial(geglu, approximate="tanh")),
    "clamped": (ClampedSwiGLU(limit=1.5), clamped),
    "clamped_halves": (
        ClampedSwiGLU(limit=1.5, offset=0.0, interleaved=False),
        functools.partial(clamped, offset=0, interleaved=False),
    ),
    "clamped_offset": (ClampedSwiGLU(limit=1.5, offset=-0.5), functools.partial(clamped, offset=-0.5)),
    "gated_callable": (oracle.swiglu, oracle.swiglu),
    "ungated_callable": (torch.tanh, torch.tanh),
}


def layer_inputs(device, dtype, n_tokens=20, k=2, n_experts=4, hidden=32, inner=16, gated=True, transposed=False):
    """`x`, `weights`, `w_up`, `w_down`, `b_up` and `b_down`."""
    width = 2 * inner if gated else inner
    x, weights = torch.randn(n_tokens, hidden), torch.rand(n_tokens, k)
    w_up, w_down = (
        torch.randn(n_experts, hidden, width) / hidden**0.5,
        torch.randn(n_experts, inner, hidden) / inner**0.5,
    )
    if transposed:
        w_up, w_down = w_up.mT.contiguous().mT, w_down.mT.contiguous().mT
    biases = torch.randn(n_experts, width), torch.randn(n_experts, hidden)
    return [tensor.to(device, dtype) for tensor in (x, weights, w_up, w_down, *biases)]


def ours(ids, activation="swiglu", **options):
    def run(x, weights, w_up, w_down, b_up=None, b_down=None):
        return moe_experts(x, ids, weights, w_up, w_down, b_up=b_up, b_down=b_down, activation=activation, **options)

    return run


def loop(ids, activation=oracle.swiglu):
    return lambda x, weights, *parameters: oracle.experts(x, ids, weights, *parameters, activation=activation)
