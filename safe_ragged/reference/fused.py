"""The fused expert layer in PyTorch, one expert at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..formats import Gate
from ..weights import Projection
from .gates import apply_gate, gate_gradient
from .low_rank import FactorGradients, add_input_gradient, add_update
from .matmul import ParameterGradients, input_gradient, product
from .routing import local_ids
from .rows import add_rows, wide


def _visits(expert_ids: Tensor, n_experts: int, expert_map: Tensor | None) -> Iterator[tuple[int, slice, Tensor]]:
    """Yield each expert that has slots, with its rows in the order of `route`, and its slots."""
    ids = local_ids(expert_ids, n_experts, expert_map).flatten()
    keys, slots = torch.where(ids < 0, n_experts, ids).sort(stable=True)
    start = 0
    for expert, size in zip(*(part.tolist() for part in keys.unique_consecutive(return_counts=True)), strict=True):
        if expert < n_experts:
            yield expert, slice(start, start + size), slots[start : start + size]
        start += size


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    gate: Gate,
    save: bool,
) -> tuple[Tensor, ...]:
    """Return the output, `[tokens, hidden]`, and the pre-activation: `[rows, 2 * inner]`, or no rows unless `save`.

    With `save`, the rank-wide rows of each projection that has factors follow.
    """
    out, scales = wide(x.new_zeros(x.shape)), wide(weights).reshape(-1, 1)
    saved = x.new_zeros((expert_ids.numel() if save else 0, up.shape[2]))
    factors = [up.low_rank, down.low_rank]
    if save:
        factors = [its and its._replace(rows=x.new_zeros((len(saved), its.a.shape[2]))) for its in factors]
    for expert, span, slots in _visits(expert_ids, up.shape[0], expert_map):
        tokens = slots // expert_ids.shape[1]
        rows = x.index_select(0, tokens)
        pre = add_update(product(rows, up, expert, saved[span] if save else None), rows, factors[0], expert, span)
        hidden = apply_gate(wide(pre), gate).to(x.dtype)
        rows = add_update(product(hidden, down, expert), hidden, factors[1], expert, span)
        add_rows(out, tokens, rows * scales[slots])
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
) -> tuple[Tensor | None, ...]:
    """Return the gradients of `x`, `weights`, the matrices up and down, their biases, and with LoRA its four factors.

    `pre` is the second result of `experts`. If it has no rows, it is computed again, which LoRA does not allow.
    """
    need_x, need_weights, need_w_up, need_w_down, need_b_up, need_b_down = needs[:6]
    need_pre, scales = need_x or need_w_up or need_b_up or any(needs[6:8]), wide(weights).reshape(-1, 1)
    d_lora_up, d_lora_down = FactorGradients(up.low_rank, needs[6:8]), FactorGradients(down.low_rank, needs[8:])
    d_x, d_weights = wide(x.new_zeros(x.shape if need_x else 0)), wide(x.new_zeros(weights.shape))
    d_up, d_down = ParameterGradients(up, need_w_up, need_b_up), ParameterGradients(down, need_w_down, need_b_down)
    for expert, span, slots in _visits(expert_ids, up.shape[0], expert_map):
        tokens, scale = slots // expert_ids.shape[1], scales[slots]
        rows, d_out = x.index_select(0, tokens), grad.index_select(0, tokens)
        its_pre = wide(pre[span] if pre.shape[0] else product(rows, up, expert))
        hidden = apply_gate(its_pre, gate)
        if need_w_down or need_b_down or any(needs[8:]):
            operands = hidden.to(x.dtype), (d_out * scale).to(x.dtype)
            d_down.fill(expert, *operands)
            d_lora_down.fill(expert, span, *operands)
        if not (need_pre or need_weights):
            continue
        # Before the routing weight has scaled it down, this can pass the range of float16.
        d_out = wide(d_out) if x.dtype == torch.float16 else d_out
        d_hidden = add_input_gradient(input_gradient(d_out, down, expert), d_out, down.low_rank, expert)
        if need_weights:
            dots = (hidden * d_hidden).sum(1)
            d_weights.view(-1)[slots] = dots if down.bias is None else dots + wide(d_out) @ wide(down.bias[expert])
        if need_pre:
            d_pre = gate_gradient(its_pre, d_hidden * scale, gate).to(x.dtype)
            d_up.fill(expert, rows, d_pre)
            d_lora_up.fill(expert, span, rows, d_pre)
            if need_x:
                d_rows = add_input_gradient(input_gradient(d_pre, up, expert), d_pre, up.low_rank, expert)
                add_rows(d_x, tokens, wide(d_rows))
    inputs = d_x.to(x.dtype) if need_x else None, d_weights.to(weights.dtype) if need_weights else None
    factors = d_lora_up.a, d_lora_up.b, d_lora_down.a, d_lora_down.b
    return (*inputs, d_up.matrices, d_down.matrices, d_up.bias, d_down.bias, *factors)[: len(needs)]
