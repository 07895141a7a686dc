"""The consumer for 4-bit weights times FP8 rows. As in `decoding`, the weights are the left operand, but in e4m3.

A step is 128 inputs. An output's codes become e4m3 numbers exactly, and leave one factor. That and the rows' scales
multiply the step's product in float32, while the other consumer has the tensor cores. Where one factor cannot serve
all four blocks of a step, each gets a pass of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ..pipeline import advance
from .decoding import finish_tile, load_words, side_rows
from .epilogue import sum_layout
from .formats import byte_decoder
from .words import concatenate


@gluon.jit
def _as_e4m3(register):
    """From `[outputs, 1, threads]` to `[outputs, 16]`."""
    bytes = gl.join(gl.join(register, register), gl.join(register, register))
    bytes = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [bytes], gl.float8e4nv, True, 4)
    return bytes.reshape([register.shape[0], 16])


@gluon.jit
def _interleave(first, second, P: gl.constexpr):
    """The two sides, `[outputs, n]`, as the rows of the left operand."""
    both = gl.join(first, second).reshape([P.box // 8, 8, first.shape[1], 2])
    return both.permute([0, 3, 1, 2]).reshape([2 * P.box, first.shape[1]])


@gluon.jit
def multiply(outputs, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, M, 32])
    DECODER: gl.constexpr = byte_decoder(P.format)
    w, rows = operands.w, [outs[:, None, None] for outs in side_rows(tile, ME, P)]
    lanes = gl.minimum(gl.arange(0, M, gl.BlockedLayout([1], [32], [4], [0])), tile.height - 1)
    RowScales = operands.row_scales + (tile.start + lanes).to(gl.int64) * P.row_scales
    row_scales, stored = gl.load(RowScales), [DECODER.load(w, tile.expert, rows[i], 0, P) for i in (0, 1)]
    n_passes = DECODER.count_passes(stored)
    total, part = gl.zeros([2 * P.box, M], gl.float32, MMA), gl.zeros([2 * P.box, M], gl.float32, MMA)
    for step in range(P.steps):
        ahead = gl.minimum(step + 1, P.steps - 1)
        coming, coming_passes = [DECODER.load(w, tile.expert, rows[i], ahead, P) for i in (0, 1)], n_passes
        coming_row_scales = gl.load(RowScales + ahead) if P.row_scales > 1 else row_scales
        mbarrier.wait(pipeline.full.index(at.stage), at.phase)
        words = load_words(pipeline, at, ME, P)
        for own in range(n_passes):
            sides = [DECODER.decode(words[i], stored[i], rows[i], own, n_passes) for i in (0, 1)]
            codes = [concatenate([_as_e4m3(register) for register in sides[i][0]], 0, 8) for i in (0, 1)]
            left = gl.convert_layout(_interleave(codes[0], codes[1], P), gl.DotOperandLayout(0, MMA, 4), True)
            right = pipeline.rows.index(at.stage).slice(0, M).permute([1, 0])
            pending = warpgroup_mma(left, right, part, use_acc=False, is_async=True)
            factors = _interleave(sides[0][1].reshape([P.box, 1]), sides[1][1].reshape([P.box, 1]), P)
            factors, coming_passes = gl.convert_layout(factors, MMA, True), DECODER.count_passes(coming)
            if P.row_scales > 1:
                factors *= gl.convert_layout(row_scales, gl.SliceLayout(0, MMA))[None, :]
            part = warpgroup_mma_wait(0, deps=[pending])
            total += part * factors
        mbarrier.arrive(pipeline.empty.index(at.stage))
        at, stored, n_passes, row_scales = advance(pipeline, at), coming, coming_passes, coming_row_scales

    if P.row_scales == 1:
        total *= gl.convert_layout(row_scales, gl.SliceLayout(0, MMA))[None, :]
    finish_tile(outputs, buffer, gl.convert_layout(total, sum_layout(M), True), tile, operands, ME, P)
    return at
