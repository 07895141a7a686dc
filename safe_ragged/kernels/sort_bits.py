"""Top-k and routing in two launches, for some thousands of tokens.

A token takes an expert at most once, so a word can say which of 32 tokens took it, and a slot's place in its expert
is a count of bits. The first launch writes those words and their counts. In the second every program sums all the
counts, which saves a launch for the scan but is quadratic, and so `suits` limits the size.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from ..formats import layout_for_rows
from .choice import Choice, choose
from .launch import Launch, await_inputs, cdiv, power_of_two
from .schedule import (
    FIRST_LOG2,
    LAYOUT_NAMES,
    N_SIZES,
    N_SIZES_PADDED,
    count_blocks,
    layout_arguments,
    write_offsets,
    write_tails,
)

_WORD = tl.constexpr(32)
# An expert's entry in a program's table: its slots before that program, its offset, and its block offsets.
_ENTRY = tl.constexpr(8)
WORDS_PER_PROGRAM = 4
LOGITS_PER_WARP = 512
PLACE_WARPS = 8


@triton.jit
def _count_bits(x):
    """Of a uint32. The compiler makes one instruction of this."""
    x = x - ((x >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (tl.mul((x + (x >> 4)) & 0x0F0F0F0F, 0x01010101, sanitize_overflow=False) >> 24).to(tl.int32)


@triton.jit
def _split(Scratch, n_words, E_PADDED: tl.constexpr):
    """The words, their counts in a byte each, and a table for each program of the second launch."""
    Counts = (Scratch + n_words * E_PADDED).to(tl.pointer_type(tl.uint8))
    return Scratch, Counts, Scratch + n_words * (E_PADDED + E_PADDED // 4)


@triton.jit(do_not_specialize=["n_tokens"])
def topk_bits_kernel(
    Scratch, Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, n_tokens,
    N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    _, taken = choose(
        Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, tl.program_id(0) * _WORD, n_tokens, True,
        _WORD, N_EXPERTS, E_PADDED, K, K_PADDED, SIGMOID, NORMALIZE,
    )  # fmt: skip
    words = tl.sum(taken.to(tl.uint32) << tl.arange(0, _WORD)[:, None].to(tl.uint32), 0)
    Words, Counts, _ = _split(Scratch, tl.num_programs(0), E_PADDED)
    at = tl.program_id(0) * E_PADDED + tl.arange(0, E_PADDED)
    tl.store(Words + at, words.to(tl.int32, bitcast=True))
    tl.store(Counts + at, _count_bits(words).to(tl.uint8))


@triton.jit
def _sum_counts(Counts, n_words, first, E_PADDED: tl.constexpr, ROWS: tl.constexpr):
    """For each expert, its size and its slots before the word `first`. They are summed as the halves of one number."""
    sums = tl.zeros([ROWS, E_PADDED], tl.uint32)
    for start in range(0, n_words, 8 * ROWS):
        for step in tl.static_range(8):  # so many loads are in flight at once
            words = start + step * ROWS + tl.arange(0, ROWS)[:, None]
            counts = tl.load(Counts + words * E_PADDED + tl.arange(0, E_PADDED)[None, :], mask=words < n_words, other=0)
            sums += counts.to(tl.uint32) * tl.where(words < first, 0x10001, 1).to(tl.uint32)
    both = tl.sum(sums, 0)
    return (both & 0xFFFF).to(tl.int32), (both >> 16).to(tl.int32)


@triton.jit(do_not_specialize=["n_tokens", *LAYOUT_NAMES])
def place_bits_kernel(
    Base, Scatter, Gather, RowOf, Scratch, Ids, n_tokens,
    sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride,
    N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, LANES: tl.constexpr, WORDS: tl.constexpr,
    ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    program, first, n_words = tl.program_id(0), tl.program_id(0) * WORDS, tl.cdiv(n_tokens, _WORD)
    Words, Counts, Tables = _split(Scratch, n_words, E_PADDED)
    # Vector accesses would get another layout than the scattered ones, and each change of layout costs two barriers.
    slots = tl.max_contiguous(first * _WORD * K + tl.arange(0, LANES), 1)
    exists = slots < tl.minimum(n_tokens, (first + WORDS) * _WORD) * K
    tokens, experts = slots // K, tl.load(Ids + slots, mask=exists, other=0)
    places = tl.zeros([LANES], tl.int32)
    for step in tl.static_range(WORDS):
        word = first + step
        bits = tl.load(Words + word * E_PADDED + experts, mask=exists & (word <= tokens // _WORD), other=0)
        earlier = tl.where(word < tokens // _WORD, -1, ~(-1 << (tokens % _WORD)))
        places += _count_bits((bits & earlier).to(tl.uint32, bitcast=True))

    sizes, before = _sum_counts(Counts, n_words, first, E_PADDED, ROWS)
    offs, blocks = tl.cumsum(sizes, 0) - sizes, count_blocks(sizes[None, :])
    block_offs, n_blocks = tl.cumsum(blocks, 1) - blocks, tl.sum(blocks, 1, keep_dims=True)

    # Slots look these up through memory, because Triton 3.6 fails to compile `tl.gather` at some sizes.
    ids, level = tl.arange(0, E_PADDED), tl.arange(0, N_SIZES_PADDED)[:, None]
    Table = Tables + program * E_PADDED * _ENTRY
    tl.store(Table + ids * _ENTRY, before)
    tl.store(Table + ids * _ENTRY + 1, offs)
    tl.store(Table + ids[None, :] * _ENTRY + 2 + level, block_offs, mask=level < N_SIZES)
    tl.debug_barrier()
    Entry = Table + experts * _ENTRY
    places += tl.load(Entry)
    rows = tl.load(Entry + 1) + places
    tl.store(Scatter + rows, slots, mask=exists)
    tl.store(Gather + rows, tokens, mask=exists)
    tl.store(RowOf + slots, rows, mask=exists)

    for i in tl.static_range(N_SIZES):  # the slot that is first in a block writes the block's entry
        block = places >> (FIRST_LOG2 + i)
        leads = exists & (block << (FIRST_LOG2 + i) == places)
        position = tl.load(Entry + 2 + i) + block
        tl.store(Base + schedule_at + i * schedule_stride + position, (block << 16) + experts, mask=leads)
    write_tails(Base + schedule_at, schedule_stride, n_blocks, program, tl.num_programs(0), 128)
    if program == 0:
        padding = N_EXPERTS + tl.arange(0, 32)
        tl.store(Base + sizes_at + ids, sizes, mask=ids < N_EXPERTS)
        tl.store(Base + sizes_at + padding, -1, mask=padding < sizes_stride)
        Offs, BlockOffs = Base + offs_at, Base + block_offs_at
        tl.store(Offs + ids, offs, mask=ids < N_EXPERTS)
        inside = (ids < N_EXPERTS)[None, :] & (level < N_SIZES)
        tl.store(BlockOffs + level * offs_stride + ids[None, :], block_offs, mask=inside)
        write_offsets(Offs, BlockOffs, offs_stride, N_EXPERTS, n_tokens * K, n_blocks, offs_stride - N_EXPERTS, 32)


def suits(choice: Choice) -> bool:
    """A size must fit 16 bits, and 32 tokens the registers."""
    n_tokens, padded = choice.n_tokens, choice.padded_experts
    return 0 < n_tokens < 2**16 and n_tokens**2 * padded <= 2**37 and padded <= 512 and choice.k <= 16


def plan(choice: Choice) -> Callable[..., None]:
    """The launches, as one function of the outputs and the tensors of `choose`."""
    n_words, padded, k = cdiv(choice.n_tokens, 32), choice.padded_experts, choice.k
    n_programs = cdiv(n_words, WORDS_PER_PROGRAM)
    numel = n_words * (padded + padded // 4) + n_programs * _ENTRY.value * padded
    mark = Launch(
        topk_bits_kernel, (n_words, 1), *choice.scalars, **choice.constants,
        follows=False, num_warps=min(max(32 * padded // LOGITS_PER_WARP, 4), 16),
    )  # fmt: skip
    place = Launch(
        place_bits_kernel, (n_programs, 1), choice.n_tokens,
        *layout_arguments(layout_for_rows(choice.n_experts, choice.n_tokens * k)),
        N_EXPERTS=choice.n_experts, E_PADDED=padded, K=k, LANES=32 * WORDS_PER_PROGRAM * power_of_two(k),
        WORDS=WORDS_PER_PROGRAM, ROWS=512 * PLACE_WARPS // padded, num_warps=PLACE_WARPS,
    )  # fmt: skip

    def run(
        base: Tensor, scatter: Tensor, gather: Tensor, row_of: Tensor, weights: Tensor, ids: Tensor, *inputs: Tensor
    ) -> None:
        scratch = base.new_empty(numel)
        mark(scratch, weights, ids, *inputs)
        place(base, scatter, gather, row_of, scratch, ids)

    return run
