"""The expert layer for a batch that fits one tile: no sort, and one row of the tile for each token.

A program has one expert, and masks the tokens that did not choose it. The time goes into reading weights, so the idle
rows cost nothing. A result lies in the row of its slot, or of the token's first slot if it repeats the expert.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import Gate
from ..gates import activate, pairing_of
from ..gemm.operands import halves, precision
from ..gemm.product import tile_product, weight_descriptor
from ..gemm.tiles import Tiles, choose_tiles
from ..routing.slots import id_scalars, load_experts
from ..runtime.launch import await_inputs, cdiv, power_of_two, strides
from ..runtime.plans import Launch, cache_by_layout


@triton.jit(do_not_specialize=["map_length", "n_experts", "n_tokens"])
def batch_matmul_kernel(
    Out, RowOf, X, W, Bias, Ids, Map, token_stride, rank_stride, map_stride, map_length,
    x_row_stride, x_k_stride, w_expert_stride, w_k_stride, w_n_stride, bias_expert_stride, bias_n_stride,
    n_experts, n_tokens, n_in, n_out, alpha, limit, K: tl.constexpr, K_PADDED: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GATE: tl.constexpr, PAIRING: tl.constexpr,
    EVEN_K: tl.constexpr, PRECISION: tl.constexpr, W_TMA: tl.constexpr, K_MAJOR: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """With a gate, `X` has a row for each token. Without, it has one for each slot, and `RowOf` is written."""
    if GATE is not None:
        await_inputs(OVERLAP)
    column, expert = tl.program_id(0), tl.program_id(1)
    tokens, ranks = tl.arange(0, BM), tl.arange(0, K_PADDED)[None, :]
    slots, exists = tokens[:, None] * K + ranks, (tokens[:, None] < n_tokens) & (ranks < K)
    experts = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slots, exists, n_experts, K)
    rows = tl.min(tl.where(experts == expert, slots, BM * K), 1)
    is_row = rows < BM * K
    is_chosen = tl.min(rows, 0) < BM * K
    if GATE is None:
        await_inputs(OVERLAP)  # only now, because the projection up has waited for the ids
        is_own = (experts == expert) | ((experts < 0) & (expert == 0))
        tl.store(RowOf + slots, tl.where(experts < 0, -1, rows[:, None]), mask=exists & is_own & (column == 0))

    if is_chosen:
        n = column * (BN if GATE is None else BN // 2)
        total = tile_product(
            X, W, Bias, 0, 0, rows if GATE is None else tokens, is_row, expert, n,
            x_row_stride, x_k_stride, w_expert_stride, w_k_stride, w_n_stride, bias_expert_stride, bias_n_stride,
            n_in, n_out, BN, BK, PAIRING, EVEN_K, PRECISION, False, W_TMA, K_MAJOR,
        )  # fmt: skip
        if GATE is not None:
            if PAIRING == "interleaved":
                gating, linear = tl.split(tl.reshape(total, [BM, BN // 2, 2]))
            else:
                gating, linear = halves(total)
            total = activate(gating, linear, alpha, limit, GATE)
        columns = n + tl.arange(0, total.shape[1])[None, :]
        tl.store(Out + rows.to(tl.int64)[:, None] * n_out + columns, total, mask=is_row[:, None] & (columns < n_out))


@cache_by_layout
def _plan(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    gate: Gate | None,
    tiles: Tiles,
    arithmetic: str,
) -> Launch:
    (n_tokens, k), (n_experts, n_in, width), pairing = expert_ids.shape, w.shape, pairing_of(gate)
    w_descriptor = weight_descriptor(w, pairing == "halves", tiles)
    return Launch(
        batch_matmul_kernel, (cdiv(width, tiles.n), n_experts), *id_scalars(expert_ids, expert_map),
        *x.stride(), *w.stride(), *strides(bias, 2), n_experts, n_tokens, n_in, width // 2 if gate else width,
        *(gate[1:] if gate else (0.0, 0.0)), K=k, K_PADDED=power_of_two(k),
        BM=power_of_two(n_tokens, tiles.m), BN=tiles.n, BK=tiles.k, GATE=gate.kind if gate else None, PAIRING=pairing,
        EVEN_K=n_in > 0 and n_in % tiles.k == 0, PRECISION=arithmetic, W_TMA=w_descriptor is not None,
        K_MAJOR=w.stride(2) != 1, described=(None, None, None, w_descriptor), follows=gate is None,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def batch_matmul(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    gate: Gate | None,
    *,
    tiles: Tiles | None = None,
) -> tuple[Tensor, Any]:
    """As `few_tokens.slot_matmul`, except that only the rows in `row_indx` are written."""
    tiles = tiles or choose_tiles("gated_batch" if gate else "batch", w, power_of_two(len(expert_ids), 16) * len(w))
    out = torch.empty((expert_ids.numel(), w.shape[2] // 2 if gate else w.shape[2]), dtype=x.dtype, device=x.device)
    row_indx = None if gate else torch.empty(expert_ids.shape, dtype=torch.int32, device=x.device)
    run = _plan(x, w, bias, expert_ids, expert_map, gate, tiles, precision(x))
    run(out, row_indx, x, w, bias, expert_ids, expert_map)
    return out, row_indx


def suits(expert_ids: Tensor, w_up: Tensor) -> bool:
    """Idle rows are free only on tensor cores, and an idle expert still takes its programs."""
    n_tokens, k = expert_ids.shape
    return n_tokens <= 64 and k <= 16 and w_up.shape[0] <= 4 * n_tokens * k and w_up.element_size() == 2
