"""Top-k and routing in two launches, for some thousands of tokens.

A token takes an expert at most once, so a word can say which of 32 tokens took it, and a slot's place in its expert
is a count of bits. The first launch writes those words and their counts. In the second every program sums all the
counts, which saves a launch for the scan but is quadratic, and so `suits` limits the size.
"""

import triton
import triton.language as tl

from ..._core.layouts import N_BLOCK_SIZES, RoutingTensors, layout_for_rows
from ..metadata.writer import (
    FIRST_LOG2,
    LAYOUT_NAMES,
    N_SIZES,
    count_blocks,
    end_block_offs,
    end_slices,
    layout_arguments,
    levels,
    write_block_offs,
    write_entries,
    write_slices,
    write_tails,
)
from ..runtime import cdiv, empty, launch, power_of_two
from ..runtime.dependent import await_inputs
from .choice import Choice, choose

_WORD = tl.constexpr(32)
# In tokens. With a byte for each word, an expert's counts in a quad make an int32, and those in a group one load.
_QUAD = tl.constexpr(128)
_GROUP = tl.constexpr(512)
# Past this many logits the first launch fills the chip. An early second launch would crowd the first free SMs.
MOST_LOGITS_TO_OVERLAP = 2**18


@triton.jit
def _count_bits(x):
    """Of a uint32. The compiler makes one instruction of this."""
    x = x - ((x >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (tl.mul((x + (x >> 4)) & 0x0F0F0F0F, 0x01010101, sanitize_overflow=False) >> 24).to(tl.int32)


@triton.jit
def _split(Scratch, n_tokens, E_PADDED: tl.constexpr):
    """The words, `[words, experts]`; their counts, `[groups, experts, 16]` bytes; and the programs' tables."""
    n_groups = tl.cdiv(n_tokens, _GROUP)
    return Scratch, Scratch + n_groups * 16 * E_PADDED, Scratch + n_groups * 20 * E_PADDED


@triton.jit(do_not_specialize=["n_tokens"])
def topk_bits_kernel(
    Scratch, Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, n_tokens,
    N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, K_GROUPS: tl.constexpr,
    TOP2: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    word, experts = tl.program_id(0), tl.arange(0, E_PADDED)
    _, taken = choose(
        Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, word * _WORD, n_tokens, True,
        _WORD, N_EXPERTS, E_PADDED, K, K_PADDED, SIGMOID, NORMALIZE, SCALE, GROUP, K_GROUPS, TOP2,
    )  # fmt: skip
    # A product sums each half of the word exactly. `tl.sum` across warps meets bank conflicts, and takes microseconds.
    half, bit = tl.arange(0, 16)[:, None], tl.arange(0, _WORD)[None, :]
    powers = tl.where(bit // 16 == half, 1 << bit % 16, 0).to(tl.float16)
    halves = tl.dot(powers, tl.where(taken, 1.0, 0.0).to(tl.float16))
    bits = tl.sum(halves.to(tl.uint32) << (half % 2 * 16).to(tl.uint32), 0)
    Words, Counts, _ = _split(Scratch, n_tokens, E_PADDED)
    tl.store(Words + word * E_PADDED + experts, bits.to(tl.int32, bitcast=True))
    at = (word // 16 * E_PADDED + experts) * 16 + word % 16
    tl.store(Counts.to(tl.pointer_type(tl.uint8)) + at, _count_bits(bits).to(tl.uint8))


@triton.jit
def _load_group(Counts, group, mask, E_PADDED: tl.constexpr):
    """Each expert's counts in a group, or in the quads of it that `mask` keeps, summed into the halves of a uint32."""
    at = (group * E_PADDED + tl.arange(0, E_PADDED)[:, None]) * 4 + tl.arange(0, 4)[None, :]
    four = tl.sum(tl.load(Counts + at, mask=mask, other=0).to(tl.uint32, bitcast=True), 1)
    return (four & 0x00FF00FF) + ((four >> 8) & 0x00FF00FF)


@triton.jit
def _sum_counts(Counts, n_groups, quad, E_PADDED: tl.constexpr, STEPS: tl.constexpr):
    """For each expert, its size and its slots before `quad`."""
    sizes = tl.zeros([E_PADDED], tl.uint32)
    before = _load_group(Counts, quad // 4, tl.arange(0, 4)[None, :] < quad % 4, E_PADDED)
    for start in range(0, n_groups, STEPS):
        for step in tl.static_range(STEPS):  # so many loads are in flight at once
            counts = _load_group(Counts, start + step, start + step < n_groups, E_PADDED)
            sizes += counts
            before += tl.where(start + step < quad // 4, counts, 0)
    return ((sizes & 0xFFFF) + (sizes >> 16)).to(tl.int32), ((before & 0xFFFF) + (before >> 16)).to(tl.int32)


@triton.jit(do_not_specialize=["n_tokens", *LAYOUT_NAMES])
def place_bits_kernel(
    Base, Scatter, Gather, RowOf, Scratch, Ids, n_tokens,
    sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride,
    N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr, TOKENS: tl.constexpr,
    STEPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    base = Base, sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride
    program = tl.program_id(0)
    quad = program * TOKENS // _QUAD
    Words, Counts, Tables = _split(Scratch, n_tokens, E_PADDED)
    # Vector accesses would get another layout than the scattered ones, and each change of layout costs two barriers.
    slots = tl.max_contiguous(program * TOKENS * K + tl.arange(0, TOKENS * K_PADDED), 1)
    exists = slots < tl.minimum(n_tokens, (program + 1) * TOKENS) * K
    tokens, experts = slots // K, tl.load(Ids + slots, mask=exists, other=0)
    sizes, before = _sum_counts(Counts, tl.cdiv(n_tokens, _GROUP), quad, E_PADDED, STEPS)
    places = tl.zeros(slots.shape, tl.int32)
    for step in tl.static_range(4):
        word = 4 * quad + step
        bits = tl.load(Words + word * E_PADDED + experts, mask=exists & (word <= tokens // _WORD), other=0)
        earlier = tl.where(word < tokens // _WORD, -1, ~(-1 << (tokens % _WORD)))
        places += _count_bits((bits & earlier).to(tl.uint32, bitcast=True))
    offs, blocks = tl.cumsum(sizes, 0) - sizes, count_blocks(sizes[None, :])
    block_offs, n_blocks = tl.cumsum(blocks, 1) - blocks, tl.sum(blocks, 1, keep_dims=True)

    # Slots look these up through memory, because Triton 3.6 fails to compile `tl.gather` at some sizes.
    ids, level = tl.arange(0, E_PADDED), levels()
    Table = Tables + program * (2 + N_SIZES) * E_PADDED
    tl.store(Table + ids, before)
    tl.store(Table + E_PADDED + ids, offs)
    tl.store(Table + (2 + level) * E_PADDED + ids[None, :], block_offs, mask=level < N_SIZES)
    tl.debug_barrier()
    places += tl.load(Table + experts)
    rows = tl.load(Table + E_PADDED + experts) + places
    starts = ()
    for i in tl.static_range(N_SIZES):  # before any store, behind which a load would have to wait
        starts += (tl.load(Table + (2 + i) * E_PADDED + experts),)  # type: ignore[assignment]
    tl.store(Scatter + rows, slots, mask=exists)
    tl.store(Gather + rows, tokens, mask=exists)
    tl.store(RowOf + slots, rows, mask=exists)
    for i in tl.static_range(N_SIZES):  # the slot that is first in a block writes the block's entry
        block = places >> (FIRST_LOG2 + i)
        leads = exists & (block << (FIRST_LOG2 + i) == places)
        write_entries(base, i, starts[i], block, experts, leads)
    write_tails(base, level, n_blocks, program, tl.num_programs(0), 128)
    if program == 0:
        write_slices(base, ids, sizes, offs, ids < N_EXPERTS)
        end_slices(base, N_EXPERTS, n_tokens * K)
        write_block_offs(base, level, ids[None, :], block_offs, ids[None, :] < N_EXPERTS)
        end_block_offs(base, level, N_EXPERTS, n_blocks)


def suits(choice: Choice) -> bool:
    """A size must fit 16 bits, and 32 tokens the registers."""
    n_tokens, padded = choice.n_tokens, choice.padded_experts
    return 0 < n_tokens < 2**16 and n_tokens * n_tokens * padded <= 2**37 and padded <= 512 and choice.k <= 16


def choose_and_sort(outputs: RoutingTensors, choice: Choice) -> None:
    n_tokens, padded, k = choice.n_tokens, choice.padded_experts, choice.k
    tokens = 32 if n_tokens <= 4096 else 64 if n_tokens <= 8192 else _QUAD.value  # about a program for each SM
    n_groups, n_programs = cdiv(n_tokens, _GROUP.value), cdiv(n_tokens, tokens)
    scratch = empty(choice.ids, ((n_groups * 20 + n_programs * (2 + N_BLOCK_SIZES)) * padded,))
    launch(
        topk_bits_kernel, (16 * n_groups, 1), scratch, *choice.arguments, **choice.constants,
        follows=False, num_warps=min(max(padded // 16, 4), 16),
    )  # fmt: skip
    launch(
        place_bits_kernel, (n_programs, 1), *outputs, scratch, choice.ids, n_tokens,
        *layout_arguments(layout_for_rows(choice.n_experts, n_tokens * k)),
        N_EXPERTS=choice.n_experts, E_PADDED=padded, K=k, K_PADDED=power_of_two(k), TOKENS=tokens,
        STEPS=8 if tokens == 32 else 16, follows=n_tokens * padded <= MOST_LOGITS_TO_OVERLAP,
        num_warps=max(padded // 32, 4),
    )  # fmt: skip
