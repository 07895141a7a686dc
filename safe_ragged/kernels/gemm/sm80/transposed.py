"""Gradients times packed matrices, summed over their outputs.

A word then lies across the sum. So each step decodes its outputs as `forward` does, and turns the weights through
shared memory. The ring of stages is as there.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ...formats import pair_decoder
from .operands import (
    allocate_words,
    chunk_layout,
    copy_async,
    decode,
    load_scales,
    quad_layout,
    row_chunks,
    row_pointers,
    scale_layout,
    word_chunks,
    word_pointers,
)
from .results import store, update_operands


@gluon.jit
def _copy(buffers, sources, rows, w, tile, stage, first, n_summed, n_ins, P: gl.constexpr):
    """Start the copies of the step from output `first` on. Past the last output or input they write zeros."""
    WORDS: gl.constexpr = chunk_layout(P.n * P.bits // 32, 4, P.warps)
    words = tile.column // 32 * P.bits + gl.arange(0, P.n * P.bits // 32, gl.SliceLayout(0, WORDS))
    outs = first + gl.arange(0, P.k, gl.SliceLayout(1, WORDS))
    exists = (outs < n_summed)[:, None] & (words < n_ins // 32 * P.bits)[None, :]
    Words = word_pointers(w, tile.expert, outs, word_chunks(w, outs, words), words)
    copy_async(buffers[0].index(stage), Words, exists)
    outs = gl.arange(0, P.k, gl.SliceLayout(0, chunk_layout(P.k, 8, P.warps)))[None, :]
    Rows, exists = row_pointers(rows, sources[0] + first // 8, outs), sources[1] & (outs < (n_summed - first) // 8 * 8)
    copy_async(buffers[1].index(stage), Rows, exists)
    async_copy.commit_group()


@gluon.jit
def _times(weights, factors, P: gl.constexpr):
    """`[outputs, inputs]` by a float32 for each output, rounded once."""
    LAYOUT: gl.constexpr = quad_layout(32, P.warps)
    factors = gl.convert_layout(factors, gl.SliceLayout(1, LAYOUT), True)
    return (gl.convert_layout(weights, LAYOUT, True).to(gl.float32) * factors[:, None]).to(weights.dtype)


@gluon.jit
def _swap_columns(tile):
    """Bits 4 and 6 of the 128 columns' index change places, so that a quad's threads write to different banks."""
    return tile.reshape([tile.shape[0], 2, 2, 2, 16]).permute([0, 3, 2, 1, 4]).reshape([tile.shape[0], 128])


@gluon.jit
def transposed_tile(Out, rows, w, update, tile, n_summed, n_ins, P: gl.constexpr):
    """The result has the matrices' `n_ins` columns. A tile's lie in one block of 8-bit weights."""
    DTYPE: gl.constexpr = rows.x.dtype.element_ty
    REST: gl.constexpr = pair_decoder(P.format).rest
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [P.warps, 1] if P.m < 64 else [P.warps // 2, 2], [16, 8])
    lines = gl.allocate_shared_memory(DTYPE, [P.stages, P.m, P.k], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    buffers = allocate_words(P.k, P.n, P), lines
    turned = gl.allocate_shared_memory(DTYPE, [P.k, P.n], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    sources = row_chunks(rows, tile, gl.arange(0, P.m, gl.SliceLayout(1, chunk_layout(P.k, 8, P.warps))))
    for ahead in gl.static_range(P.stages - 1):
        _copy(buffers, sources, rows, w, tile, ahead, ahead * P.k, n_summed, n_ins, P)

    lanes = gl.arange(0, P.k, gl.SliceLayout(1, scale_layout(P.block_in, P.warps)))
    coming = load_scales(w, tile.expert, lanes[:, None], lanes[:, None] < n_summed, tile.column, n_ins, P.n, P)
    total, stage, free = gl.full([P.n, P.m], 0, gl.float32, MMA), gl.to_tensor(0), gl.to_tensor(P.stages - 1)
    for first in range(0, n_summed, P.k):
        outs, next_outs = first + lanes, (first + P.k + lanes)[:, None]
        if REST is not None:
            factors = REST(w, tile.expert, outs, tile.column, outs < n_summed, P)
        async_copy.wait_group(P.stages - 2)
        _copy(buffers, sources, rows, w, tile, free, first + (P.stages - 1) * P.k, n_summed, n_ins, P)
        stored = coming
        coming = load_scales(w, tile.expert, next_outs, next_outs < n_summed, tile.column, n_ins, P.n, P)
        weights = decode(buffers[0].index(stage), stored, w, outs[:, None], DTYPE, 0, P)
        if REST is not None:
            weights = _times(weights, factors, P)
        turned.store(_swap_columns(weights))
        left = turned.permute([1, 0]).load(gl.DotOperandLayout(0, MMA, 2))
        total = mma_v2(left, lines.index(stage).permute([1, 0]).load(gl.DotOperandLayout(1, MMA, 2)), total)
        stage, free = gl.where(stage == P.stages - 1, 0, stage + 1), stage
    async_copy.wait_group(0)
    buffers[0]._keep_alive()  # until now a copy could land in what reuses the memory
    lines._keep_alive()

    if update is not None:
        ins = gl.arange(0, P.n, gl.SliceLayout(1, gl.DotOperandLayout(0, MMA, 2)))
        ins = gl.minimum(tile.column + (ins & 47) + (ins & 16) * 4 + (ins & 64) // 4, n_ins - 1)
        for first in range(0, P.rank, 16):
            left, right = update_operands(update, tile, ins, first, n_ins, MMA, P)
            total = mma_v2(left, right, total)
    store(Out, _swap_columns(total.permute([1, 0])), tile, tile.column, n_ins, n_ins, P)
