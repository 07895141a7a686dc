"""Rows are copied into the order and the form that Hopper's packed kernel reads through TMA."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....rounding import rounded_values, scale_for_e4m3
from ....runtime import cdiv, empty, launch, power_of_two, suits_tma
from ....runtime.dependent import await_inputs
from ....slots import id_scalars, load_experts
from ...problem import Problem, Staged, Unsorted
from . import MOST_K


@triton.jit
def reorder(rows, BITS: tl.constexpr, ROW_BITS: tl.constexpr):
    """`[rows, columns]` in the order of `words`, for weights and rows of so many bits. With 0 they stay as they are."""
    if BITS:  # by chunk, thread, place in a register, and register
        chunks = rows.reshape([rows.shape[0], rows.shape[1] * BITS // 128, 4, 32 // ROW_BITS, ROW_BITS // BITS])
        rows = chunks.permute([0, 1, 4, 2, 3]).reshape(rows.shape)
    return rows


@triton.jit(do_not_specialize=["map_length", "n_experts", "n_sources"])
def stage_rows_kernel(
    Out, Scales, RowOf, Counters, X, Ids, Map, token_stride, rank_stride, map_stride, map_length, n_experts,
    row_stride, column_stride, Gather, n_sources, WIDTH: tl.constexpr, PADDED: tl.constexpr, K: tl.constexpr,
    COPIES: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr,
    ROUNDS: tl.constexpr, POWER_OF_TWO: tl.constexpr, ONCE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program reads `ROWS` of `X`, and writes `COPIES` of each, or with `ONCE` only of its `Scales`, for e4m3.

    With `Ids` there is no sort: a slot's row is its own number, and `RowOf` is written. Otherwise `RowOf` tells where a
    token's copies go, or `Gather` where a row comes from. The `Counters` of this product and the next are reset.
    """
    await_inputs(OVERLAP)
    own, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS * BLOCKS)[:, None]
    blocks, is_row = tl.program_id(1) * BLOCKS + lanes % BLOCKS, True
    if ROWS > 1:
        own = own * ROWS + lanes // BLOCKS
        is_row = own < n_sources
    targets = []  # all at once, since no load may pass a store
    for j in tl.static_range(COPIES):
        slot = own * COPIES + j
        targets += [slot if Ids is not None or RowOf is None else tl.load(RowOf + slot, mask=is_row, other=-1)]
    columns = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    inputs = columns
    if Scales is not None and BITS == 4:  # of each 128 inputs, a thread's four words come from one chunk
        words = columns // 8
        inputs = (words // 16 * 16 + words % 4 * 4 + words // 4 % 4) * 8 + columns % 8
    source, exists = own, (inputs < WIDTH) & is_row
    if Gather is not None:
        source = tl.load(Gather + own).to(tl.int64)
        exists &= (source >= 0) & (source < n_sources)
    values = tl.load(X + source * row_stride + inputs.to(tl.int64) * column_stride, mask=exists, other=0)
    if ROUNDS:
        values, scales = scale_for_e4m3(values, POWER_OF_TWO)
        if Scales is None:
            values = rounded_values(values, scales, Out.dtype.element_ty, POWER_OF_TWO)
    values = reorder(values.to(Out.dtype.element_ty), BITS, 16 if Scales is None else 8)
    N_BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    if ONCE:
        tl.store(Out + own * PADDED + columns, values, mask=(columns < PADDED) & is_row)
    for j in tl.static_range(COPIES):
        row, kept = targets[j].to(tl.int64), (targets[j] >= 0) & is_row
        if not ONCE:
            tl.store(Out + row * PADDED + columns, values, mask=(columns < PADDED) & kept)
        if Scales is not None:
            tl.store(Scales + row * N_BLOCKS + blocks, scales, mask=(blocks < N_BLOCKS) & kept)
    tl.store(Counters + tl.arange(0, 2), 0, mask=(tl.program_id(0) == 0) & (tl.program_id(1) == 0))
    if Ids is not None:
        ranks = tl.arange(0, triton.next_power_of_2(COPIES))
        slots, is_own = own * COPIES + ranks, (ranks < COPIES) & (tl.program_id(1) == 0)
        experts = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slots, is_own, n_experts, K)
        tl.store(RowOf + slots, tl.where(experts >= 0, slots, -1), mask=is_own)


@triton.jit
def reset_counters_kernel(Counters, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    tl.store(Counters + tl.arange(0, 2), 0)


def staged_width(problem: Problem, in_e4m3: bool) -> int:
    """With the zeros that the order of `words` needs."""
    unit = 128 if in_e4m3 and problem.projection.format.bits == 4 else 1
    return cdiv(int(problem.n_in), unit) * unit


def stage(problem: Problem, in_e4m3: bool, by_token: bool) -> tuple[Tensor, Staged]:
    """Where it is known to which rows a token goes, the token is read once. A gradient keeps its form.

    `by_token` leaves a row for each token, but scales for each slot.
    """
    x, grouping, format, width = problem.x.values, problem.grouping, problem.projection.format, int(problem.n_in)
    counters = empty(x, (2,), torch.int32)
    if problem.transposed and suits_tma(x) and (x.stride(0) == width if by_token else problem.gather is None):
        launch(reset_counters_kernel, (1, 1), counters, num_warps=1)
        return x, Staged(None, counters, None)
    ids: tuple[Tensor | int | None, ...] = (None,) * 6
    row_indx, gather, k, copies = None, None, 0, 1
    if isinstance(grouping, Unsorted):
        ids = grouping.expert_ids, grouping.expert_map, *id_scalars(grouping.expert_ids, grouping.expert_map)
        row_indx, k = empty(x, grouping.expert_ids.shape, torch.int32), grouping.expert_ids.shape[1]
        copies = k if problem.x.of_tokens else 1
    elif by_token and not in_e4m3:
        pass
    elif problem.x.of_tokens and grouping.row_indx is not None and grouping.row_indx.shape[1] <= MOST_K:
        row_indx, copies = grouping.row_indx, grouping.row_indx.shape[1]
    else:
        gather = problem.gather
    rounds = format.input_block > 0 and not problem.transposed
    block = power_of_two(min(format.input_block, width), 128 if in_e4m3 else 32) if rounds else 128
    padded = staged_width(problem, in_e4m3)
    rows = empty(x, (x.shape[0] if by_token else grouping.n_rows, padded), torch.float8_e4m3fn if in_e4m3 else x.dtype)
    scales = empty(x, (grouping.n_rows, cdiv(width, block)), torch.float32) if in_e4m3 else None
    columns = max(block, 1024)
    # With a program for each of many short rows, starting the programs would take longer than the copy.
    height = cdiv(4096, columns) if by_token or (row_indx is None and gather is None) else 1
    launch(
        stage_rows_kernel, (cdiv((x if gather is None else gather).shape[0], height), cdiv(width, columns)), rows,
        scales, row_indx, counters, x, *ids, problem.projection.shape[0], *x.stride(), gather, x.shape[0],
        WIDTH=width, PADDED=padded, K=k, COPIES=copies, ROWS=height, BLOCKS=columns // block, BLOCK=block,
        BITS=0 if problem.transposed else format.bits, ROUNDS=rounds, POWER_OF_TWO=format.input_power_of_two,
        ONCE=by_token, follows=not problem.is_first_launch, num_warps=4 if height > 1 else min(columns // 512, 16),
    )  # fmt: skip
    return rows, Staged(scales, counters, row_indx if isinstance(grouping, Unsorted) else None)
