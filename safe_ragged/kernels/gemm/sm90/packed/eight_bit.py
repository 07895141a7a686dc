"""The consumer for FP8 weights times FP8 rows, in blocks of 128. Each consumer has 64 rows, and both sides.

A step is one block. Its product is scaled and added in float32, while the other consumer has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ....formats.codes import scale_value
from ....gates import activation
from ....rounding import scale_for_e4m3
from ..pipeline import advance, skip, store_box
from .variant import add_biases, row_pointers, weight_rows


@gluon.jit
def _store(Out, buffer, result, tile, rows, is_row, column, operands, ME: gl.constexpr, P: gl.constexpr):
    if P.stages_result:
        gl.static_assert(P.box == 128, "a side must be one block of the next product's rows")
        result, scales = scale_for_e4m3(result.to(gl.float16 if P.is_float16 else gl.bfloat16), P.power_of_two)
        scales = gl.convert_layout(scales.reshape([64]), rows.type.layout, True)
        gl.store(operands.out_scales + rows * (P.n_out // 128) + column // 128, scales, mask=is_row)
    store_box(Out, buffer, result, tile.start, tile.height, 64 * ME, column)


@gluon.jit
def consume(Out, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr):
    w, alpha, limit, n = operands.w, operands.alpha, operands.limit, tile.column
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, P.box, 32])
    if tile.height <= 64 * ME:
        at = skip(pipeline, at, P.steps)
    else:
        lanes = 64 * ME + gl.arange(0, 64, gl.SliceLayout(1, MMA))
        rows = (tile.start + gl.minimum(lanes, tile.height - 1)).to(gl.int64)
        RowScales = operands.row_scales + rows * P.steps
        Scales = [row_pointers(w.scales, tile.expert, weight_rows(n, 0, side, P) // 128) for side in (0, 1)]
        row_scales, first_scale, second_scale = gl.load(RowScales), gl.load(Scales[0]), gl.load(Scales[1])
        first, second = gl.zeros([64, P.box], gl.float32, MMA), gl.zeros([64, P.box], gl.float32, MMA)
        part = gl.zeros([64, P.box], gl.float32, MMA)
        for step in range(P.steps):
            mbarrier.wait(pipeline.full.index(at.stage), at.phase)
            left = pipeline.rows.index(at.stage).slice(64 * ME, 64)
            right = pipeline.weights.index(2 * at.stage).permute([1, 0])
            pending = warpgroup_mma(left, right, part, use_acc=False, is_async=True)
            of_first, of_second = row_scales * scale_value(first_scale), row_scales * scale_value(second_scale)
            ahead = gl.minimum(step + 1, P.steps - 1)
            row_scales = gl.load(RowScales + ahead)
            first_scale, second_scale = gl.load(Scales[0] + ahead), gl.load(Scales[1] + ahead)
            part = warpgroup_mma_wait(0, deps=[pending])
            # Without this wait the compiler moves the sum past the next product, and runs out of registers.
            first = warpgroup_mma_wait(0, deps=[first + part * of_first[:, None]])
            right = pipeline.weights.index(2 * at.stage + 1).permute([1, 0])
            part = warpgroup_mma_wait(0, deps=[warpgroup_mma(left, right, part, use_acc=False, is_async=True)])
            mbarrier.arrive(pipeline.empty.index(at.stage))
            second = warpgroup_mma_wait(0, deps=[second + part * of_second[:, None]])
            at = advance(pipeline, at)

        first, second = add_biases(first, second, w, tile, gl.arange(0, P.box, gl.SliceLayout(0, MMA)), P)
        is_row = lanes < tile.height
        if P.pairing == "none":
            if P.gate is not None:
                first, second = [activation(side, side, alpha, limit, P.gate) for side in (first, second)]
            _store(Out, buffer, first, tile, rows, is_row, n, operands, ME, P)
            _store(Out, buffer, second, tile, rows, is_row & (n + P.box < P.n_out), n + P.box, operands, ME, P)
        else:
            _store(Out, buffer, activation(first, second, alpha, limit, P.gate), tile, rows, is_row, n, operands, ME, P)
    return at
