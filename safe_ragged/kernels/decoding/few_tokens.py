"""The expert layer for very few tokens: no sort, and one matrix-vector product for each slot.

The time goes into reading weights, so the tiles are narrow enough to put several programs on every processor.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import Gate
from ..gates import activate, pairing_of, weight_columns
from ..gemm.tiles import Tiles, choose_tiles, is_k_major
from ..routing.slots import id_scalars, load_experts
from ..runtime.launch import await_inputs, cdiv, launch, power_of_two, strides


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
) -> tuple[Tensor, Any]:
    """Return a row for each slot, and after the projection down (no gate) also `row_indx`.

    The projection down must come straight after the one up.
    """
    n_slots, n_out = expert_ids.numel(), w.shape[2] // 2 if gate else w.shape[2]
    tiles = tiles or choose_tiles("gated_decode" if gate else "decode", w, 1)
    out = torch.empty((n_slots, n_out), dtype=x.dtype, device=x.device)
    row_indx = None if gate else torch.empty(expert_ids.shape, dtype=torch.int32, device=x.device)
    launch(
        slot_matmul_kernel, (cdiv(w.shape[2], tiles.n), n_slots), out, row_indx, x, w, bias,
        expert_ids, expert_map, *id_scalars(expert_ids, expert_map), *x.stride(), *w.stride(), *strides(bias, 2),
        *w.shape[:2], n_out, *(gate[1:] if gate else (0.0, 0.0)), K=expert_ids.shape[1],
        BN=tiles.n, BK=tiles.k, STAGES=tiles.stages, GATE=gate.kind if gate else None, PAIRING=pairing_of(gate),
        follows=gate is None, num_warps=tiles.warps,
    )  # fmt: skip
    return out, row_indx


@triton.jit(do_not_specialize=["map_length", "n_experts"])
def token_matmul_kernel(
    Out, X, W, Bias, Weights, Ids, Map, token_stride, rank_stride, map_stride, map_length,
    w_expert_stride, w_k_stride, w_n_stride, bias_expert_stride, bias_n_stride, weight_stride, n_experts, n_in, n_out,
    K: tl.constexpr, K_PADDED: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, ONE_STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program sums `BN` columns over all slots of the one token. Its tiles are `[BK, BN, K_PADDED]`."""
    outputs = tl.program_id(0) * BN + tl.arange(0, BN)
    first, slots = tl.arange(0, BK)[:, None, None], tl.arange(0, K_PADDED)[None, None, :]
    columns = outputs.to(tl.int64)[None, :, None]
    experts = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slots, slots < K, n_experts, K)
    kept, experts = experts >= 0, experts.to(tl.int64)
    exists = kept & (columns < n_out)
    Columns = W + experts * w_expert_stride + columns * w_n_stride
    Rows = X + slots * n_in + 0 * columns  # in the shape of the weights' tile, and so in its layout

    # As in `slot_matmul_kernel`, all but `X` is ready while the projection up still runs.
    weights = tl.load(Weights + slots.to(tl.int64) * weight_stride, mask=kept, other=0).to(tl.float32)
    w = tl.load(Columns + first.to(tl.int64) * w_k_stride, mask=exists & (first < n_in), other=0)
    await_inputs(OVERLAP)
    x = tl.load(Rows + first, mask=kept & (first < n_in), other=0)
    products = tl.sum(x.to(tl.float32) * weights * w.to(tl.float32), 2)
    if not ONE_STEP:
        for k in tl.range(BK, n_in, BK, num_stages=1):
            ks = k + first
            w = tl.load(Columns + ks.to(tl.int64) * w_k_stride, mask=exists & (ks < n_in), other=0)
            x = tl.load(Rows + ks, mask=kept & (ks < n_in), other=0)
            products += tl.sum(x.to(tl.float32) * weights * w.to(tl.float32), 2)
    total = tl.sum(products, 0)
    if Bias is not None:
        bias = tl.load(Bias + experts * bias_expert_stride + columns * bias_n_stride, mask=exists, other=0)
        total += tl.sum(tl.sum(bias.to(tl.float32) * weights, 2), 0)
    tl.store(Out + outputs, total, mask=outputs < n_out)


def token_matmul(
    hidden: Tensor, w: Tensor, bias: Tensor | None, weights: Tensor, expert_ids: Tensor, expert_map: Tensor | None
) -> Tensor:
    """For one token, the projection down and the sum by `weights`. It must come straight after the projection up."""
    k, (_, n_in, n_out) = expert_ids.shape[1], w.shape
    tiles = choose_tiles("summed_decode", w, 1)
    out = torch.empty((1, n_out), dtype=hidden.dtype, device=hidden.device)
    launch(
        token_matmul_kernel, (cdiv(n_out, tiles.n), 1), out, hidden, w, bias, weights, expert_ids, expert_map,
        *id_scalars(expert_ids, expert_map), *w.stride(), *strides(bias, 2), weights.stride(1), *w.shape,
        K=k, K_PADDED=power_of_two(k), BN=tiles.n, BK=tiles.k, ONE_STEP=n_in <= tiles.k, num_warps=tiles.warps,
    )  # fmt: skip
    return out


def suits_token(expert_ids: Tensor, w_down: Tensor) -> bool:
    """`token_matmul` saves two microseconds, which a large layer loses again to its narrow tiles."""
    (n_tokens, k), (_, n_in, n_out) = expert_ids.shape, w_down.shape
    return n_tokens == 1 and k <= 8 and is_k_major(w_down) and k * n_in * n_out * w_down.element_size() <= 32e6


def suits(expert_ids: Tensor, w_up: Tensor) -> bool:
    """Whether so few slots share an expert that reading its weights for each of them costs least."""
    n_slots = expert_ids.numel()
    return 0 < n_slots <= 64 and (expert_ids.shape[0] == 1 or 4 * n_slots <= w_up.shape[0])
