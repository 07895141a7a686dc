"""The fused expert layer in PyTorch, a batch of rows at a time.

A batch is a few experts' slices: enough rows to pay for the call of each elementwise operation, and few enough to stay
in the processor's cache.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._core.gates import Gate, apply_gate, gate_gradient
from .._core.gradients import Gradients, Needs
from .._core.rows import upcast
from ..weights import Projection, round_rows
from .low_rank import FactorGradients, add_input_gradient, add_update
from .matmul import ParameterGradients, Spans, input_gradient, product
from .routing import local_ids
from .rows import add_rows

_ROWS_IN_A_BATCH = 256


def _batches(
    expert_ids: Tensor, n_experts: int, expert_map: Tensor | None, by_row: bool = False
) -> Iterator[tuple[slice, Tensor, Spans]]:
    """Yield each batch's rows in the order of `route`, its slots, and its experts with their rows within it."""
    keys, slots = local_ids(expert_ids, n_experts, expert_map).flatten().sort(stable=True)
    experts, sizes = (part.tolist() for part in keys.unique_consecutive(return_counts=True))
    if experts and experts[0] < 0:
        experts, sizes, slots = experts[1:], sizes[1:], slots[sizes[0] :]
    if by_row:
        experts, sizes = keys[keys >= 0].tolist(), [1] * len(slots)
    start, height, spans = 0, 0, []
    for expert, size in zip(experts, sizes, strict=True):
        spans.append((expert, slice(height, height + size)))
        height += size
        if by_row or height >= _ROWS_IN_A_BATCH or expert == experts[-1]:
            yield slice(start, start + height), slots[start : start + height], spans
            start, height, spans = start + height, 0, []


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    gate: Gate,
    save: bool,
    invariant: bool,
) -> tuple[Tensor, ...]:
    """Return the output, `[tokens, hidden]`, and the pre-activation: `[rows, 2 * inner]`, or no rows unless `save`.

    With `save`, the rank-wide rows of each projection that has factors follow. An `invariant` call takes one row at a
    time, because PyTorch's matmuls order their sums by the row count.
    """
    out, scales = upcast(x.new_empty(0)).new_zeros(x.shape), upcast(weights).reshape(-1, 1)
    saved, end = x.new_empty((expert_ids.numel() if save else 0, up.shape[2])), 0
    factors = [up.low_rank, down.low_rank]
    if save:
        factors = [its and its._replace(rows=x.new_zeros((len(saved), its.a.shape[2]))) for its in factors]
    for batch, slots, spans in _batches(expert_ids, up.shape[0], expert_map, invariant):
        tokens, end = slots // expert_ids.shape[1], batch.stop
        rows = x.index_select(0, tokens)
        sums = [product(rows, half, spans) for half in up.halves]
        pre = add_update(sums[0] if len(sums) == 1 else torch.cat(sums, 1), rows, factors[0], spans, batch)
        if save:
            saved[batch] = pre
        hidden = apply_gate(upcast(pre), gate).to(x.dtype)
        rows = add_update(product(hidden, down, spans), hidden, factors[1], spans, batch)
        add_rows(out, tokens, upcast(rows).mul_(scales.index_select(0, slots)))
    saved[end:] = 0
    return out.to(x.dtype), saved, *[its.rows for its in factors if its and its.rows is not None]


def experts_backward(
    grad: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    pre: Tensor,
    gate: Gate,
    needs: tuple[bool, ...],
) -> Gradients:
    """Return the gradients of `x`, `weights`, the matrices up and down, their biases, and with LoRA its four factors.

    `pre` is the second result of `experts`. If it has no rows, it is computed again, which LoRA does not allow.
    """
    asked, scales = Needs(*needs), upcast(weights).reshape(-1, 1)
    d_weights = upcast(x.new_zeros(weights.shape))
    d_x = d_weights.new_zeros(x.shape if asked.x else 0)
    batches = list(_batches(expert_ids, up.shape[0], expert_map))
    busy = [expert for _, _, spans in batches for expert, _ in spans]
    d_up = ParameterGradients(up, asked.w_up, asked.b_up, busy)
    d_down = ParameterGradients(down, asked.w_down, asked.b_down, busy)
    d_lora_up = FactorGradients(up.low_rank, asked.up_a, asked.up_b)
    d_lora_down = FactorGradients(down.low_rank, asked.down_a, asked.down_b)
    for batch, slots, spans in batches:
        tokens, scale = slots // expert_ids.shape[1], scales.index_select(0, slots)
        rows, d_out = x.index_select(0, tokens), grad.index_select(0, tokens)
        its_pre = upcast(pre[batch] if pre.shape[0] else product(rows, up, spans))
        hidden = apply_gate(its_pre, gate)
        if asked.w_down or asked.b_down or asked.down_a or asked.down_b:
            operands = hidden.to(x.dtype), (d_out * scale).to(x.dtype)
            d_down.fill(*operands, spans)
            d_lora_down.fill(*operands, spans, batch)
        if not (asked.pre or asked.weights):
            continue
        # Before the routing weight has scaled it down, this can pass the range of float16.
        d_out = upcast(d_out) if x.dtype == torch.float16 else d_out
        d_hidden, dots = input_gradient(d_out, down, spans), d_weights.new_zeros(len(slots))
        if asked.weights and down.format.input_block:  # the matrices saw the activation rounded, and LoRA did not
            dots += ((round_rows(hidden.to(x.dtype), down.format) - hidden) * d_hidden).sum(1)
        d_hidden = upcast(add_input_gradient(d_hidden, d_out, down.low_rank, spans))
        if asked.weights:
            dots += (hidden * d_hidden).sum(1)
            if down.bias is not None:
                for expert, span in spans:
                    dots[span] += upcast(d_out[span]) @ upcast(down.bias[expert])
            d_weights.view(-1)[slots] = dots
        if asked.pre:
            d_pre = gate_gradient(its_pre, d_hidden.mul_(scale), gate).to(x.dtype)
            d_up.fill(rows, d_pre, spans)
            d_lora_up.fill(rows, d_pre, spans, batch)
            if asked.x:
                d_rows = add_input_gradient(input_gradient(d_pre, up, spans), d_pre, up.low_rank, spans)
                add_rows(d_x, tokens, upcast(d_rows))
    inputs = d_x.to(x.dtype) if asked.x else None, d_weights.to(weights.dtype) if asked.weights else None
    factors = d_lora_up.a, d_lora_up.b, d_lora_down.a, d_lora_down.b
    return (*inputs, d_up.matrices, d_down.matrices, d_up.bias, d_down.bias, *factors)[: len(needs)]
