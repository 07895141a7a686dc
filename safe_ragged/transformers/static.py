"""Products whose rows are rounded to e4m3 by a scale that the checkpoint gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.rows import fill_unused
from ..combine import combine
from ..matmul import ragged_matmul
from ..routing import route
from ..weights import LoRA, QuantizedWeights

_E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max


class Step(NamedTuple):
    """One of the two projections."""

    w: Tensor | QuantizedWeights
    bias: Tensor | None
    input_scales: Tensor | None
    """`[experts]`."""
    lora: LoRA | None


def experts_of_rows(expert_ids: Tensor, slots: Tensor, n_experts: int) -> Tensor:
    """Rows after the last kept one are never summed, but their ids must still index what each expert has."""
    return expert_ids.reshape(-1)[slots.clamp(min=0)].long().clamp(0, n_experts - 1)


def _round(rows: Tensor, scales: Tensor) -> Tensor:
    """`rows / scales` as e4m3, which every dtype holds exactly. The gradient goes straight through the rounding."""
    scaled = rows.float() / scales
    codes = scaled.detach().clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn).float()
    return (codes + (scaled - scaled.detach())).to(rows.dtype)


def scaled_product(rows: Tensor, scales: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
    """`multiply(rows)`, of rounded rows. The codes reach 448, so float16 borrows the range of float32."""
    scales = scales.detach().float()
    codes = _round(rows.float() if rows.dtype == torch.float16 else rows, scales)
    return (multiply(codes) * scales).to(rows.dtype)


def static_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Step,
    down: Step,
    activation: Callable[[Tensor], Tensor],
    after: Callable[[Tensor], Tensor] | None,
    batch_invariant: bool,
) -> Tensor:
    """Each expert rounds its rows by a scale of its own, so the rows are gathered first."""
    if batch_invariant:
        raise ValueError("batch_invariant: expected the dynamic activation_scheme, which is fused, got the static one")
    n_experts = up.w.shape[0]
    routing = route(expert_ids, n_experts)
    is_kept = (routing.scatter_indx >= 0)[:, None]
    row_ids = experts_of_rows(expert_ids, routing.scatter_indx, n_experts)

    def project(rows: Tensor, step: Step) -> Tensor:
        if step.input_scales is None:
            out = ragged_matmul(rows, step.w, routing.metadata)
        else:
            scales = step.input_scales.reshape(n_experts, 1)[row_ids]
            out = scaled_product(rows, scales, lambda codes: ragged_matmul(codes, step.w, routing.metadata))
        if step.lora is not None:
            narrow = ragged_matmul(rows, step.lora.a.to(rows.dtype), routing.metadata)
            out = out + step.lora.scale * ragged_matmul(narrow, step.lora.b.to(rows.dtype), routing.metadata)
        return fill_unused(out if step.bias is None else out + step.bias[row_ids].to(out.dtype), is_kept)

    rows = project(activation(project(x[routing.gather_indx.clamp(min=0)], up)), down)
    return combine(rows if after is None else after(rows).to(x.dtype), weights, routing)
