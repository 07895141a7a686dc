"""The expert layer for a batch that fits one tile: no sort, and one row of the tile for each token.

A program has one expert, and masks the tokens that did not choose it. The time goes into reading weights, so the idle
rows cost nothing. A result lies in the row of its slot, or of the token's first slot if it repeats the expert.
"""

import triton
import triton.language as tl

from ...gates import gated
from ...rounding import round_rows
from ...runtime import cdiv, launch, power_of_two
from ...runtime.dependent import await_inputs
from ...slots import id_scalars, load_experts
from ..kernel import Kernel, Tiles
from ..problem import Kind, Problem, Result
from . import table
from .mainloop import add_bias, product_arguments, tile_product


@triton.jit(do_not_specialize=["map_length", "n_experts", "n_tokens"])
def batch_matmul_kernel(
    Out, RowOf, X, Matrices, w, x_row_stride, x_k_stride, n_in, n_out, alpha, limit,
    Ids, Map, token_stride, rank_stride, map_stride, map_length, n_experts, n_tokens,
    K: tl.constexpr, K_PADDED: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GATE: tl.constexpr,
    PAIRING: tl.constexpr, EVEN_K: tl.constexpr, PRECISION: tl.constexpr, K_MAJOR: tl.constexpr, PACKING: tl.constexpr,
    OVERLAP: tl.constexpr,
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
            expert, n, BN, BK, PAIRING, EVEN_K, PRECISION, K_MAJOR, PACKING, False,
        )  # fmt: skip
        total = add_bias(total, w, expert, n, n_out, PAIRING)
        if GATE is not None:
            total = gated(total, alpha, limit, GATE, PAIRING)
        columns = n + tl.arange(0, total.shape[1])[None, :]
        tl.store(Out + rows.to(tl.int64)[:, None] * n_out + columns, total, mask=is_row[:, None] & (columns < n_out))


def _why_not(problem: Problem) -> str | None:
    """Idle rows are free only on tensor cores, and an idle expert still takes its programs."""
    n_tokens, k = problem.unsorted.expert_ids.shape
    if problem.projection.low_rank is not None:
        return "it has no LoRA"
    if n_tokens > 64 or k > 16:
        return "there are more than 64 tokens, or k is above 16"
    if n_tokens > 32 and problem.gate is None and problem.n_in < 512 and problem.projection.shape[0] >= 8 * k:
        return "each program's search of the ids would take longer than its short sum"
    if problem.projection.shape[0] > 4 * n_tokens * k:
        return "most experts are idle"
    if problem.invariant and problem.projection.scales is not None:
        return "short tiles sum decoded weights in another order"
    return None if problem.x.values.element_size() == 2 else "the rows do not have 16 bits"


def _launch(problem: Problem, tiles: Tiles) -> Result:
    """Only the rows in `row_indx` are written. The projection down must come straight after the one up."""
    (expert_ids, expert_map, _), n_experts = problem.unsorted, problem.projection.shape[0]
    (n_tokens, k), x, result = (
        expert_ids.shape,
        round_rows(problem.x.values, problem.projection.format),
        problem.allocate(),
    )
    arguments, constants = product_arguments(x, problem, tiles)
    launch(
        batch_matmul_kernel, (cdiv(problem.width, tiles.n), n_experts), result.rows.values, result.row_indx, x,
        *arguments, expert_ids, expert_map, *id_scalars(expert_ids, expert_map), n_experts, n_tokens,
        K=k, K_PADDED=power_of_two(k), BM=power_of_two(n_tokens, tiles.m), follows=problem.gate is None, **constants,
    )  # fmt: skip
    return result


KERNEL = Kernel("portable batch", (Kind.MASKED,), _why_not, table.tiles, table.choices, _launch)
