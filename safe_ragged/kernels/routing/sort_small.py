"""Routing in one launch, for batches so small that each program can hold every slot.

The first programs write the metadata: one the sizes and offsets, and one for each block size. Each of the others
places `OWN` slots by counting the slots that sort before them.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..._core.layouts import N_BLOCK_SIZES, RoutingTensors, layout_for_rows
from ..metadata.writer import (
    FIRST_LOG2,
    LAYOUT_NAMES,
    N_SIZES,
    end_block_offs,
    end_slices,
    layout_arguments,
    write_block_offs,
    write_entries,
    write_slices,
    write_tails,
)
from ..runtime import cdiv, launch, power_of_two
from ..runtime.dependent import await_inputs
from ..slots import count_experts, count_lower, id_scalars, load_experts
from .choice import Choice, choose

MAX_SLOTS = 1024
MAX_EXPERTS = 512
# Every program repeats the top-k, which beats a second launch up to this many logits.
MAX_FUSED_LOGITS = 2048
_OWN = 32


@triton.jit
def _sort(
    base, Scatter, Gather, RowOf, experts, taken, n_experts, n_slots,
    K: tl.constexpr, LANES_PER_TOKEN: tl.constexpr, BINS: tl.constexpr, OWN: tl.constexpr,
):  # fmt: skip
    """`experts` has `LANES_PER_TOKEN` lanes for each token, of which the first `K` are its slots.

    `taken` is the second result of `choose`, or None if `experts` was loaded.
    """
    LANES: tl.constexpr = experts.numel
    role = tl.program_id(0)
    if role <= N_SIZES:
        bins = tl.arange(0, BINS)
        if taken is None:
            sizes = count_experts(experts, BINS)
        else:
            sizes = tl.sum(taken.to(tl.int32), 0)
        counts = -((-sizes) >> tl.where(role == 0, 0, role - 1 + FIRST_LOG2))
        starts, total = tl.cumsum(counts, 0) - counts, tl.sum(counts, 0)
        if role == 0:
            write_slices(base, bins, sizes, starts, bins < n_experts)
            end_slices(base, n_experts, total)
        else:
            write_block_offs(base, role - 1, bins, starts, bins < n_experts)
            end_block_offs(base, role - 1, n_experts, total)
            for block in range(tl.max(counts, 0)):
                write_entries(base, role - 1, starts, block, bins, block < counts)
            write_tails(base, role - 1, total, 0, 1, BINS)
    else:
        lanes = tl.arange(0, LANES)
        is_slot = (lanes % LANES_PER_TOKEN < K) & (lanes // LANES_PER_TOKEN * K + lanes % LANES_PER_TOKEN < n_slots)
        # Dropped slots sort behind the kept ones, and so claim the rows that hold -1. Padding comes last.
        keys = tl.where(experts >= 0, experts, tl.where(is_slot, BINS, BINS + 1)) * LANES + lanes
        mine = tl.arange(0, LANES // OWN)[:, None] == role - N_SIZES - 1
        own = tl.sum(tl.where(mine, tl.reshape(keys, [LANES // OWN, OWN]), 0), 0)
        rows = count_lower(own, keys)
        kept, exists = own < BINS * LANES, own < (BINS + 1) * LANES
        tokens = own % LANES // LANES_PER_TOKEN
        slots = tokens * K + own % LANES % LANES_PER_TOKEN
        tl.store(Scatter + rows, tl.where(kept, slots, -1), mask=exists)
        tl.store(Gather + rows, tl.where(kept, tokens, -1), mask=exists)
        tl.store(RowOf + slots, tl.where(kept, rows, -1), mask=exists)


@triton.jit(do_not_specialize=["map_length", "n_experts", "n_slots", *LAYOUT_NAMES])
def sort_small_kernel(
    Base, Scatter, Gather, RowOf, Ids, Map, token_stride, rank_stride, map_stride, map_length, n_experts, n_slots,
    sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride,
    K: tl.constexpr, LANES: tl.constexpr, BINS: tl.constexpr, OWN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    slots = tl.arange(0, LANES)
    experts = load_experts(
        Ids, Map, token_stride, rank_stride, map_stride, map_length, slots, slots < n_slots, n_experts, K
    )
    base = Base, sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride
    _sort(base, Scatter, Gather, RowOf, experts, None, n_experts, n_slots, K, K, BINS, OWN)


@triton.jit(do_not_specialize=["n_tokens", *LAYOUT_NAMES])
def topk_sort_small_kernel(
    Base, Scatter, Gather, RowOf, Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, n_tokens,
    sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride,
    TOKENS: tl.constexpr, N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, K_GROUPS: tl.constexpr,
    TOP2: tl.constexpr, OWN: tl.constexpr,
):  # fmt: skip
    is_last = tl.program_id(0) == tl.num_programs(0) - 1  # one more program, which writes the weights and ids
    experts, taken = choose(
        Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, 0, n_tokens, is_last,
        TOKENS, N_EXPERTS, E_PADDED, K, K_PADDED, SIGMOID, NORMALIZE, SCALE, GROUP, K_GROUPS, TOP2,
    )  # fmt: skip
    if not is_last:
        base = Base, sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride
        lanes = tl.reshape(experts, [TOKENS * K_PADDED])
        _sort(base, Scatter, Gather, RowOf, lanes, taken, N_EXPERTS, n_tokens * K, K, K_PADDED, E_PADDED, OWN)


def suits(n_slots: int, n_experts: int) -> bool:
    return n_slots <= MAX_SLOTS and n_experts <= MAX_EXPERTS


def sort(outputs: RoutingTensors, ids: Tensor, n_experts: int, expert_map: Tensor | None, follows: bool) -> None:
    n_slots = ids.numel()
    lanes = 32 if n_slots <= 32 else power_of_two(n_slots, 256)
    launch(
        sort_small_kernel, (1 + N_BLOCK_SIZES + cdiv(n_slots, _OWN), 1), *outputs, ids, expert_map,
        *id_scalars(ids, expert_map), n_experts, n_slots, *layout_arguments(layout_for_rows(n_experts, n_slots)),
        K=max(ids.shape[1], 1), LANES=lanes, BINS=power_of_two(n_experts, 32), OWN=_OWN,
        follows=follows, num_warps=4 if lanes == 32 else 8,
    )  # fmt: skip


def _fused_tokens(n_tokens: int) -> int:
    return 1 if n_tokens <= 1 else 4 if n_tokens <= 4 else 16 if n_tokens <= 16 else power_of_two(n_tokens, 64)


def suits_fused(choice: Choice) -> bool:
    if choice.n_tokens * choice.padded_experts > MAX_FUSED_LOGITS:
        return False
    tokens = _fused_tokens(choice.n_tokens)
    fits = tokens * choice.padded_experts <= MAX_FUSED_LOGITS
    return fits and suits(tokens * power_of_two(choice.k), choice.n_experts)


def choose_and_sort(outputs: RoutingTensors, choice: Choice) -> None:
    tokens = _fused_tokens(choice.n_tokens)
    lanes = tokens * power_of_two(choice.k)
    own = min(lanes, _OWN)
    launch(
        topk_sort_small_kernel, (2 + N_BLOCK_SIZES + lanes // own, 1), *outputs, *choice.arguments,
        *layout_arguments(layout_for_rows(choice.n_experts, choice.n_tokens * choice.k)),
        TOKENS=tokens, **choice.constants, OWN=own, num_warps=min(tokens, 4 if lanes <= 128 else 8),
    )  # fmt: skip
