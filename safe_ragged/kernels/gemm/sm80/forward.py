"""Rows times packed matrices. The weights are decoded into registers, and are the left operand of the tensor cores.

So a tile can have as few as 8 rows, and each warp decodes outputs of its own. All warps copy and all multiply: shared
memory has a ring of stages, each with one step's words and rows. Triton puts a barrier after each wait for a copy,
which also frees the stage that was read in the step before.

A tile's outputs have two sides: the gate's and the linear half's, or else just two runs of outputs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ...formats import pair_decoder
from ...formats.pairs import room_for
from ...gates import activation
from ...stacks import column_pointers
from ..weights import load_bias
from .operands import (
    allocate_words,
    chunk_layout,
    copy_async,
    decode,
    load_scales,
    row_chunks,
    row_pointers,
    scale_layout,
    word_chunks,
    word_pointers,
)
from .results import store, update_operands


@gluon.jit
def _outputs(tile, lanes, n_out, P: gl.constexpr):
    """The matrix's outputs that the tile holds, one side after the other. They are clamped to exist."""
    if P.pairing == "none":
        return gl.minimum(tile.column + lanes, n_out - 1)
    else:
        columns, sides = gl.minimum(tile.column + lanes % (P.n // 2), n_out - 1), lanes // (P.n // 2)
        return columns + sides * n_out if P.pairing == "halves" else 2 * columns + sides


@gluon.jit
def _summed_outputs(tile, n_out, LAYOUT: gl.constexpr, P: gl.constexpr):
    """In the order of the accumulator, whose rows `r` and `r + 8` lie in one thread, and hold the two sides."""
    lanes = gl.arange(0, P.n, gl.SliceLayout(1, LAYOUT))
    return _outputs(tile, lanes // 8 % 2 * (P.n // 2) + lanes // 16 * 8 + lanes % 8, n_out, P)


@gluon.jit
def _sources(rows, w, tile, n_out, P: gl.constexpr):
    """In shared memory the rows are `[k / 128, m, 2]` lines of 64 inputs, which a swizzle spreads over the banks."""
    WORDS: gl.constexpr = chunk_layout(P.k * P.bits // 32, 4, P.warps)
    words = gl.arange(0, P.k * P.bits // 32, gl.SliceLayout(0, WORDS))
    outs = _outputs(tile, gl.arange(0, P.n, gl.SliceLayout(1, WORDS)), n_out, P)
    LINES: gl.constexpr = chunk_layout(64, 8, P.warps)
    lines = gl.arange(0, P.m * P.k // 64, gl.SliceLayout(1, LINES))
    ins = (lines // (2 * P.m) * 128 + lines % 2 * 64)[:, None] + gl.arange(0, 64, gl.SliceLayout(0, LINES))[None, :]
    its_rows, is_row = row_chunks(rows, tile, lines // 2 % P.m)
    return outs, word_chunks(w, outs, words), words, ins, its_rows, is_row


@gluon.jit
def _copy(buffers, sources, rows, w, tile, stage, first, n_in, P: gl.constexpr):
    """Start the copies of the step from input `first` on. Past the last input they write zeros."""
    outs, chunks, words, ins, its_rows, is_row = sources
    Words = word_pointers(w, tile.expert, outs, chunks + first // 32 * (P.bits // 4), words)
    is_word = (words < (n_in - first) // 32 * P.bits)[None, :]
    copy_async(buffers[0].index(stage), Words, is_word)
    Rows = row_pointers(rows, its_rows + first // 8, ins)
    copy_async(buffers[1].index(stage), Rows, is_row & (ins < n_in - first))
    async_copy.commit_group()


@gluon.jit
def _multiply(weights, lines, total, MMA: gl.constexpr, P: gl.constexpr):
    """A thread has 16 consecutive pairs of inputs, and the tensor cores take a quad's pairs in turn.

    The order of a sum is free, so both operands are only renamed, and nothing moves.
    """
    left = weights.reshape([2, P.n // 16, 8, P.k // 128, 4, 16, 2]).permute([1, 0, 2, 3, 5, 4, 6])
    left = gl.convert_layout(left.reshape([P.n, P.k]), gl.DotOperandLayout(0, MMA, 2), True)
    right = lines.load(gl.SliceLayout(0, gl.BlockedLayout([1, 1, 32], [1, 16, 2], [P.warps, 1, 1], [2, 1, 0])))
    right = right.reshape([P.k // 128, P.m, 4, 16, 2]).permute([0, 3, 2, 4, 1])
    return mma_v2(left, gl.convert_layout(right.reshape([P.k, P.m]), gl.DotOperandLayout(1, MMA, 2), True), total)


@gluon.jit
def _product(rows, w, tile, n_in, n_out, MMA: gl.constexpr, P: gl.constexpr):
    """`[n, m]` in float32, for the `_summed_outputs`."""
    DTYPE: gl.constexpr = rows.x.dtype.element_ty
    REST: gl.constexpr = pair_decoder(P.format).rest
    lines = gl.allocate_shared_memory(DTYPE, [P.stages, P.m * P.k // 64, 64], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    buffers, sources = (allocate_words(P.n, P.k, P), lines), _sources(rows, w, tile, n_out, P)
    for ahead in gl.static_range(P.stages - 1):
        _copy(buffers, sources, rows, w, tile, ahead, ahead * P.k, n_in, P)

    outs = _outputs(tile, gl.arange(0, P.n, gl.SliceLayout(1, scale_layout(P.block_in, P.warps))), n_out, P)[:, None]
    summed, zero = _summed_outputs(tile, n_out, MMA, P), gl.to_tensor(0)
    coming = load_scales(w, tile.expert, outs, True, zero, n_in, P.k, P)
    total, stage, free = gl.full([P.n, P.m], 0, gl.float32, MMA), gl.to_tensor(0), gl.to_tensor(P.stages - 1)
    for first in range(0, n_in, P.k):
        async_copy.wait_group(P.stages - 2)
        _copy(buffers, sources, rows, w, tile, free, first + (P.stages - 1) * P.k, n_in, P)
        stored, coming = coming, load_scales(w, tile.expert, outs, True, first + P.k, n_in, P.k, P)
        if P.bits == 8:  # a step lies in one block, whose scale multiplies its sum
            scales = REST(w, tile.expert, summed, first, first < n_in, P)
        weights = decode(buffers[0].index(stage), stored, w, outs, DTYPE, room_for(DTYPE), P)
        if P.bits == 8:
            sums = _multiply(weights, lines.index(stage), gl.full([P.n, P.m], 0, gl.float32, MMA), MMA, P)
            total += sums * scales[:, None]
        else:
            total = _multiply(weights, lines.index(stage), total, MMA, P)
        stage, free = gl.where(stage == P.stages - 1, 0, stage + 1), stage
    async_copy.wait_group(0)
    buffers[0]._keep_alive()  # until now a copy could land in what reuses the memory
    lines._keep_alive()
    if P.bits == 4 and REST is not None:
        total *= REST(w, tile.expert, summed, zero, n_in > 0, P)[:, None]
    return total if REST is None else total * 2.0 ** room_for(DTYPE)


@gluon.jit
def forward_tile(Out, Pre, rows, w, update, tile, n_in, n_out, alpha, limit, P: gl.constexpr):
    """`n_out` is the width of `Out`. With pairs, `w` and `Pre` have twice that, and a tile has `n // 2` outputs."""
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [P.warps, 1], [16, 8])
    SIDE: gl.constexpr = P.n // 2
    width = n_out if P.pairing == "none" else 2 * n_out
    total = _product(rows, w, tile, n_in, n_out, MMA, P)
    if update is not None:
        outs = _summed_outputs(tile, n_out, gl.DotOperandLayout(0, MMA, 2), P)
        for first in range(0, P.rank, 16):
            left, right = update_operands(update, tile, outs, first, width, MMA, P)
            total = mma_v2(left, right, total)
    summed = _summed_outputs(tile, n_out, MMA, P).to(gl.int64)
    if w.bias is not None:
        total += load_bias(w, tile.expert, summed, n_in > 0)[:, None]
    if w.addends is not None:  # the tile's one row is a slot
        total += gl.load(column_pointers(w.addends, tile.start, summed))[:, None]

    left, right = gl.split(total.reshape([SIDE // 8, 2, 8, P.m]).permute([3, 0, 2, 1]).reshape([P.m, SIDE, 2]))
    if P.pairing == "none":
        left = gl.join(left, right).permute([0, 2, 1]).reshape([P.m, P.n])
    if Pre is not None:
        if P.pairing == "none":
            store(Pre, left, tile, tile.column, width, width, P)
        elif P.pairing == "halves":
            store(Pre, left, tile, tile.column, n_out, width, P)
            store(Pre, right, tile, n_out + tile.column, width, width, P)
        else:
            store(Pre, gl.join(left, right).reshape([P.m, P.n]), tile, 2 * tile.column, width, width, P)
    if P.gate is not None:
        left = activation(left, left if P.pairing == "none" else right, alpha, limit, P.gate)
    store(Out, left, tile, tile.column, n_out, n_out, P)
