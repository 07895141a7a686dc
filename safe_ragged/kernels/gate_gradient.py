"""Going back from the activation's gradient through the routing weights and the gate, outside a matmul."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._core.gates import Gate
from ..weights import Format
from .gates import activation, activation_and_gradients, gate_variant, load_pre, output_width, pairing_of
from .rounding import magnitudes, rounded_values, scales_for
from .runtime import cdiv, launch, power_of_two
from .runtime.dependent import await_inputs


@triton.jit
def _load_hidden(Pre, row, first, end, inner, alpha, limit, GATE: tl.constexpr, PAIRING: tl.constexpr, N: tl.constexpr):
    """`N` columns of the activation as the projection down got it, in float32, and 0 from `end` on."""
    gating, linear = load_pre(Pre, row, row >= 0, first, inner, PAIRING, N)
    hidden = activation(gating, linear, alpha, limit, GATE).to(Pre.dtype.element_ty).to(tl.float32)
    return tl.where(first + tl.arange(0, N)[None, :] < end, hidden, 0.0)


@triton.jit
def _rounded_dots(
    Pre, Grad, row, inner, alpha, limit, GATE: tl.constexpr, PAIRING: tl.constexpr, ROW_BLOCK: tl.constexpr,
    N: tl.constexpr, POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    """The products of `Grad` and the activation, once that is rounded to e4m3."""
    products = tl.zeros([row.shape[0], N], tl.float32)
    for start in range(0, inner, ROW_BLOCK):
        end, largest = tl.minimum(start + ROW_BLOCK, inner), tl.zeros(row.shape, tl.int32)
        for first in range(start, end, N):
            hidden = _load_hidden(Pre, row, first, end, inner, alpha, limit, GATE, PAIRING, N)
            largest = tl.maximum(largest, tl.max(magnitudes(hidden), 1, keep_dims=True))
        scales = scales_for(largest, POWER_OF_TWO)
        for first in range(start, end, N):
            hidden = _load_hidden(Pre, row, first, end, inner, alpha, limit, GATE, PAIRING, N)
            columns = first + tl.arange(0, N)[None, :]
            grad = tl.load(Grad + row * inner + columns, mask=(row >= 0) & (columns < end), other=0).to(tl.float32)
            products += grad * rounded_values(hidden * tl.div_rn(1.0, scales), scales, tl.float32, POWER_OF_TWO)
    return products


@triton.jit(do_not_specialize=["n_slots"])
def gate_backward_kernel(
    RowOf, Pre, DPre, Hidden, DWeights, Grad, AdapterGrad, BiasDots, Weights, weight_token_stride, weight_rank_stride,
    n_slots, inner, alpha, limit, K: tl.constexpr, GATE: tl.constexpr, PAIRING: tl.constexpr, WEIGHTED: tl.constexpr,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr, ROW_STEP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`Grad` is the activation's gradient before weighting. A warp has one slot, so that its sum needs no barrier."""
    await_inputs(OVERLAP)
    slots = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)[:, None]
    row = tl.load(RowOf + slots, mask=slots < n_slots, other=-1).to(tl.int64)
    at = slots // K * weight_token_stride + slots % K * weight_rank_stride
    weight = tl.load(Weights + at, mask=slots < n_slots, other=0).to(tl.float32)
    products = tl.zeros([SLOTS, BLOCK], tl.float32)
    for first in range(0, inner, BLOCK):
        columns, pairs = first + tl.arange(0, BLOCK)[None, :], 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
        inside = (row >= 0) & (columns < inner)
        gating, linear = load_pre(Pre, row, row >= 0, first, inner, PAIRING, BLOCK)
        grad = 0.0 if Grad is None else tl.load(Grad + row * inner + columns, mask=inside, other=0).to(tl.float32)
        unrounded = 0.0 if ROW_BLOCK else grad
        if AdapterGrad is not None:
            unrounded = tl.load(AdapterGrad + row * inner + columns, mask=inside, other=0).to(tl.float32)
            grad += unrounded
        hidden, d_gating, d_linear = activation_and_gradients(gating, linear, grad * weight, alpha, limit, GATE)
        if Hidden is not None:
            tl.store(Hidden + row * inner + columns, hidden * weight if WEIGHTED else hidden, mask=inside)
        if DWeights is not None:
            products += unrounded * hidden
        if DPre is not None:
            if PAIRING == "none":
                tl.store(DPre + row * inner + columns, d_gating, mask=inside)
            elif PAIRING == "interleaved":
                is_pair = (row >= 0) & (pairs < 2 * inner)
                tl.store(DPre + row * 2 * inner + pairs, tl.interleave(d_gating, d_linear), mask=is_pair)
            else:
                tl.store(DPre + row * 2 * inner + columns, d_gating, mask=inside)
                tl.store(DPre + row * 2 * inner + inner + columns, d_linear, mask=inside)
    if DWeights is not None:
        total = tl.sum(products, 1, keep_dims=True)
        if ROW_BLOCK:
            rounded = _rounded_dots(
                Pre, Grad, row, inner, alpha, limit, GATE, PAIRING, ROW_BLOCK, ROW_STEP, POWER_OF_TWO
            )
            total += tl.sum(rounded, 1, keep_dims=True)
        if BiasDots is not None:
            total += tl.load(BiasDots + slots, mask=slots < n_slots, other=0)
        tl.store(DWeights + slots, tl.where(row >= 0, total, 0.0), mask=slots < n_slots)


class GateGradient(NamedTuple):
    """What it takes to go back from the activation's gradient through the routing weights and the gate."""

    gate: Gate
    pre: Tensor
    weights: Tensor
    row_indx: Tensor
    slots: Tensor
    """Each row's slot."""
    bias_dots: Tensor | None
    """`[tokens, k]`, to be added to the gradient of `weights`."""
    is_weighted: bool
    """Whether `hidden` is the activation times its routing weight."""
    d_pre: Tensor | None
    hidden: Tensor | None
    d_weights: Tensor | None
    """These three are written, where they are given, except for rows in no slice."""
    rounding: Format | None = None
    """For `d_weights`: the format of the projection down, if that rounded the activation."""
    adapter_grad: Tensor | None = None
    """Then the part of the activation's gradient that comes from an adapter, which took it unrounded."""


def gate_backward(grad: Tensor | None, back: GateGradient) -> None:
    gate, row_indx, inner = back.gate, back.row_indx, output_width(back.pre.shape[1], back.gate)
    row_block = min(back.rounding.input_block, int(inner)) if back.rounding else 0
    launch(
        gate_backward_kernel, (cdiv(row_indx.numel(), 4), 1), row_indx, back.pre, back.d_pre, back.hidden,
        back.d_weights, grad, back.adapter_grad, back.bias_dots, back.weights, *back.weights.stride(), row_indx.numel(),
        inner, gate.alpha, gate.limit, K=row_indx.shape[1], GATE=gate_variant(gate), PAIRING=pairing_of(gate),
        WEIGHTED=back.is_weighted, SLOTS=4, BLOCK=256, ROW_BLOCK=row_block, ROW_STEP=power_of_two(min(row_block, 256)),
        POWER_OF_TWO=bool(back.rounding and back.rounding.input_power_of_two), num_warps=4,
    )  # fmt: skip
