"""Where a tile's operands lie in global memory, and how its codes become weights in registers.

Codes are read as 32-bit words. Each thread of a quad decodes 32 consecutive inputs of an output, so it needs one scale
for them, or two, and loads those straight into registers, one step ahead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ...formats import pair_decoder
from ...formats.pairs import permute
from ...stacks import start_of

# Triton 3.8 renamed it.
copy_async = getattr(async_copy, "async_load", None) or vars(async_copy)["async_copy_global_to_shared"]


@gluon.constexpr_function
def chunk_layout(width, chunk, warps):
    """For a copy of `[rows, width]` in which a thread has `chunk` elements, and a warp whole rows."""
    across = min(width // chunk, 32)
    return gl.BlockedLayout([1, chunk], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def quad_layout(each, warps):
    """Of `[outputs, anything along the inputs]`, of which 32 inputs have `each`."""
    return gl.BlockedLayout([1, each], [8, 4], [warps, 1], [1, 0])


@gluon.jit
def allocate_words(OUTS: gl.constexpr, INS: gl.constexpr, P: gl.constexpr):
    """Two quads read their words at once, and the swizzle puts those in different banks."""
    WIDTH: gl.constexpr = INS * P.bits // 32
    SWIZZLE: gl.constexpr = gl.SwizzledSharedLayout(16 if P.bits == 4 else 4, 1, 2 if WIDTH > 16 else 1, [1, 0])
    return gl.allocate_shared_memory(gl.uint32, [P.stages, OUTS, WIDTH], SWIZZLE)


@gluon.constexpr_function
def _in_a_chunk(pointer):
    return 128 // pointer.element_ty.primitive_bitwidth


@gluon.jit
def word_chunks(w, outs, words):
    """For `[outs, words]`, the chunk of 16 bytes within an expert. As pointers they would take twice the registers."""
    stride = w.matrices.n_stride // _in_a_chunk(w.matrices.start.dtype)
    return (outs * stride).to(gl.uint32)[:, None] + (words // 4).to(gl.uint32)[None, :]


@gluon.jit
def word_pointers(w, expert, outs, chunks, words):
    """Strides are counted in whole chunks, so that the compiler sees their alignment."""
    Start = start_of(w.matrices, outs[:, None]).to(gl.pointer_type(gl.uint32), bitcast=True)
    Start += expert.to(gl.int64) * (w.matrices.expert_stride // _in_a_chunk(w.matrices.start.dtype)) * 4
    return gl.multiple_of(Start + chunks.to(gl.int64) * 4, [16, 16]) + (words % 4)[None, :]


@gluon.jit
def row_chunks(rows, tile, lanes):
    """The first chunk of these rows of the tile, and which of them exist. Both are `[lanes, 1]`."""
    sources, exists = rows.first + lanes[:, None], lanes[:, None] < tile.height
    if rows.gather is not None:
        sources = gl.load(rows.gather + sources, mask=exists, other=-1)
    return (sources * (rows.stride // 8)).to(gl.uint32), exists & (sources >= 0) & (sources < rows.count)


@gluon.jit
def row_pointers(rows, chunks, columns):
    return rows.x + (chunks + (columns // 8).to(gl.uint32)).to(gl.int64) * 8 + columns % 8


@gluon.constexpr_function
def scale_layout(block_in, warps):
    return quad_layout(2 if block_in == 16 else 1, warps)


@gluon.jit
def _load(stack, expert, blocks, rows, mask):
    """As `load_stack`, with 32-bit offsets within an expert."""
    offsets = (rows * stack.n_stride).to(gl.uint32) + (blocks * stack.k_stride).to(gl.uint32)
    Start = start_of(stack, rows) + expert.to(gl.int64) * stack.expert_stride
    return gl.load(Start + offsets.to(gl.int64), mask=mask, other=0)


@gluon.jit
def load_scales(w, expert, outs, is_out, first, n_ins, INS: gl.constexpr, P: gl.constexpr):
    """The scales and zero points of `INS` inputs from `first` on, as stored. They are 0 where there is no weight."""
    RUN: gl.constexpr = 16 if P.block_in == 16 else 32
    ins = gl.arange(0, INS // RUN, gl.SliceLayout(0, scale_layout(P.block_in, P.warps)))[None, :] * RUN
    exists = is_out & (ins < n_ins - first)
    blocks = (first + ins).to(gl.uint32) // P.block_in
    scales = _load(w.scales, expert, blocks, outs // P.block_out, exists)
    zeros = scales  # a loop cannot carry None
    if w.zero_points is not None:
        zeros = _load(w.zero_points, expert, blocks, outs // 8 if P.bits == 4 else outs, exists)
    return scales, zeros


@gluon.jit
def _side_by_side(left, right):
    return gl.join(left, right).reshape([left.shape[0], 2 * left.shape[1]])


@gluon.jit
def _for_each_word(factor, WORDS: gl.constexpr, P: gl.constexpr):
    if factor.shape[1] < WORDS:
        return _for_each_word(_side_by_side(factor, factor), WORDS, P)
    else:
        return gl.convert_layout(factor, quad_layout(P.bits, P.warps), True)


@gluon.jit
def decode(buffer, stored, w, outs, DTYPE: gl.constexpr, ROOM: gl.constexpr, P: gl.constexpr):
    """From words in shared memory and their `load_scales` to `[outputs, inputs]`, without the decoder's `rest`."""
    words = buffer.load(quad_layout(P.bits, P.warps))
    factors = pair_decoder(P.format).factors(stored[0], None if w.zero_points is None else stored[1], outs, DTYPE, ROOM)
    if len(factors) > 1 and w.zero_points is None:
        # Of a constant pair, ptxas would keep 16 bits in the register of a scale that is still being loaded, and wait.
        factors = (factors[0], permute(factors[0], factors[1], 0x5454)) + factors[2:]  # noqa: RUF005
    factors = [_for_each_word(factor, words.shape[1], P) for factor in factors]
    PAIR: gl.constexpr = pair_decoder(P.format).pair
    pairs = PAIR(words, factors, 0, False, DTYPE, ROOM)
    pairs = _side_by_side(pairs, PAIR(words, factors, 8 // P.bits, False, DTYPE, ROOM))
    if P.bits == 4:
        odd = _side_by_side(PAIR(words, factors, 1, False, DTYPE, ROOM), PAIR(words, factors, 3, False, DTYPE, ROOM))
        pairs = _side_by_side(pairs, odd)
    return _side_by_side(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)).to(DTYPE, bitcast=True)
