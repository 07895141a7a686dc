"""The consumer for FP8 weights times FP8 rows, in blocks of 128. Each consumer has 64 rows, and both sides.

A step is one block. Its product is scaled and added in float32, while the other consumer has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ..formats.codes import scale_value
from ..gemm.gates import activate
from ..gemm.rounding import scale_for_e4m3
from .pipeline import add_biases, next_stage, row_pointers, skip, store_tile, weight_rows


@gluon.jit
def consume(Out, buffer, ring, stage, phase, place, operands, ME: gl.constexpr, P: gl.constexpr):
    x, weights, full, empty, _ = ring
    expert, start, height, n = place
    w, XScales, OutScales, alpha, limit = operands
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, P.box, 32])
    if height <= 64 * ME:
        stage, phase = skip(ring, stage, phase, P.steps, P)
    else:
        lanes = 64 * ME + gl.arange(0, 64, gl.SliceLayout(1, MMA))
        rows = (start + gl.minimum(lanes, height - 1)).to(gl.int64)
        RowScales = XScales + rows * P.steps
        Scales = [row_pointers(w.scales, expert, weight_rows(n, 0, side, P) // 128) for side in (0, 1)]
        coming = gl.load(RowScales), gl.load(Scales[0]), gl.load(Scales[1])
        first, second = gl.zeros([64, P.box], gl.float32, MMA), gl.zeros([64, P.box], gl.float32, MMA)
        part = gl.zeros([64, P.box], gl.float32, MMA)
        for step in range(P.steps):
            mbarrier.wait(full.index(stage), phase)
            left = x.index(stage).slice(64 * ME, 64)
            pending = warpgroup_mma(left, weights.index(2 * stage).permute([1, 0]), part, use_acc=False, is_async=True)
            of_first, of_second = coming[0] * scale_value(coming[1]), coming[0] * scale_value(coming[2])
            ahead = gl.minimum(step + 1, P.steps - 1)
            coming = gl.load(RowScales + ahead), gl.load(Scales[0] + ahead), gl.load(Scales[1] + ahead)
            part = warpgroup_mma_wait(0, deps=[pending])
            # Without this wait the compiler moves the sum past the next product, and runs out of registers.
            first = warpgroup_mma_wait(0, deps=[first + part * of_first[:, None]])
            right = weights.index(2 * stage + 1).permute([1, 0])
            part = warpgroup_mma_wait(0, deps=[warpgroup_mma(left, right, part, use_acc=False, is_async=True)])
            mbarrier.arrive(empty.index(stage))
            second = warpgroup_mma_wait(0, deps=[second + part * of_second[:, None]])
            stage, phase = next_stage(stage, phase, P)

        first, second = add_biases(first, second, w, expert, n, gl.arange(0, P.box, gl.SliceLayout(0, MMA)), P)
        if P.gate is None:
            store_tile(Out, buffer, first, start, height, 64 * ME, n)
            store_tile(Out, buffer, second, start, height, 64 * ME, n + P.box)
        else:
            gl.static_assert(P.box == 128, "a side must be one block of the activation")
            hidden = activate(first, second, alpha, limit, P.gate).to(gl.float16 if P.is_float16 else gl.bfloat16)
            values, scales = scale_for_e4m3(hidden, P.power_of_two)
            scales = gl.convert_layout(scales.reshape([64]), rows.type.layout, True)
            gl.store(OutScales + rows * (P.n_out // 128) + n // 128, scales, mask=lanes < height)
            store_tile(Out, buffer, values, start, height, 64 * ME, n)
    return stage, phase
