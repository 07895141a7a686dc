"""The first step on Hopper: each token is written to its rows, in the form that the format's consumer takes."""

import triton
import triton.language as tl

from ..gemm.rounding import scale_for_e4m3
from ..runtime.dependent import await_inputs
from ..slots import load_experts


@triton.jit
def reorder(rows):
    """`[rows, columns]`: of each 32 columns, number `8 thread + 4 half + j` goes to `8 j + 2 thread + half`."""
    return rows.reshape([rows.shape[0], rows.shape[1] // 32, 4, 2, 4]).permute([0, 1, 4, 2, 3]).reshape(rows.shape)


@triton.jit(do_not_specialize=["map_length", "n_experts"])
def stage_rows_kernel(
    Out, Scales, RowOf, Counters, X, Ids, Map, token_stride, rank_stride, map_stride, map_length, n_experts,
    row_stride, column_stride, WIDTH: tl.constexpr, K: tl.constexpr, BLOCKS: tl.constexpr, POWER_OF_TWO: tl.constexpr,
    SORTED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """With `Scales` the rows are rounded to e4m3, and else reordered.

    Without a sort, a slot's row is its own number, and `RowOf` is written. The two projections' `Counters` are reset.
    """
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    columns = blocks * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(X + token * row_stride + columns.to(tl.int64) * column_stride, mask=columns < WIDTH, other=0)
    if Scales is None:
        values = reorder(values)
    else:
        values, scales = scale_for_e4m3(values, POWER_OF_TWO)
    values = values.to(Out.dtype.element_ty)
    for j in tl.static_range(K):
        row = token * K + j
        if not SORTED:
            kept = True
        else:
            row = tl.load(RowOf + row).to(tl.int64)
            kept = row >= 0
        tl.store(Out + row * WIDTH + columns, values, mask=(columns < WIDTH) & kept)
        if Scales is not None:
            tl.store(Scales + row * (WIDTH // 128) + blocks, scales, mask=(blocks < WIDTH // 128) & kept)
    tl.store(Counters + tl.arange(0, 2), 0, mask=(token == 0) & (tl.program_id(1) == 0))
    if not SORTED:
        ranks = tl.arange(0, triton.next_power_of_2(K))
        slots, own = token * K + ranks, (ranks < K) & (tl.program_id(1) == 0)
        experts = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slots, own, n_experts, K)
        tl.store(RowOf + slots, tl.where(experts >= 0, slots, -1), mask=own)
