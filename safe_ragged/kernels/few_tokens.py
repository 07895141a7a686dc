"""The expert layer for very few tokens: no sort, and one matrix-vector product for each slot.

The time goes into reading weights, so the tiles are narrow enough to put several programs on every processor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import Gate
from .gates import activate, pairing_of, weight_columns
from .launch import await_inputs, cdiv, launch, strides
from .rows import combine
from .slots import id_scalars, load_experts
from .tiles import Tiles, choose_tiles


@triton.jit(do_not_specialize=["map_length", "n_experts"])
def slot_matmul_kernel(
    Out, RowOf, X, W, Bias, Ids, Map, token_stride, rank_stride, map_stride, map_length,
    x_row_stride, x_k_stride, w_expert_stride, w_k_stride, w_n_stride, bias_expert_stride, bias_n_stride,
    n_experts, n_in, n_out, alpha, limit, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
    GATE: tl.constexpr, PAIRING: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """With a gate, `X` has a row for each token. Without, it has one for each slot, and `RowOf` is written."""
    if GATE is not None:
        await_inputs(OVERLAP)
    HALF: tl.constexpr = BN // 2
    column, slot = tl.program_id(0), tl.program_id(1)
    expert = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slot, slot >= 0, n_experts, K)
    if GATE is None:
        source, n = slot, column * BN
    else:
        source, n = slot // K, column * HALF
    columns, is_column = weight_columns(n, n_out, BN, PAIRING)

    Row = X + source.to(tl.int64) * x_row_stride
    Columns = W + expert.to(tl.int64) * w_expert_stride + columns[None, :] * w_n_stride
    n_summed = tl.where(expert >= 0, n_in, 0)
    if GATE is None:
        # The projection up has waited for the ids and the weights, so the first tile is read while that still runs.
        first = tl.arange(0, BK)[:, None]
        early = tl.load(Columns + first.to(tl.int64) * w_k_stride, (first < n_summed) & is_column[None, :], other=0)
        await_inputs(OVERLAP)
        tl.store(RowOf + slot, tl.where(expert >= 0, slot, -1), mask=column == 0)
        first_x = tl.load(Row + first.to(tl.int64) * x_k_stride, mask=first < n_summed, other=0)
    products = tl.zeros([BK, BN], tl.float32)
    for k in tl.range(BK if GATE is None else 0, n_summed, BK, num_stages=STAGES):
        ks = k + tl.arange(0, BK)[:, None]
        w = tl.load(Columns + ks.to(tl.int64) * w_k_stride, mask=(ks < n_in) & is_column[None, :], other=0)
        x = tl.load(Row + ks.to(tl.int64) * x_k_stride, mask=ks < n_in, other=0)
        products += x.to(tl.float32) * w.to(tl.float32)
    if GATE is None:
        products += first_x.to(tl.float32) * early.to(tl.float32)
    total = tl.sum(products, 0)
    if Bias is not None:
        at = expert.to(tl.int64) * bias_expert_stride + columns * bias_n_stride
        total += tl.load(Bias + at, mask=is_column & (expert >= 0), other=0).to(tl.float32)

    if GATE is not None:
        if PAIRING == "interleaved":
            gating, linear = tl.split(tl.reshape(total, [HALF, 2]))
        else:
            gating, linear = tl.split(tl.reshape(total, [2, HALF]).T)
        total = activate(gating, linear, alpha, limit, GATE)
    outputs = n + tl.arange(0, total.numel)
    tl.store(Out + slot.to(tl.int64) * n_out + outputs, total, mask=outputs < n_out)


def slot_matmul(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    gate: Gate | None,
    *,
    tiles: Tiles | None = None,
) -> tuple[Tensor, Tensor]:
    """Return a row for each slot, and after the projection down (no gate) also `row_indx`.

    The projection down must come straight after the one up.
    """
    n_slots, n_out = expert_ids.numel(), w.shape[2] // 2 if gate else w.shape[2]
    tiles = tiles or choose_tiles("gated_decode" if gate else "decode", w, 1)
    out = torch.empty((n_slots, n_out), dtype=x.dtype, device=x.device)
    row_indx = torch.empty(0 if gate else expert_ids.shape, dtype=torch.int32, device=x.device)
    launch(
        slot_matmul_kernel, (cdiv(w.shape[2], tiles.n), n_slots), out, None if gate else row_indx, x, w, bias,
        expert_ids, expert_map, *id_scalars(expert_ids, expert_map), *x.stride(), *w.stride(), *strides(bias, 2),
        *w.shape[:2], n_out, *(gate[1:] if gate else (0.0, 0.0)), K=expert_ids.shape[1],
        BN=tiles.n, BK=tiles.k, STAGES=tiles.stages, GATE=gate.kind if gate else None, PAIRING=pairing_of(gate),
        follows=gate is None, num_warps=tiles.warps,
    )  # fmt: skip
    return out, row_indx


def suits_decode(expert_ids: Tensor, w_up: Tensor) -> bool:
    """Whether so few slots share an expert that reading its weights for each of them costs less than sorting."""
    n_slots = expert_ids.numel()
    return 0 < n_slots <= 64 and (expert_ids.shape[0] == 1 or 4 * n_slots <= w_up.shape[0])


def decode(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    expert_map: Tensor | None,
    gate: Gate,
) -> Tensor:
    """The whole forward pass, in three launches."""
    hidden, _ = slot_matmul(x, w_up, b_up, expert_ids, expert_map, gate)
    return combine(*slot_matmul(hidden, w_down, b_down, expert_ids, expert_map, None), weights)
