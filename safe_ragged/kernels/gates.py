"""The fused activations in float32, and the kernel that applies one outside a matmul.

A gate is `function(gating, linear, grad, alpha, limit, OFFSET)`. It returns the activation, and from its gradient
those of `gating` and `linear`. The compiler drops what a caller does not use.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.gates import Gate
from .operands import halves
from .runtime import cdiv, empty, launch
from .runtime.dependent import await_inputs


def output_width(width: int, gate: Gate | None) -> int:
    """What the activation makes of `width` columns."""
    return width if gate is None else width // gate.n_parts


def pairing_of(gate: Gate | None) -> str:
    """Where the two columns lie that make one output."""
    return "none" if gate is None or gate.n_parts == 1 else "interleaved" if gate.interleaved else "halves"


class GateVariant(str):
    """What a kernel is compiled for. Models differ in `alpha` and `limit`, but their offset is 0 or 1.

    It is text, since Triton takes a tuple apart, and writes constants as JSON for a compilation hook.
    """

    kind: str
    offset: float
    rounds_to: str


def gate_variant(gate: Gate | None) -> GateVariant | None:
    """A kernel's `GATE`."""
    if gate is None:
        return None
    names: dict[torch.dtype | None, str] = {torch.bfloat16: "bf16", torch.float16: "fp16"}
    fields = {"kind": gate.kind, "offset": gate.offset, "rounds_to": names.get(gate.input_dtype, "")}
    variant = GateVariant(" ".join(map(str, fields.values())))
    vars(variant).update(fields)
    return variant


def gate_constants(gate: Gate | None) -> tuple[float, float]:
    """A kernel's `alpha` and `limit`."""
    return (0.0, 0.0) if gate is None else (gate.alpha, gate.limit)


@triton.jit
def _sigmoid(x):
    """Within a few units in the last place, in half the instructions of `tl.sigmoid`. The tensor cores wait for it."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _normal_cdf(x):
    """Within 2e-7, in fewer than half the instructions of `tl.erf`.

    The polynomial is a minimax fit to the tail's logarithm, weighted by the tail. It keeps falling, so needs no clamp.
    """
    size = tl.abs(x)
    power = ((-2.3349437e-6 * size + 3.37377496e-5) * size - 1.61293516e-4) * size - 1.91704341e-4
    power = (((power * size + 7.12686637e-3) * size - 0.0525336154) * size - 0.459198296) * size - 1.151106
    tail = tl.exp2(power * size - 1)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _glu(gating, linear, grad, share, slope):
    """For `gating * share * linear`, where `slope` is the derivative of `share`."""
    left, derivative = gating * share, share + gating * slope
    d_gating, d_linear = grad * linear * derivative, grad * left
    return left * linear, d_gating, d_linear


@triton.jit
def _swiglu(gating, linear, grad, alpha, limit, OFFSET: tl.constexpr):
    share = _sigmoid(gating)
    return _glu(gating, linear, grad, share, share * (1 - share))


@triton.jit
def _geglu(gating, linear, grad, alpha, limit, OFFSET: tl.constexpr):
    return _glu(gating, linear, grad, _normal_cdf(gating), tl.exp(-0.5 * gating * gating) * 0.3989422804014327)


@triton.jit
def _geglu_tanh(gating, linear, grad, alpha, limit, OFFSET: tl.constexpr):
    """(1 + tanh(u)) / 2 is sigmoid(2 u)."""
    square = gating * gating
    share = _sigmoid(1.5957691216057308 * gating * (1 + 0.044715 * square))
    return _glu(gating, linear, grad, share, share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * square))


@triton.jit
def _clamped_swiglu(gating, linear, grad, alpha, limit, OFFSET: tl.constexpr):
    """Comparisons let NaN through, as `clamp` does in PyTorch."""
    left = tl.where(gating > limit, limit, gating)
    right = tl.where(linear > limit, limit, tl.where(linear < -limit, -limit, linear))
    if OFFSET != 0:
        right += OFFSET
    share = _sigmoid(alpha * left)
    hidden, d_gating, d_linear = _glu(left, right, grad, share, share * (1 - share) * alpha)
    return hidden, tl.where(gating <= limit, d_gating, 0.0), tl.where(tl.abs(linear) <= limit, d_linear, 0.0)


@triton.jit
def _relu2(gating, linear, grad, alpha, limit, OFFSET: tl.constexpr):
    """It has no linear half. A comparison lets NaN through."""
    root = tl.where(gating < 0, 0.0, gating)
    return root * root, 2 * grad * root, linear


@triton.constexpr_function
def _function(kind):
    """The table stands inside the function, where Triton's cache sees the source of each gate."""
    return {
        "swiglu": _swiglu,
        "geglu": _geglu,
        "geglu_tanh": _geglu_tanh,
        "clamped_swiglu": _clamped_swiglu,
        "clamped_swiglu_halves": _clamped_swiglu,
        "relu2": _relu2,
    }[kind]


@triton.jit
def activation_and_gradients(gating, linear, grad, alpha, limit, GATE: tl.constexpr):
    return _function(GATE.kind)(gating, linear, grad, alpha, limit, GATE.offset)


@triton.jit
def activation(gating, linear, alpha, limit, GATE: tl.constexpr):
    if GATE.rounds_to != "":
        DTYPE: tl.constexpr = tl.bfloat16 if GATE.rounds_to == "bf16" else tl.float16
        gating, linear = gating.to(DTYPE).to(tl.float32), linear.to(DTYPE).to(tl.float32)
    hidden, _, _ = activation_and_gradients(gating, linear, gating, alpha, limit, GATE)
    return hidden


@triton.jit
def gated(total, alpha, limit, GATE: tl.constexpr, PAIRING: tl.constexpr):
    """The epilogue of the projection up, on `[rows, BN]` in the order of `weight_columns`. Pairs halve the width."""
    if PAIRING == "none":
        gating, linear = total, total
    elif PAIRING == "interleaved":
        gating, linear = tl.split(tl.reshape(total, [total.shape[0], total.shape[1] // 2, 2]))
    else:
        gating, linear = halves(total)
    return activation(gating, linear, alpha, limit, GATE)


@triton.jit
def load_pre(Pre, rows, is_row, first, inner, PAIRING: tl.constexpr, BLOCK: tl.constexpr):
    """The gating and the linear columns of `BLOCK` outputs from `first` on, in float32."""
    columns, pairs = first + tl.arange(0, BLOCK)[None, :], 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
    inside = is_row & (columns < inner)
    if PAIRING == "none":
        gating = tl.load(Pre + rows * inner + columns, mask=inside, other=0).to(tl.float32)
        linear = gating
    elif PAIRING == "interleaved":
        both = tl.load(Pre + rows * 2 * inner + pairs, mask=is_row & (pairs < 2 * inner), other=0).to(tl.float32)
        gating, linear = tl.split(tl.reshape(both, [rows.shape[0], BLOCK, 2]))
    else:
        gating = tl.load(Pre + rows * 2 * inner + columns, mask=inside, other=0).to(tl.float32)
        linear = tl.load(Pre + rows * 2 * inner + inner + columns, mask=inside, other=0).to(tl.float32)
    return gating, linear


@triton.jit(do_not_specialize=["n_rows"])
def activate_kernel(
    Out, Pre, n_rows, inner, alpha, limit, GATE: tl.constexpr, PAIRING: tl.constexpr, OVERLAP: tl.constexpr
):
    await_inputs(OVERLAP)
    rows = tl.program_id(0).to(tl.int64) * 4 + tl.arange(0, 4)[:, None]
    for first in range(0, inner, 256):
        gating, linear = load_pre(Pre, rows, rows < n_rows, first, inner, PAIRING, 256)
        columns, hidden = first + tl.arange(0, 256)[None, :], activation(gating, linear, alpha, limit, GATE)
        tl.store(Out + rows * inner + columns, hidden, mask=(rows < n_rows) & (columns < inner))


def activate(pre: Tensor, gate: Gate) -> Tensor:
    """From `[rows, width]`, which is dense, to `[rows, inner]`."""
    out = empty(pre, (pre.shape[0], output_width(pre.shape[1], gate)))
    launch(
        activate_kernel, (cdiv(pre.shape[0], 4), 1), out, pre, *out.shape, gate.alpha, gate.limit,
        GATE=gate_variant(gate), PAIRING=pairing_of(gate), num_warps=4,
    )  # fmt: skip
    return out
