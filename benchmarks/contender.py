"""An expert layer to time, and the check of its values. Each peer's `build(layer, format, ...)` returns one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

from safe_ragged import ClampedSwiGLU, LoRA, QuantizedWeights, moe_experts
from safe_ragged._core.gates import apply_gate
from safe_ragged.activations import fused_gate

from .formats import FORMATS, N_DISTINCT, random_matrices, repeated
from .layers import randn, random_weights

RANK = 16
ACTIVATIONS = {
    "geglu": "geglu",
    "geglu_tanh": "geglu_tanh",
    "relu2": "relu2",
    "gpt-oss": ClampedSwiGLU(),
    "deepseek-v4": ClampedSwiGLU(1.0, 10.0, offset=0.0, interleaved=False),
    "minimax-m3": ClampedSwiGLU(interleaved=False),
}
VARIATIONS = ("float16", *ACTIVATIONS, "biases", "pair", "mixed")
# Of a result's norm. Rounding both projections' rows to e4m3 costs about 0.047.
TOLERANCE, ROUNDED_ROWS = 0.01, 0.07


def formats_of(format, variation):
    """Up and down."""
    other = "fp8" if FORMATS[format].bits < 8 else "int4"
    return format, other if variation == "mixed" else format


def operands_for(layer, format, variation=""):
    """The keyword arguments of `moe_experts`, for the distinct experts. An adapter is its pair of factors."""
    dtype, (up, down) = torch.float16 if variation == "float16" else torch.bfloat16, formats_of(format, variation)
    widths = {
        "up": (layer.hidden, layer.inner * (1 if variation == "relu2" else 2)),
        "down": (layer.inner, layer.hidden),
    }
    operands = {"activation": ACTIVATIONS.get(variation, "swiglu")}
    operands["w_down"] = random_matrices(down, *widths["down"], dtype)
    if variation == "pair":
        operands["w_up"] = tuple(random_matrices(up, layer.hidden, layer.inner) for _ in range(2))
    else:
        operands["w_up"] = random_matrices(up, *widths["up"], dtype)
    for side, (n_in, n_out) in widths.items():
        if variation == "biases":
            operands[f"b_{side}"] = randn(N_DISTINCT, n_out, scale=0.5)
        if variation == "LoRA":
            shapes = (n_in, RANK), (RANK, n_out)
            operands[f"lora_{side}"] = tuple(random_weights(N_DISTINCT, *shape, k_major=False) for shape in shapes)
    return operands


def _dense(w, expert):
    if isinstance(w, tuple):
        return torch.cat([_dense(part, expert) for part in w], 1)
    w = pytree.tree_map(lambda tensor: tensor[expert : expert + 1], w)
    return (w.dequantize() if isinstance(w, QuantizedWeights) else w.float())[0]


def _plain_layer(operands, x, ids, weights):
    """In float32, and with rows that are not rounded."""
    gate = fused_gate(operands["activation"])

    def project(side, rows, expert):
        out = rows @ _dense(operands[f"w_{side}"], expert)
        if factors := operands.get(f"lora_{side}"):
            out = out + rows @ factors[0][expert].float() @ factors[1][expert].float()
        return out + operands[f"b_{side}"][expert] if f"b_{side}" in operands else out

    out = torch.zeros_like(x)
    for expert in range(N_DISTINCT):
        tokens, slots = torch.where(ids % N_DISTINCT == expert)
        rows = project("down", apply_gate(project("up", x[tokens], expert), gate), expert)
        out = out.index_add(0, tokens, rows * weights[tokens, slots, None])
    return out


def _step(forward, x, ids, weights, factors=()):
    """The output, and the gradients for the input, the routing weights and the factors."""
    leaves = x.detach().requires_grad_(), weights.detach().requires_grad_()
    out = forward(leaves[0], ids, leaves[1])
    return out.detach(), *torch.autograd.grad(out, (*leaves, *factors), x)


class Contender(NamedTuple):
    forward: Callable
    """Takes `x` `[tokens, hidden]`, int32 ids `[tokens, k]` and their float32 weights."""
    operands: dict
    """What it stands for, as from `operands_for`."""
    dtype: torch.dtype = torch.bfloat16
    factors: tuple = ()
    """Those of its adapters, which a step trains."""
    tune: Callable | None = None
    """Chooses its tiles, on a quiet GPU, given the calls that will be timed."""

    def call(self, x, ids, weights, trains=False):
        """A function that returns a tuple of results. A layer that is padded takes more columns of `x`."""
        x = x[:, : self.operands["w_down"].shape[2]].to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        if trains:
            return functools.partial(_step, self.forward, x, ids, weights, self.factors)
        return torch.no_grad()(lambda: (self.forward(x, ids, weights),))

    def check(self, x, ids, weights, trains=False):
        """Hold the output, and a step's gradients for the input and the routing weights, to plain PyTorch."""
        plain = Contender(functools.partial(_plain_layer, self.operands), self.operands, torch.float32)
        is_rounded = any("e4m3" in getattr(w, "scheme", "") for w in _matrices(self.operands))
        tolerance = ROUNDED_ROWS if is_rounded else TOLERANCE * (1 + trains)
        results = (contender.call(x, ids, weights, trains)() for contender in (self, plain))
        for name, got, expected in zip(("output", "gradient of x", "gradient of weights"), *results, strict=False):
            errors, norms = (got - expected).norm(dim=1), expected.norm(dim=1)
            whole, worst = errors.norm() / norms.norm(), (errors / norms.clamp(min=norms.mean())).max()
            if not (whole < tolerance and worst < 5 * tolerance):
                raise ArithmeticError(f"wrong {name}: the relative error is {whole:.3f}, and in one row {worst:.3f}")


def _matrices(operands):
    up = operands["w_up"]
    return *(up if isinstance(up, tuple) else [up]), operands["w_down"]


def ours(layer, format, variation=""):
    operands = operands_for(layer, format, variation)
    arguments, factors = repeated(operands, layer.n_experts), ()
    for name in ("lora_up", "lora_down") if variation == "LoRA" else ():
        factors += tuple(factor.requires_grad_() for factor in arguments[name])
        arguments[name] = LoRA(*arguments[name])
    dtype = torch.float16 if variation == "float16" else torch.bfloat16
    return Contender(functools.partial(moe_experts, **arguments), operands, dtype, factors)
