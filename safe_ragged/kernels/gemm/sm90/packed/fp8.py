"""The consumer for FP8 weights times FP8 rows. Each consumer has 64 rows, and both sides.

The tensor cores keep few bits of such a sum. So a step is 128 inputs, whose product is scaled and added in float32,
while the other consumer has the tensor cores. A side has one scale in each step, or else a scale for each output.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ....formats.codes import scale_value
from ....rounding import scale_for_e4m3
from ..pipeline import advance, skip, store_box
from .epilogue import activate, add_update, rounded, update_columns, update_lanes, update_rows
from .gatherer import await_stage
from .variant import row_pointers, weight_rows


@gluon.jit
def _store(outputs, buffer, result, tile, column, ME: gl.constexpr, P: gl.constexpr):
    if outputs.scales is not None:
        gl.static_assert(P.box == 128, "a side must be one block of the next product's rows")
        result, scales = scale_for_e4m3(rounded(result, P), P.power_of_two)
        scales = gl.convert_layout(scales.reshape([64]), gl.SliceLayout(1, result.type.layout), True)
        lanes = 64 * ME + gl.arange(0, 64, scales.type.layout)
        Scales = outputs.scales + (tile.start + lanes).to(gl.int64) * (P.n_out // 128) + column // 128
        gl.store(Scales, scales, mask=(lanes < tile.height) & (column < P.n_out))
    store_box(outputs.rows, buffer, result, tile.start, tile.height, 64 * ME, column)


@gluon.jit
def _side_scales(w, tile, lanes, P: gl.constexpr):
    return [row_pointers(w.scales, tile.expert, weight_rows(tile.column, lanes, i, P) // P.block_out) for i in (0, 1)]


@gluon.jit
def _multiply(outputs, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr):
    w, n = operands.w, tile.column
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, P.box, 32])
    BY_OUTPUT: gl.constexpr = P.block_in >= P.n_in
    lanes = 64 * ME + gl.arange(0, 64, gl.SliceLayout(1, MMA))
    RowScales = operands.row_scales + (tile.start + gl.minimum(lanes, tile.height - 1)).to(gl.int64) * P.row_scales
    # A thread cannot hold all its outputs' scales or biases during the sum, so it fetches one, to be shared later.
    outs = gl.arange(0, P.box, gl.BlockedLayout([1], [32], [4], [0]))
    Scales = _side_scales(w, tile, outs if BY_OUTPUT else 0, P)
    if w.bias is not None:
        biases = [gl.load(row_pointers(w.bias, tile.expert, weight_rows(n, outs, i, P))) for i in (0, 1)]
    row_scales, first_scale, second_scale = gl.load(RowScales), gl.load(Scales[0]), gl.load(Scales[1])
    first, second = gl.zeros([64, P.box], gl.float32, MMA), gl.zeros([64, P.box], gl.float32, MMA)
    part = gl.zeros([64, P.box], gl.float32, MMA)
    for step in range(P.steps):
        await_stage(pipeline, at, P)
        left = pipeline.rows.index(at.stage).slice(64 * ME, 64)
        right = pipeline.weights.index(2 * at.stage).permute([1, 0])
        pending = warpgroup_mma(left, right, part, use_acc=False, is_async=True)
        of_first, of_second = 1.0, 1.0
        if not BY_OUTPUT:
            ahead = gl.minimum(step + 1, P.steps - 1)
            of_first, of_second = [(row_scales * scale_value(its))[:, None] for its in (first_scale, second_scale)]
            if P.row_scales > 1:
                row_scales = gl.load(RowScales + ahead)
            first_scale, second_scale = gl.load(Scales[0] + ahead), gl.load(Scales[1] + ahead)
        part = warpgroup_mma_wait(0, deps=[pending])
        # Without this wait the compiler moves the sum past the next product, and runs out of registers.
        first = warpgroup_mma_wait(0, deps=[first + part * of_first])
        right = pipeline.weights.index(2 * at.stage + 1).permute([1, 0])
        part = warpgroup_mma_wait(0, deps=[warpgroup_mma(left, right, part, use_acc=False, is_async=True)])
        mbarrier.arrive(pipeline.empty.index(at.stage))
        second = warpgroup_mma_wait(0, deps=[second + part * of_second])
        at = advance(pipeline, at)

    if BY_OUTPUT:  # as one factor, since either of the two alone could take the sums out of range
        gl.static_assert(P.row_scales == 1)
        first *= row_scales[:, None] * gl.convert_layout(scale_value(first_scale), gl.SliceLayout(0, MMA))[None, :]
        second *= row_scales[:, None] * gl.convert_layout(scale_value(second_scale), gl.SliceLayout(0, MMA))[None, :]
    if operands.update is not None:
        down, across = update_lanes(64, P.box)
        rows = update_rows(operands.update, tile, 64 * ME + down, P)
        columns = [update_columns(operands.update, tile, weight_rows(n, across, side, P), P) for side in (0, 1)]
        first, second = add_update(first, buffer, rows, columns[0], P), add_update(second, buffer, rows, columns[1], P)
    if w.bias is not None:
        first += gl.convert_layout(biases[0].to(gl.float32), gl.SliceLayout(0, MMA))[None, :]
        second += gl.convert_layout(biases[1].to(gl.float32), gl.SliceLayout(0, MMA))[None, :]
    if outputs.saved_left is not None:
        column = 2 * n if P.pairing == "adjacent" else n
        store_box(outputs.saved_left, buffer, first, tile.start, tile.height, 64 * ME, column)
        column += 0 if P.pairing == "halves" else P.box
        store_box(outputs.saved_right, buffer, second, tile.start, tile.height, 64 * ME, column)
    if P.pairing == "none":
        if P.gate is not None:
            first, second = [activate(side, side, operands, P) for side in (first, second)]
        _store(outputs, buffer, first, tile, n, ME, P)
        _store(outputs, buffer, second, tile, n + P.box, ME, P)
    elif P.pairing == "adjacent":
        gating, linear = gl.split(gl.join(first, second).permute([0, 2, 1]).reshape([64, P.box, 2]))
        _store(outputs, buffer, activate(gating, linear, operands, P), tile, n, ME, P)
    else:
        _store(outputs, buffer, activate(first, second, operands, P), tile, n, ME, P)
    return at


@gluon.jit
def multiply(outputs, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    if tile.height <= 64 * ME:
        at = skip(pipeline, at, P.steps)
    else:
        at = _multiply(outputs, buffer, pipeline, at, tile, operands, ME, P)
    return at
