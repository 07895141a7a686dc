"""The fused activations and their derivatives, in float32, and the kernel that goes back through them."""

import triton
import triton.language as tl
from torch import Tensor

from ...formats import Gate
from ..runtime import cdiv, empty, launch
from ..runtime.dependent import await_inputs
from .operands import halves


def output_width(width: int, gate: Gate | None) -> int:
    """What the activation makes of `width` columns."""
    return width if gate is None else width // gate.n_parts


def pairing_of(gate: Gate | None) -> str:
    """Where the two columns lie that make one output."""
    return "none" if gate is None or gate.n_parts == 1 else "interleaved" if gate.interleaved else "halves"


@triton.jit
def _sigmoid(x):
    """Within a few units in the last place, in half the instructions of `tl.sigmoid`. The tensor cores wait for it."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _relu(x):
    """A comparison lets NaN through."""
    return tl.where(x < 0, 0.0, x)


@triton.jit
def _factors(gating, linear, alpha, limit, GATE: tl.constexpr):
    """Return the gate's activation, its derivative, and the linear factor."""
    if GATE == "geglu":
        share = 0.5 + 0.5 * tl.erf(gating * 0.7071067811865476)
        slope = tl.exp(-0.5 * gating * gating) * 0.3989422804014327
    elif GATE == "geglu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 u).
        square = gating * gating
        share = _sigmoid(1.5957691216057308 * gating * (1 + 0.044715 * square))
        slope = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * square)
    elif GATE == "swiglu":
        share = _sigmoid(gating)
        slope = share * (1 - share)
    else:
        # Comparisons let NaN through, as `clamp` does in PyTorch.
        gating = tl.where(gating > limit, limit, gating)
        linear = tl.where(linear > limit, limit, tl.where(linear < -limit, -limit, linear)) + 1
        share = _sigmoid(alpha * gating)
        slope = share * (1 - share) * alpha
    return gating * share, share + gating * slope, linear


@triton.jit
def activate(gating, linear, alpha, limit, GATE: tl.constexpr):
    left, _, right = _factors(gating, linear, alpha, limit, GATE)
    return left * right


@triton.jit
def through_gate(gating, linear, grad, alpha, limit, GATE: tl.constexpr):
    """Return the activation, and from its gradient those of `gating` and `linear`."""
    left, derivative, right = _factors(gating, linear, alpha, limit, GATE)
    d_gating, d_linear = grad * right * derivative, grad * left
    if GATE == "clamped_swiglu":
        d_gating = tl.where(gating <= limit, d_gating, 0.0)
        d_linear = tl.where(tl.abs(linear) <= limit, d_linear, 0.0)
    return left * right, d_gating, d_linear


@triton.jit
def gated(total, alpha, limit, GATE: tl.constexpr, PAIRING: tl.constexpr):
    """The epilogue of the projection up: from `[rows, BN]` in the order of `weight_columns` to `[rows, BN // 2]`.

    "relu2" keeps the width.
    """
    if GATE == "relu2":
        result = _relu(total) * _relu(total)
    else:
        if PAIRING == "interleaved":
            gating, linear = tl.split(tl.reshape(total, [total.shape[0], total.shape[1] // 2, 2]))
        else:
            gating, linear = halves(total)
        result = activate(gating, linear, alpha, limit, GATE)
    return result


@triton.jit(do_not_specialize=["n_slots"])
def gate_backward_kernel(
    RowOf, Pre, DPre, Hidden, DWeights, Grad, BiasDots, Weights, weight_token_stride, weight_rank_stride, n_slots,
    inner, alpha, limit, K: tl.constexpr, GATE: tl.constexpr, INTERLEAVED: tl.constexpr, WEIGHS: tl.constexpr,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A warp has one slot, so that its sum needs no barrier."""
    await_inputs(OVERLAP)
    slots = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)[:, None]
    row = tl.load(RowOf + slots, mask=slots < n_slots, other=-1).to(tl.int64)
    at = slots // K * weight_token_stride + slots % K * weight_rank_stride
    weight = tl.load(Weights + at, mask=slots < n_slots, other=0).to(tl.float32)
    products = tl.zeros([SLOTS, BLOCK], tl.float32)
    for start in range(0, inner, BLOCK):
        columns, pairs = start + tl.arange(0, BLOCK)[None, :], 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
        inside, is_pair = (row >= 0) & (columns < inner), (row >= 0) & (pairs < 2 * inner)
        if GATE == "relu2":
            root = _relu(tl.load(Pre + row * inner + columns, mask=inside, other=0).to(tl.float32))
        elif INTERLEAVED:
            both = tl.load(Pre + row * 2 * inner + pairs, mask=is_pair, other=0).to(tl.float32)
            gating, linear = tl.split(tl.reshape(both, [SLOTS, BLOCK, 2]))
        else:
            gating = tl.load(Pre + row * 2 * inner + columns, mask=inside, other=0).to(tl.float32)
            linear = tl.load(Pre + row * 2 * inner + inner + columns, mask=inside, other=0).to(tl.float32)
        grad = 0.0 if Grad is None else tl.load(Grad + row * inner + columns, mask=inside, other=0).to(tl.float32)
        if GATE == "relu2":
            hidden = root * root
        else:
            hidden, d_gating, d_linear = through_gate(gating, linear, grad * weight, alpha, limit, GATE)
        if Hidden is not None:
            tl.store(Hidden + row * inner + columns, hidden * weight if WEIGHS else hidden, mask=inside)
        if DWeights is not None:
            products += grad * hidden
        if DPre is not None:
            if GATE == "relu2":
                tl.store(DPre + row * inner + columns, 2 * grad * weight * root, mask=inside)
            elif INTERLEAVED:
                tl.store(DPre + row * 2 * inner + pairs, tl.interleave(d_gating, d_linear), mask=is_pair)
            else:
                tl.store(DPre + row * 2 * inner + columns, d_gating, mask=inside)
                tl.store(DPre + row * 2 * inner + inner + columns, d_linear, mask=inside)
    if DWeights is not None:
        total = tl.sum(products, 1, keep_dims=True)
        if BiasDots is not None:
            total += tl.load(BiasDots + slots, mask=slots < n_slots, other=0)
        tl.store(DWeights + slots, tl.where(row >= 0, total, 0.0), mask=slots < n_slots)


def gate_backward(
    pre: Tensor,
    grad: Tensor | None,
    weights: Tensor,
    bias_dots: Tensor | None,
    row_indx: Tensor,
    gate: Gate,
    needs: tuple[bool, bool, bool],
    weighs: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The results of `products.gate_gradient`, from the gradient of the activation before weighting."""
    inner = output_width(pre.shape[1], gate)
    d_pre = empty(pre, pre.shape) if needs[0] else None
    hidden = empty(pre, (pre.shape[0], inner)) if needs[1] else None
    d_weights = empty(weights, row_indx.shape) if needs[2] else None
    launch(
        gate_backward_kernel, (cdiv(row_indx.numel(), 4), 1), row_indx, pre, d_pre, hidden, d_weights, grad, bias_dots,
        weights, *weights.stride(), row_indx.numel(), inner, gate.alpha, gate.limit, K=row_indx.shape[1],
        GATE=gate.kind, INTERLEAVED=gate.interleaved, WEIGHS=weighs, SLOTS=4, BLOCK=256, num_warps=4,
    )  # fmt: skip
    return d_pre, hidden, d_weights
