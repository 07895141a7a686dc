"""The consumer for 4-bit weights times FP8 rows. As in `decoding`, the weights are the left operand, but in e4m3.

A step has two parts of 128 inputs, whose codes become e4m3 numbers exactly, and leave a factor for each output. The
tensor cores keep few bits of a sum, so it is scaled and added in float32 after each step, or after each part if the
scales change there. Where an output's blocks lie too far apart for one factor, a step may take several passes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ....formats.codes import ROOM
from ..pipeline import advance
from .decoding import finish_tile, join_sides, side_rows
from .epilogue import sum_layout
from .formats import byte_decoder
from .gatherer import await_stage
from .words import concatenate, cut_blocks


@gluon.jit
def _load_words(pipeline, at, ME: gl.constexpr, P: gl.constexpr):
    """For each side, a tuple with the four words of a thread's chunk in each part."""
    boxes = [pipeline.weights.index((at.stage * P.boxes + ME) * 2 + side) for side in (0, 1)]
    words = [box.load(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])).reshape([P.box, 2, 4, 4]) for box in boxes]
    return [cut_blocks(side.permute([0, 1, 3, 2]).reshape([P.box, 8, 4])) for side in words]


@gluon.jit
def _as_e4m3(register):
    """From `[outputs, 1, threads]` to `[outputs, 16]`."""
    bytes = gl.join(gl.join(register, register), gl.join(register, register))
    bytes = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [bytes], gl.float8e4nv, True, 4)
    return bytes.reshape([register.shape[0], 16])


@gluon.jit
def _any(left, right):
    """Among the consumer's threads."""
    return gl.max((left | right).to(gl.int32).reshape([left.numel]), 0) > 0


@gluon.jit
def _by_output(left, right, MMA: gl.constexpr, P: gl.constexpr):
    """From a number for each output of both sides to `[outputs, 1]`, as the sums have them."""
    return gl.convert_layout(join_sides(left.reshape([P.box, 1]), right.reshape([P.box, 1]), P), MMA, True)


@gluon.jit
def _next_pass(words, stored, units, ceilings, MMA: gl.constexpr, P: gl.constexpr):
    """Its words, bases and factors in `units`, the ceilings for the one after it, and whether it ends the step."""
    left, right = [byte_decoder(P.format).window(words[i], stored[i], ceilings[i]) for i in (0, 1)]
    bases, is_done = (left[1], right[1]), not _any(left[3], right[3])
    ceilings = [gl.where(is_done, 256, side[2]) for side in (left, right)]
    return (left[0], right[0]), bases, _factors(stored, bases, 0, MMA, P) / units, ceilings, is_done


@gluon.jit
def _decode(words, stored, rows, bases, PART: gl.constexpr, MMA: gl.constexpr, P: gl.constexpr):
    """The left operand."""
    sides = [byte_decoder(P.format).decode(words[i], stored[i], rows[i], bases[i], PART) for i in (0, 1)]
    codes = [concatenate([_as_e4m3(register) for register in side], 0, 8) for side in sides]
    return gl.convert_layout(join_sides(codes[0], codes[1], P), gl.DotOperandLayout(0, MMA, 4), True)


@gluon.jit
def _factors(stored, bases, PART: gl.constexpr, MMA: gl.constexpr, P: gl.constexpr):
    left, right = [byte_decoder(P.format).factors(stored[i], bases[i], PART) for i in (0, 1)]
    return _by_output(left, right, MMA, P)


@gluon.jit
def _load_scales(w, RowScales, tile, rows, step, P: gl.constexpr):
    """Those of both sides, and of the rows in both parts. Past the last part, that one stands in."""
    stored = [byte_decoder(P.format).load(w, tile.expert, rows[i], step, P) for i in (0, 1)]
    return stored, [gl.load(RowScales + gl.minimum(2 * step + i, P.row_scales - 1)) for i in (0, 1)]


@gluon.jit
def multiply(outputs, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    gl.static_assert(P.k == 256)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, M, 32])
    HAS_BASE: gl.constexpr = byte_decoder(P.format).survey is not None
    BY_PART: gl.constexpr = P.row_scales > 1 or not HAS_BASE
    w, rows = operands.w, [outs[:, None, None] for outs in side_rows(tile, ME, P)]
    lanes = gl.minimum(gl.arange(0, M, gl.BlockedLayout([1], [32], [4], [0])), tile.height - 1)
    RowScales = operands.row_scales + (tile.start + lanes).to(gl.int64) * P.row_scales
    step, bases, units, shrunk = gl.to_tensor(0), rows, 1.0, 1.0
    coming, whole_rows = _load_scales(w, RowScales, tile, rows, step, P), gl.load(RowScales)
    if HAS_BASE:
        left_base, left_fails = byte_decoder(P.format).survey(w, tile.expert, rows[0], P)
        right_base, right_fails = byte_decoder(P.format).survey(w, tile.expert, rows[1], P)
        bases, is_wide = (left_base, right_base), _any(left_fails, right_fails)  # type: ignore[assignment]
        ceilings = (gl.full_like(left_base, 256), gl.full_like(right_base, 256))
        factors, units = gl.full([2 * P.box, 1], 1, gl.float32, MMA), _factors(coming[0], bases, 0, MMA, P)
        # What the sums count in. The highest block may hold only zeros, so passes leave room far below it.
        units = gl.where(is_wide, gl.maximum(units * 2.0**-64, 1.0), units)
        shrunk = gl.where(is_wide, 1.0, 2.0**-ROOM)
    total, product = gl.zeros([2 * P.box, M], gl.float32, MMA), gl.zeros([2 * P.box, M], gl.float32, MMA)
    # One loop for steps and passes. Out of an inner one the compiler would hoist more than the registers hold.
    while step < P.steps:
        stored, row_scales = coming
        await_stage(pipeline, at, P)
        words, is_done = _load_words(pipeline, at, ME, P), gl.to_tensor(True)
        if HAS_BASE and is_wide:
            words, bases, factors, ceilings, is_done = _next_pass(words, stored, units, ceilings, MMA, P)
        step += is_done.to(gl.int32)
        coming = _load_scales(w, RowScales, tile, rows, step, P)
        left = _decode(words, stored, rows, bases, 0, MMA, P)
        for part in gl.static_range(2):
            right = pipeline.rows.index(at.stage).slice(0, M).slice(128 * part, 128, dim=1).permute([1, 0])
            product = warpgroup_mma(left, right, product, use_acc=part == 1 and not BY_PART, is_async=True)
            if part == 0 and P.row_scales > 1:  # a thread fetches one, and has room for the others only after the wait
                shared = gl.allocate_shared_memory(gl.float32, [2, M], gl.SwizzledSharedLayout(1, 1, 1, [0]))
                for i in gl.static_range(2):
                    shared.index(i).store(row_scales[i] * shrunk)
            if part == 0:
                left = _decode(words, stored, rows, bases, 1, MMA, P)
            if part == 0 and not HAS_BASE:
                # It has arrived. But without a branch here, ptxas would wait for the product before it decodes.
                mbarrier.wait(pipeline.full.index(at.stage), at.phase)
            if part == 1 or BY_PART:
                if not HAS_BASE:
                    factors = _factors(stored, bases, part, MMA, P)
                product, scales = warpgroup_mma_wait(0, deps=[product]), factors
                if P.row_scales > 1:
                    if HAS_BASE and is_wide:
                        product *= factors
                    of_rows = shared.index(part).load(gl.SliceLayout(0, MMA))[None, :]
                    scales = of_rows if HAS_BASE else factors * of_rows
                total = warpgroup_mma_wait(0, deps=[total + product * scales])  # as in `fp8`
        if is_done:
            mbarrier.arrive(pipeline.empty.index(at.stage))
            at = advance(pipeline, at)

    if P.row_scales == 1:  # as one factor, since either of the two alone could take the sums out of range
        units *= gl.convert_layout(whole_rows, gl.SliceLayout(0, MMA))[None, :]
    total *= units
    if P.row_scales > 1 and HAS_BASE:
        total *= 1 / shrunk
    finish_tile(outputs, buffer, gl.convert_layout(total, sum_layout(M), True), tile, operands, ME, P)
    return at
