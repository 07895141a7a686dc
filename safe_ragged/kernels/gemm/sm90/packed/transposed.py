"""The consumer for the rows' gradient, whose sum runs over the outputs of packed matrices.

As in `decoding`, weights are the left operand, in registers. A consumer has 128 inputs, and each of its warps 32. A
word takes 16 bits from each of two neighbouring outputs, so that its pairs lie along the sum, and the rows keep their
order. A step has two parts of 64 outputs. The tensors of one dimension have an element for each thread.

A step's scales lie in 128 rows, and every warp needs some of each. So the warps load a quarter of the rows each, and
share them.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from ....formats import pair_decoder
from ....formats.pairs import permute
from ..pipeline import advance, reinterpret, store_box
from .epilogue import add_update, cut_rows, sum_layout, update_columns, update_lanes, update_rows
from .formats import codes
from .formats.common import room, row_type
from .formats.general import weigh_pair
from .formats.paired import decode_word, pair_factors
from .gatherer import await_stage
from .words import concatenate


@gluon.constexpr_function
def _threads():
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.constexpr_function
def _box_layout(chunks):
    """Of `[64 outputs, units of 16 bits]`, as `ldmatrix.trans` reads them. A warp has so many chunks of 16 bytes."""
    registers = [[1, 0], [8, 0], [16, 0], [32, 0]] + [[0, 8]] * (chunks - 1)
    lanes, warps = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], [[0, 8 * chunks], [0, 16 * chunks]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, 32 * chunks])


@gluon.jit
def _unstack(tile):
    """From `[128, n]` to a tuple of `n`."""
    if tile.shape[1] == 1:
        return (gl.convert_layout(tile.reshape([128]), _threads(), True),)
    else:
        first, second = gl.split(tile.reshape([128, 2, tile.shape[1] // 2]).permute([0, 2, 1]))
        return _unstack(first) + _unstack(second)


@gluon.constexpr_function
def _n_runs(block):
    """A consumer's inputs fall into so many runs that each have one scale."""
    return 128 // math.gcd(block, 64)


@gluon.jit
def _along(SIZE: gl.constexpr, AXIS: gl.constexpr, P: gl.constexpr):
    """One axis of a step's scales, which are `[16 eights of outputs, runs, 4 pairs]`. A warp's load spans few rows."""
    RUNS: gl.constexpr = _n_runs(P.block_in)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1], [8 // RUNS, RUNS, 4], [4, 1, 1], [2, 1, 0])
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@gluon.jit
def _outputs(step, P: gl.constexpr):
    """The first and the second of each pair."""
    return [step * P.k + 8 * _along(16, 0, P) + 2 * _along(4, 2, P) + i for i in (0, 1)]


@gluon.jit
def _load_scales(w, tile, first_input, step, P: gl.constexpr):
    RUNS: gl.constexpr = _n_runs(P.block_in)
    ins = gl.minimum(first_input + _along(RUNS, 1, P) * (128 // RUNS), P.n_out - 1)
    return [
        codes(P.format).load(w, tile.expert, gl.minimum(outs, P.n_in - 1), ins, outs < P.n_in, P)
        for outs in _outputs(step, P)
    ]


@gluon.jit
def _factors(stored, w, outs, P: gl.constexpr):
    """Those of each two outputs: in the halves of pairs, or else one after the other."""
    if P.decoder == "paired" and pair_decoder(P.format).two_factors is not None:
        DTYPE: gl.constexpr = row_type(P.is_float16)
        return pair_decoder(P.format).two_factors(stored[0][0], stored[1][0], DTYPE, room(P.is_float16))
    elif P.decoder == "paired":
        low, high, both = pair_factors(stored[0], outs[0], P), pair_factors(stored[1], outs[1], P), ()
        for j in gl.static_range(len(low)):
            both += (permute(low[j], high[j], 0x5410),)  # type: ignore[assignment]
        return both
    else:
        return codes(P.format).factors(stored[0], w, outs[0]) + codes(P.format).factors(stored[1], w, outs[1])


@gluon.jit
def _view(buffer, DTYPE: gl.constexpr, SIZE: gl.constexpr):
    SHAPE: gl.constexpr = [buffer.numel * buffer.dtype.primitive_bitwidth // (128 * SIZE), SIZE, 4]
    return reinterpret(buffer, DTYPE, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def _share(factors, buffer):
    """Through the buffer for results, which is idle during the sum."""
    for i in gl.static_range(len(factors)):
        own = factors[i].reshape([factors[i].numel // 4, 4])
        _view(buffer, own.dtype, own.shape[0]).index(i).store(own)


@gluon.jit
def _own_factor(buffer, DTYPE: gl.constexpr, NUMBER: gl.constexpr, P: gl.constexpr):
    """For each thread, that of its run and its pair in one eight of outputs."""
    RUNS: gl.constexpr = _n_runs(P.block_in)
    IN_WARP: gl.constexpr = 2 if RUNS == 8 else 1
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1], [IN_WARP, 8 // IN_WARP, 4], [RUNS // IN_WARP, 4 * IN_WARP // RUNS, 1], [2, 1, 0]
    )
    found = _view(buffer, DTYPE, RUNS).index(NUMBER).load(gl.SliceLayout(1, LAYOUT))[:, None, :]
    return gl.convert_layout(found.broadcast_to([RUNS, 32 // RUNS, 4]).reshape([128]), _threads(), True)


@gluon.jit
def _decode_word(word, factors, P: gl.constexpr):
    if P.decoder == "paired":
        return decode_word(word, factors, P)
    else:
        values, weights = codes(P.format).values(word), ()
        low, high = factors[: len(factors) // 2], factors[len(factors) // 2 :]
        for j in gl.static_range(16 // P.bits):
            weights += weigh_pair(values[2 * j], values[2 * j + 1], low, high, P)
        return weights


@gluon.jit
def _decode(box, buffer, factors, PART: gl.constexpr, P: gl.constexpr):
    """`[128, 64]`, with the rows of `_operand_inputs`."""
    CHUNKS: gl.constexpr = P.bits // 4
    units = box.load(_box_layout(CHUNKS)).reshape([8, 4, 2, 4, CHUNKS, 8]).permute([3, 5, 1, 0, 4, 2])
    units, weights = _unstack(units.reshape([128, 16 * CHUNKS])), []
    for i in gl.static_range(8):  # a quad has outputs 8 i to 8 i + 7
        own = ()
        for j in gl.static_range(len(factors)):
            own += (_own_factor(buffer, factors[j].dtype, 16 * j + 8 * PART + i, P),)  # type: ignore[assignment]
        for word in gl.static_range(i * CHUNKS, (i + 1) * CHUNKS):
            halves = [units[2 * word], units[2 * word + 1]]
            joined = gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", halves, gl.int32, True, 1)
            weights += [weight.reshape([128, 1]) for weight in _decode_word(joined, own, P)]
    # Warp, quad and thread; then `i`, two bits for the thread's four inputs, and the half of a pair.
    weights = concatenate(weights, 0, 64)
    return weights.reshape([4, 8, 4, 8, 2, 2, 2]).permute([4, 0, 5, 1, 3, 2, 6]).reshape([128, 64])


@gluon.jit
def _operand_inputs(lanes, P: gl.constexpr):
    """Which of a consumer's inputs these rows of the left operand hold."""
    high, warp, low, quad = lanes // 64, lanes // 16 % 4, lanes // 8 % 2, lanes % 8
    return 32 * warp + low + (4 * quad + 2 * high if P.bits == 4 else 16 * high + 2 * quad)


@gluon.jit
def _rebase(total, stored, unit, rest):
    """The sums count in a `unit`, the rest that their weights lack. A step with another rest changes it.

    The sums would overflow for a rest that is next to nothing beside it, so such a step's weights become 0.
    """
    if gl.abs(rest) <= gl.abs(unit) * 2.0**-40:
        stored = [(gl.zeros_like(own[0]), own[1]) for own in stored]
    elif rest != unit:
        total, unit = total * (unit / rest), rest
    return total, stored, unit


@gluon.jit
def multiply(outputs, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    w, column = operands.w, tile.column + 128 * ME
    stored = _load_scales(w, tile, column, 0, P)
    total = gl.zeros([128, M], gl.float32, sum_layout(M))
    REST: gl.constexpr = pair_decoder(P.format).rest if P.decoder == "paired" else None
    if REST is not None:
        unit = REST(w, tile.expert, gl.to_tensor(0), 0, True, P)
        rest = unit
    tma.store_wait(0)
    for step in range(P.steps):
        if P.gathers:
            await_stage(pipeline, at, P)
        if REST is not None and P.extra_out < P.n_in:
            total, stored, unit = _rebase(total, stored, unit, rest)
            rest = REST(w, tile.expert, gl.minimum((step + 1) * P.k, P.n_in - 1), 0, True, P)
        factors = _factors(stored, w, _outputs(step, P), P)
        _share(factors, buffer)
        stored = _load_scales(w, tile, column, step + 1, P)
        if not P.gathers:
            await_stage(pipeline, at, P)
        pending = total
        for part in gl.static_range(2):  # the second is decoded while the first is multiplied
            left = _decode(pipeline.weights.index(2 * at.stage + ME).slice(64 * part, 64), buffer, factors, part, P)
            left = gl.convert_layout(left, gl.DotOperandLayout(0, sum_layout(M), 2), True)
            right = pipeline.rows.index(at.stage).slice(0, M).slice(64 * part, 64, dim=1).permute([1, 0])
            pending = warpgroup_mma(left, right, pending, is_async=True)
        total = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(pipeline.empty.index(at.stage))
        at = advance(pipeline, at)

    if REST is not None:
        total = total * unit * 2.0 ** room(P.is_float16)
    if operands.update is not None:
        down, across = update_lanes(128, M)
        columns = update_columns(operands.update, tile, gl.minimum(column + _operand_inputs(down, P), P.n_out - 1), P)
        total = add_update(total, buffer, columns, update_rows(operands.update, tile, across, P), P)
    total = total.reshape([2, 4, 2, 8, M])  # as in `_operand_inputs`
    total = total.permute([4, 1, 3, 0, 2]) if P.bits == 4 else total.permute([4, 1, 0, 3, 2])
    ROWS: gl.constexpr = buffer.shape[-2]
    pieces = cut_rows(total.reshape([M, 128]), ROWS)
    for i in gl.static_range(M // ROWS):
        store_box(outputs.rows, buffer, pieces[i], tile.start, tile.height, ROWS * i, column)
    return at
