"""The consumer for 4-bit weights: they are decoded into registers, and are the left operand of the tensor cores.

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

from ....gates import activation
from ..pipeline import advance, store_box
from .decoders import decoder
from .staging import reorder
from .variant import add_biases, weight_rows
from .words import arrange, cut_blocks, word_layout


@gluon.jit
def _fill(tile, M: gl.constexpr):
    """Repeat the rows up to `M`. The store clips them."""
    if tile.shape[0] < M:
        return _fill(gl.join(tile, tile).permute([2, 0, 1]).reshape([2 * tile.shape[0], tile.shape[1]]), M)
    else:
        return tile


@gluon.jit
def consume(Out, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    """Multiply only as many rows as the tile needs: `M`, or half of that, down to `P.least_m`."""
    if P.least_m < M:
        if tile.height <= M // 2:
            at = consume(Out, buffer, pipeline, at, tile, operands, ME, P, M // 2)
        else:
            at = _multiply(Out, buffer, pipeline, at, tile, operands, ME, P, M)
    else:
        at = _multiply(Out, buffer, pipeline, at, tile, operands, ME, P, M)
    return at


@gluon.jit
def _load_scales(w, tile, rows, step, P: gl.constexpr):
    return [decoder(P.format).load_scales(w, tile.expert, rows[side], step, P) for side in (0, 1)]


@gluon.jit
def _store(Out, buffer, result, tile, column, P: gl.constexpr):
    result = reorder(result) if P.stages_result else result
    store_box(Out, buffer, _fill(result, P.m), tile.start, tile.height, 0, column)


@gluon.jit
def _multiply(Out, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    w, alpha, limit = operands.w, operands.alpha, operands.limit
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, M, 16])
    lanes = ME * P.box + gl.arange(0, P.box, gl.SliceLayout(1, gl.SliceLayout(2, word_layout())))
    rows = weight_rows(tile.column, lanes, 0, P), weight_rows(tile.column, lanes, 1, P)
    coming = _load_scales(w, tile, rows, 0, P)
    total = gl.zeros([2 * P.box, M], gl.float32, MMA)
    for step in range(P.steps):
        factors = [decoder(P.format).prepare_scales(coming[side], w, rows[side], P) for side in (0, 1)]
        coming = _load_scales(w, tile, rows, step + 1, P)
        mbarrier.wait(pipeline.full.index(at.stage), at.phase)
        boxes = [pipeline.weights.index((at.stage * P.boxes + ME) * 2 + side) for side in (0, 1)]
        words = [box.load(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])) for box in boxes]
        words = [cut_blocks(side.reshape([P.box, P.k // 32, 4])) for side in words]
        pending = total
        for part in gl.static_range(P.k // 64):  # each is decoded while the one before is multiplied
            sides = [arrange(decoder(P.format).decode(words[side], factors[side], part)) for side in (0, 1)]
            # Rows r and r + 8 of the operand lie in one thread, so that is where the two sides go.
            left = gl.join(sides[0], sides[1]).reshape([P.box // 8, 8, 64, 2]).permute([0, 3, 1, 2])
            left = gl.convert_layout(left.reshape([2 * P.box, 64]), gl.DotOperandLayout(0, MMA, 2), True)
            right = pipeline.rows.index(at.stage).slice(0, M).slice(64 * part, 64, dim=1).permute([1, 0])
            pending = warpgroup_mma(left, right, pending, is_async=True)
            if part > 0 and part < P.k // 64 - 1:  # frees the registers of the part before
                pending = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[pending]))
        total = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(pipeline.empty.index(at.stage))
        at = advance(pipeline, at)

    first, second = gl.split(total.reshape([P.box // 8, 2, 8, M]).permute([3, 0, 2, 1]).reshape([M, P.box, 2]))
    outputs = ME * P.box + gl.arange(0, P.box, gl.SliceLayout(0, first.type.layout))
    first, second = add_biases(first, second, w, tile, outputs, P)
    if P.pairing == "none":
        if P.gate is not None:
            first, second = [activation(side, side, alpha, limit, P.gate) for side in (first, second)]
        _store(Out, buffer, first, tile, tile.column + ME * P.box, P)
        _store(Out, buffer, second, tile, tile.column + P.side + ME * P.box, P)
    else:
        _store(Out, buffer, activation(first, second, alpha, limit, P.gate), tile, tile.column + ME * P.box, P)
    return at
