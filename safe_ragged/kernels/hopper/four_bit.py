"""The consumer for MXFP4 and int4: weights are decoded into registers, and are the left operand of the tensor cores.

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

from ..gemm.gates import activate
from .nibbles import cut_blocks, decode, load_scales, prepare_scales, word_layout
from .pipeline import add_biases, next_stage, store_tile, weight_rows
from .staging import reorder


@gluon.jit
def _fill(tile, M: gl.constexpr):
    """Repeat the rows up to `M`. The store clips them."""
    if tile.shape[0] < M:
        return _fill(gl.join(tile, tile).permute([2, 0, 1]).reshape([2 * tile.shape[0], tile.shape[1]]), M)
    else:
        return tile


@gluon.jit
def consume(Out, buffer, ring, stage, phase, place, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    """Multiply only as many rows as the block needs: `M`, or half of that, down to `P.least_m`."""
    if P.least_m < M:
        if place[2] <= M // 2:
            stage, phase = consume(Out, buffer, ring, stage, phase, place, operands, ME, P, M // 2)
        else:
            stage, phase = _multiply(Out, buffer, ring, stage, phase, place, operands, ME, P, M)
    else:
        stage, phase = _multiply(Out, buffer, ring, stage, phase, place, operands, ME, P, M)
    return stage, phase


@gluon.jit
def _multiply(Out, buffer, ring, stage, phase, place, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    x, weights, full, empty, _places = ring
    expert, start, height, n = place
    w, _, _, alpha, limit = operands
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, M, 16])
    lanes = ME * P.box + gl.arange(0, P.box, gl.SliceLayout(1, gl.SliceLayout(2, word_layout())))
    rows = weight_rows(n, lanes, 0, P), weight_rows(n, lanes, 1, P)
    coming = load_scales(w, expert, rows[0], 0, P), load_scales(w, expert, rows[1], 0, P)
    total = gl.zeros([2 * P.box, M], gl.float32, MMA)
    for step in range(P.steps):
        factors = [prepare_scales(coming[side], rows[side], w.zero_points is not None, P) for side in (0, 1)]
        coming = load_scales(w, expert, rows[0], step + 1, P), load_scales(w, expert, rows[1], step + 1, P)
        mbarrier.wait(full.index(stage), phase)
        boxes = [weights.index((stage * P.boxes + ME) * 2 + side) for side in (0, 1)]
        words = [box.load(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])) for box in boxes]
        words = [cut_blocks(side.reshape([P.box, P.k // 32, 4])) for side in words]
        pending = total
        for part in gl.static_range(P.k // 64):  # each is decoded while the one before is multiplied
            sides = [decode(words[side], factors[side], part, P) for side in (0, 1)]
            # Rows r and r + 8 of the operand lie in one thread, so that is where the two sides go.
            left = gl.join(sides[0], sides[1]).reshape([P.box // 8, 8, 64, 2]).permute([0, 3, 1, 2])
            left = gl.convert_layout(left.reshape([2 * P.box, 64]), gl.DotOperandLayout(0, MMA, 2), True)
            right = x.index(stage).slice(0, M).slice(64 * part, 64, dim=1).permute([1, 0])
            pending = warpgroup_mma(left, right, pending, is_async=True)
            if part > 0 and part < P.k // 64 - 1:  # frees the registers of the part before
                pending = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[pending]))
        total = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(empty.index(stage))
        stage, phase = next_stage(stage, phase, P)

    first, second = gl.split(total.reshape([P.box // 8, 2, 8, M]).permute([3, 0, 2, 1]).reshape([M, P.box, 2]))
    outputs = ME * P.box + gl.arange(0, P.box, gl.SliceLayout(0, first.type.layout))
    first, second = add_biases(first, second, w, expert, n, outputs, P)
    if P.gate is None:
        store_tile(Out, buffer, _fill(first, P.m), start, height, 0, n + ME * P.box)
        store_tile(Out, buffer, _fill(second, P.m), start, height, 0, n + P.side + ME * P.box)
    else:
        hidden = reorder(activate(first, second, alpha, limit, P.gate))
        store_tile(Out, buffer, _fill(hidden, P.m), start, height, 0, n + ME * P.box)
    return stage, phase
