"""The consumer for rows in 16 bits: weights are decoded into registers, and are the left operand of the tensor cores.

So a tile's row count can be as low as 8, and each consumer has outputs of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from ..pipeline import advance, reinterpret, store_box
from .epilogue import (
    activate,
    add_biases,
    add_update,
    cut_rows,
    fill_rows,
    sum_layout,
    update_columns,
    update_lanes,
    update_rows,
)
from .formats import codes, decoder
from .gatherer import await_stage
from .staging import reorder
from .variant import weight_rows
from .words import arrange, cut_blocks, word_layout


@gluon.jit
def side_rows(tile, ME: gl.constexpr, P: gl.constexpr):
    """For each side, the outputs whose words the consumer reads."""
    lanes = ME * P.box + gl.arange(0, P.box, gl.SliceLayout(1, gl.SliceLayout(2, word_layout())))
    return weight_rows(tile.column, lanes, 0, P), weight_rows(tile.column, lanes, 1, P)


@gluon.jit
def _load_words(pipeline, at, ME: gl.constexpr, P: gl.constexpr):
    """For each side, a tuple with a word from each chunk."""
    boxes = [pipeline.weights.index((at.stage * P.boxes + ME) * 2 + side) for side in (0, 1)]
    words = [box.load(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])) for box in boxes]
    return [cut_blocks(side.reshape([P.box, P.k * P.bits // 128, 4])) for side in words]


@gluon.jit
def join_sides(first, second, P: gl.constexpr):
    """The two sides, `[outputs, n]`, as the rows of the left operand."""
    both = gl.join(first, second).reshape([P.box // 8, 8, first.shape[1], 2])
    return both.permute([0, 3, 1, 2]).reshape([2 * P.box, first.shape[1]])


@gluon.jit
def _load_scales(w, tile, rows, step, P: gl.constexpr):
    return [decoder(P.decoder).load_scales(w, tile.expert, rows[side], step, codes(P.format), P) for side in (0, 1)]


@gluon.jit
def _operand_rows(tile, lanes, ME: gl.constexpr, P: gl.constexpr):
    """The outputs in these rows of the left operand. Rows r and r + 8 lie in one thread, so there the two sides go."""
    return weight_rows(tile.column, ME * P.box + lanes // 16 * 8 + lanes % 8, lanes // 8 % 2, P)


@gluon.jit
def _store(Out, buffer, result, tile, column, P: gl.constexpr):
    store_box(Out, buffer, fill_rows(result, P.m), tile.start, tile.height, 0, column)


@gluon.jit
def _store_result(outputs, buffer, result, tile, column, P: gl.constexpr):
    _store(outputs.rows, buffer, reorder(result, P.next_bits, 16), tile, column, P)


@gluon.jit
def _save(outputs, buffer, first, second, tile, column, P: gl.constexpr):
    Left = outputs.saved_left
    if P.pairing == "interleaved":  # twice as wide as the buffer, so it takes half the rows at a time
        both = cut_rows(fill_rows(gl.join(first, second).reshape([first.shape[0], 2 * P.box]), P.m), P.m // 2)
        wide = reinterpret(buffer, Left.dtype, Left.block_type.shape, Left.layout)
        for i in gl.static_range(2 if first.shape[0] == P.m else 1):
            store_box(Left, wide, both[i], tile.start, tile.height, i * (P.m // 2), 2 * column)
    else:
        _store(Left, buffer, first, tile, column, P)
        _store(outputs.saved_right, buffer, second, tile, column + (P.side if P.pairing == "none" else 0), P)


@gluon.jit
def multiply(outputs, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    MMA: gl.constexpr = sum_layout(M)
    w, rows = operands.w, side_rows(tile, ME, P)
    coming = _load_scales(w, tile, rows, 0, P)
    total = gl.zeros([2 * P.box, M], gl.float32, MMA)
    for step in range(P.steps):
        if P.gathers:
            await_stage(pipeline, at, P)
        factors = [decoder(P.decoder).prepare_scales(coming[i], w, rows[i], codes(P.format), P) for i in (0, 1)]
        coming = _load_scales(w, tile, rows, step + 1, P)
        if not P.gathers:
            await_stage(pipeline, at, P)
        words, pending = _load_words(pipeline, at, ME, P), total
        for part in gl.static_range(P.k // 64):  # each is decoded while the one before is multiplied
            sides = [arrange(decoder(P.decoder).decode(words[i], factors[i], part, codes(P.format), P)) for i in (0, 1)]
            left = gl.convert_layout(join_sides(sides[0], sides[1], P), gl.DotOperandLayout(0, MMA, 2), True)
            right = pipeline.rows.index(at.stage).slice(0, M).slice(64 * part, 64, dim=1).permute([1, 0])
            pending = warpgroup_mma(left, right, pending, is_async=True)
            if part > 0 and part < P.k // 64 - 1:  # frees the registers of the part before
                pending = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[pending]))
            if part == 0 and P.gathers and w.zero_points is not None:  # with those, two parts' weights would spill
                pending = warpgroup_mma_init(warpgroup_mma_wait(0, deps=[pending]))
        total = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(pipeline.empty.index(at.stage))
        at = advance(pipeline, at)

    summed = _operand_rows(tile, gl.arange(0, 2 * P.box, gl.SliceLayout(1, MMA)), ME, P)
    finish_tile(outputs, buffer, decoder(P.decoder).finish(total, w, tile.expert, summed, P), tile, operands, ME, P)
    return at


@gluon.jit
def finish_tile(outputs, buffer, total, tile, operands, ME: gl.constexpr, P: gl.constexpr):
    """From the sums, with the rows of the left operand, to all that is stored."""
    M: gl.constexpr = total.shape[1]
    w = operands.w
    if operands.update is not None:
        down, across = update_lanes(2 * P.box, M)
        columns = update_columns(operands.update, tile, _operand_rows(tile, down, ME, P), P)
        total = add_update(total, buffer, columns, update_rows(operands.update, tile, across, P), P)
    first, second = gl.split(total.reshape([P.box // 8, 2, 8, M]).permute([3, 0, 2, 1]).reshape([M, P.box, 2]))
    column, lanes = tile.column + ME * P.box, ME * P.box + gl.arange(0, P.box, gl.SliceLayout(0, first.type.layout))
    first, second = add_biases(first, second, w, tile, lanes, P)
    if outputs.saved_left is not None:
        _save(outputs, buffer, first, second, tile, column, P)
    if P.pairing == "none":
        if P.gate is not None:
            first, second = [activate(side, side, operands, P) for side in (first, second)]
        _store_result(outputs, buffer, first, tile, column, P)
        _store_result(outputs, buffer, second, tile, column + P.side, P)
    else:
        _store_result(outputs, buffer, activate(first, second, operands, P), tile, column, P)
