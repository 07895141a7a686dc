"""The consumer for 4-bit weights times FP8 rows. As in `decoding`, the weights are the left operand, but in e4m3.

A step has parts of 128 inputs. In a part, an output's codes become e4m3 numbers exactly, and leave one factor. That and
the rows' scales multiply the part's product in float32. If one factor cannot serve the four blocks of some part, each
block of the tile gets a pass of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ..pipeline import advance
from .decoding import finish_tile, join_sides, load_words, side_rows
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
def _load_scales(w, RowScales, tile, rows, number, P: gl.constexpr):
    """Those of both sides and of the rows, for part `number` of the sum. Past the last, that one stands in."""
    number = gl.minimum(number, (P.n_in - 1) // 128)
    stored = [byte_decoder(P.format).load(w, tile.expert, rows[i], number, P) for i in (0, 1)]
    return stored, gl.load(RowScales + number) if P.row_scales > 1 else number


@gluon.jit
def _decode(words, stored, rows, own, n_passes, MMA: gl.constexpr, P: gl.constexpr):
    """The left operand, and the factors of its sums."""
    sides = [byte_decoder(P.format).decode(words[i], stored[i], rows[i], own, n_passes) for i in (0, 1)]
    codes = [concatenate([_as_e4m3(register) for register in sides[i][0]], 0, 8) for i in (0, 1)]
    left = gl.convert_layout(join_sides(codes[0], codes[1], P), gl.DotOperandLayout(0, MMA, 4), True)
    factors = join_sides(sides[0][1].reshape([P.box, 1]), sides[1][1].reshape([P.box, 1]), P)
    return left, gl.convert_layout(factors, MMA, True)


@gluon.jit
def multiply(outputs, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    gl.static_assert(P.k == 256)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, M, 32])
    w, rows = operands.w, [outs[:, None, None] for outs in side_rows(tile, ME, P)]
    lanes = gl.minimum(gl.arange(0, M, gl.BlockedLayout([1], [32], [4], [0])), tile.height - 1)
    RowScales = operands.row_scales + (tile.start + lanes).to(gl.int64) * P.row_scales
    row_scales, n_passes = gl.load(RowScales), byte_decoder(P.format).count_passes(w, tile.expert, rows, P)
    total, product = gl.zeros([2 * P.box, M], gl.float32, MMA), gl.zeros([2 * P.box, M], gl.float32, MMA)
    # One loop for steps and passes. Out of an inner one the compiler would hoist more than the registers hold.
    for turn in range(P.steps * n_passes):
        step, own = gl.where(n_passes == 1, turn, turn >> 2), turn & (n_passes - 1)
        scales = [_load_scales(w, RowScales, tile, rows, 2 * step + i, P) for i in (0, 1)]
        mbarrier.wait(pipeline.full.index(at.stage), at.phase)
        words = load_words(pipeline, at, ME, P)
        decoded = _decode((words[0][:4], words[1][:4]), scales[0][0], rows, own, n_passes, MMA, P)
        for part in gl.static_range(2):
            left, factors = decoded
            right = pipeline.rows.index(at.stage).slice(0, M).slice(128 * part, 128, dim=1).permute([1, 0])
            pending = warpgroup_mma(left, right, product, use_acc=False, is_async=True)
            if part == 0:
                decoded = _decode((words[0][4:], words[1][4:]), scales[1][0], rows, own, n_passes, MMA, P)
                # It has arrived. But without a branch here, ptxas would wait for the product before it decodes.
                mbarrier.wait(pipeline.full.index(at.stage), at.phase)
            if P.row_scales > 1:
                factors *= gl.convert_layout(scales[part][1], gl.SliceLayout(0, MMA))[None, :]
            product = warpgroup_mma_wait(0, deps=[pending])
            total = warpgroup_mma_wait(0, deps=[total + product * factors])  # as in `fp8`
        if own == n_passes - 1:
            mbarrier.arrive(pipeline.empty.index(at.stage))
            at = advance(pipeline, at)

    if P.row_scales == 1:
        total *= gl.convert_layout(row_scales, gl.SliceLayout(0, MMA))[None, :]
    finish_tile(outputs, buffer, gl.convert_layout(total, sum_layout(M), True), tile, operands, ME, P)
    return at
