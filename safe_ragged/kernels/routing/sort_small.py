"""Routing in one launch, for batches so small that each program can hold every slot.

The first programs write the metadata: one the sizes and offsets, and one for each block size. Each of the others
places `OWN` slots by counting the slots that sort before them.
"""

import triton
import triton.language as tl

from ...formats import N_BLOCK_SIZES, layout_for_rows
from ..metadata.schedule import FIRST_LOG2, LAYOUT_NAMES, N_SIZES, layout_arguments
from ..runtime.launch import await_inputs, cdiv, power_of_two
from ..runtime.plans import Launch
from .slots import count_experts, count_lower, load_experts
from .topk import Choice, choose

MAX_SLOTS = 1024
MAX_EXPERTS = 512
# Every program repeats the top-k, which beats a second launch up to this many logits.
MAX_FUSED_LOGITS = 2048
_OWN = 32


@triton.jit
def _sort(
    Base, Scatter, Gather, RowOf, experts, taken, n_experts, n_slots,
    sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride,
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
        Offs = Base + tl.where(role == 0, offs_at, block_offs_at + (role - 1) * offs_stride)
        tl.store(Offs + bins, starts, mask=bins < n_experts)
        rest = n_experts + tl.arange(0, 32)
        tl.store(Offs + rest, tl.where(rest == n_experts, total, -1), mask=rest < offs_stride)
        if role == 0:
            tl.store(Base + sizes_at + bins, sizes, mask=bins < n_experts)
            tl.store(Base + sizes_at + rest, -1, mask=rest < sizes_stride)
        else:
            Schedule = Base + schedule_at + (role - 1) * schedule_stride
            for block in range(tl.max(counts, 0)):
                tl.store(Schedule + starts + block, (block << 16) + bins, mask=block < counts)
            for first in range(total, schedule_stride, BINS):
                tl.store(Schedule + first + bins, -1, mask=first + bins < schedule_stride)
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
    _sort(
        Base, Scatter, Gather, RowOf, experts, None, n_experts, n_slots,
        sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride, K, K, BINS, OWN,
    )  # fmt: skip


@triton.jit(do_not_specialize=["n_tokens", *LAYOUT_NAMES])
def topk_sort_small_kernel(
    Base, Scatter, Gather, RowOf, Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, n_tokens,
    sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride,
    TOKENS: tl.constexpr, N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, OWN: tl.constexpr,
):  # fmt: skip
    is_last = tl.program_id(0) == tl.num_programs(0) - 1  # one more program, which writes the weights and ids
    experts, taken = choose(
        Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, 0, n_tokens, is_last,
        TOKENS, N_EXPERTS, E_PADDED, K, K_PADDED, SIGMOID, NORMALIZE,
    )  # fmt: skip
    if not is_last:
        _sort(
            Base, Scatter, Gather, RowOf, tl.reshape(experts, [TOKENS * K_PADDED]), taken, N_EXPERTS, n_tokens * K,
            sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride,
            K, K_PADDED, E_PADDED, OWN,
        )  # fmt: skip


def suits(n_slots: int, n_experts: int) -> bool:
    return n_slots <= MAX_SLOTS and n_experts <= MAX_EXPERTS


def plan(n_tokens: int, k: int, n_experts: int, id_scalars: tuple[int, ...], follows: bool) -> Launch:
    """The launch that takes the outputs, the ids and the map."""
    n_slots = n_tokens * k
    lanes = 32 if n_slots <= 32 else power_of_two(n_slots, 256)
    return Launch(
        sort_small_kernel, (1 + N_BLOCK_SIZES + cdiv(n_slots, _OWN), 1), *id_scalars, n_experts, n_slots,
        *layout_arguments(layout_for_rows(n_experts, n_slots)),
        K=max(k, 1), LANES=lanes, BINS=power_of_two(n_experts, 32), OWN=_OWN,
        follows=follows, num_warps=4 if lanes == 32 else 8,
    )  # fmt: skip


def _fused_tokens(n_tokens: int) -> int:
    return 1 if n_tokens <= 1 else 4 if n_tokens <= 4 else 16 if n_tokens <= 16 else power_of_two(n_tokens, 64)


def suits_fused(choice: Choice) -> bool:
    tokens = _fused_tokens(choice.n_tokens)
    fits = tokens * choice.padded_experts <= MAX_FUSED_LOGITS
    return fits and suits(tokens * power_of_two(choice.k), choice.n_experts)


def plan_fused(choice: Choice) -> Launch:
    """The launch that takes the outputs, then the tensors of `choose`."""
    tokens = _fused_tokens(choice.n_tokens)
    lanes = tokens * power_of_two(choice.k)
    own = min(lanes, _OWN)
    return Launch(
        topk_sort_small_kernel, (2 + N_BLOCK_SIZES + lanes // own, 1), *choice.scalars,
        *layout_arguments(layout_for_rows(choice.n_experts, choice.n_tokens * choice.k)),
        TOKENS=tokens, **choice.constants, OWN=own, num_warps=min(tokens, 4 if lanes <= 128 else 8),
    )  # fmt: skip
