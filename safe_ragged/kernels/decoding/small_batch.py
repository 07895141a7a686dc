"""The expert layer for a batch that fits one tile: no sort, and one row of the tile for each token.

A program has one expert, and masks the tokens that did not choose it. The time goes into reading weights, so the idle
rows cost nothing. A result lies in the row of its slot, or of the token's first slot if it repeats the expert.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...formats import Gate
from ...weights import Projection
from ..gemm.gates import gated
from ..gemm.product import add_bias, product_arguments, tile_product
from ..gemm.rounding import round_rows
from ..gemm.tiles import Tiles, choose_tiles
from ..runtime import cdiv, launch, power_of_two
from ..runtime.dependent import await_inputs
from ..slots import id_scalars, load_experts
from .few_tokens import slot_outputs


@triton.jit(do_not_specialize=["map_length", "n_experts", "n_tokens"])
def batch_matmul_kernel(
    Out, RowOf, X, Matrices, w, x_row_stride, x_k_stride, n_in, n_out, alpha, limit,
    Ids, Map, token_stride, rank_stride, map_stride, map_length, n_experts, n_tokens,
    K: tl.constexpr, K_PADDED: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GATE: tl.constexpr,
    PAIRING: tl.constexpr, EVEN_K: tl.constexpr, PRECISION: tl.constexpr, K_MAJOR: tl.constexpr, PACKING: tl.constexpr,
    DECODE: tl.constexpr, OVERLAP: tl.constexpr,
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
        n = column * (BN if PAIRING == "none" else BN // 2)
        total = tile_product(
            X, Matrices, w, x_row_stride, x_k_stride, n_in, n_out, 0, 0, rows if GATE is None else tokens, is_row,
            expert, n, BN, BK, PAIRING, EVEN_K, PRECISION, K_MAJOR, PACKING, DECODE, False,
        )  # fmt: skip
        total = add_bias(total, w, expert, n, n_out, PAIRING)
        if GATE is not None:
            total = gated(total, alpha, limit, GATE, PAIRING)
        columns = n + tl.arange(0, total.shape[1])[None, :]
        tl.store(Out + rows.to(tl.int64)[:, None] * n_out + columns, total, mask=is_row[:, None] & (columns < n_out))


def batch_matmul(
    x: Tensor,
    projection: Projection,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    gate: Gate | None,
    *,
    tiles: Tiles | None = None,
) -> tuple[Tensor, Any]:
    """As `few_tokens.slot_matmul`, except that only the rows in `row_indx` are written."""
    (n_tokens, k), (n_experts, _, width) = expert_ids.shape, projection.shape
    height = power_of_two(n_tokens, 16)
    tiles = tiles or choose_tiles("gated_batch" if gate else "batch", projection, height * n_experts)
    x = round_rows(x, projection.format)
    out, row_indx = slot_outputs(x, projection, expert_ids, gate)
    arguments, constants = product_arguments(x, projection, gate, tiles)
    launch(
        batch_matmul_kernel, (cdiv(width, tiles.n), n_experts), out, row_indx, x, *arguments,
        expert_ids, expert_map, *id_scalars(expert_ids, expert_map), n_experts, n_tokens,
        K=k, K_PADDED=power_of_two(k), BM=max(height, tiles.m), follows=gate is None, **constants,
    )  # fmt: skip
    return out, row_indx


def suits(x: Tensor, expert_ids: Tensor, up: Projection) -> bool:
    """Idle rows are free only on tensor cores, and an idle expert still takes its programs."""
    n_tokens, k = expert_ids.shape
    return n_tokens <= 64 and k <= 16 and up.shape[0] <= 4 * n_tokens * k and x.element_size() == 2
