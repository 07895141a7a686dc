"""The consumer for the rows' gradient, whose sum runs over the outputs of packed matrices.

As in `decoding`, weights are the left operand, in registers. A consumer has 128 inputs, and each of its warps 32. A
word takes 16 bits from each of two neighbouring outputs, so that its pairs lie along the sum, and the rows keep their
order. A step has two parts of 64 outputs. The tensors of one dimension have an element for each thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ....formats import pair_decoder
from ....formats.pairs import permute
from ..pipeline import advance, store_box
from .epilogue import add_update, cut_rows, sum_layout, update_columns, update_lanes, update_rows
from .formats import codes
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


@gluon.jit
def _outputs(part, P: gl.constexpr):
    """Half a warp shares a block of inputs, so each of its threads takes the scales of four of a part's outputs."""
    return [part * 64 + 2 * (gl.arange(0, 128, _threads()) % 16) + i for i in (0, 1, 32, 33)]


@gluon.jit
def _load_scales(w, tile, first_input, part, P: gl.constexpr):
    ins = gl.minimum(first_input + gl.arange(0, 128, _threads()) // 16 * 16, P.n_out - 1)
    return [
        codes(P.format).load(w, tile.expert, gl.minimum(outs, P.n_in - 1), ins, outs < P.n_in, P)
        for outs in _outputs(part, P)
    ]


@gluon.jit
def _shuffle(factors, sources):
    CODE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x101F, -1;"
    return [gl.inline_asm_elementwise(CODE, "=r,r,r", [its, sources], its.dtype, False, 1) for its in factors]


@gluon.jit
def _factors(stored, w, outs, P: gl.constexpr):
    """For each 32 outputs, those of a thread's two: in the halves of pairs, or else one after the other."""
    found = ()
    for i in gl.static_range(0, 4, 2):
        if P.decoder == "paired":
            low, high = pair_factors(stored[i], outs[i], P), pair_factors(stored[i + 1], outs[i + 1], P)
            both = ()
            for j in gl.static_range(len(low)):
                both += (permute(low[j], high[j], 0x5410),)  # type: ignore[assignment]
        else:
            both = codes(P.format).factors(stored[i], w, outs[i]) + codes(P.format).factors(
                stored[i + 1], w, outs[i + 1]
            )
        found += (both,)  # type: ignore[assignment]
    return found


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
def _decode(box, factors, P: gl.constexpr):
    """`[128, 64]`, with the rows of `_operand_inputs`."""
    CHUNKS: gl.constexpr = P.bits // 4
    units = box.load(_box_layout(CHUNKS)).reshape([8, 4, 2, 4, CHUNKS, 8]).permute([3, 5, 1, 0, 4, 2])
    units, weights = _unstack(units.reshape([128, 16 * CHUNKS])), []
    for i in gl.static_range(8):  # a quad has outputs 8 i to 8 i + 7
        own = _shuffle(factors[i // 4], 4 * (i % 4) + gl.arange(0, 128, _threads()) % 4)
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
        stored = [[(gl.zeros_like(own[0]), own[1]) for own in part] for part in stored]
    elif rest != unit:
        total, unit = total * (unit / rest), rest
    return total, stored, unit


@gluon.jit
def multiply(outputs, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    w, column = operands.w, tile.column + 128 * ME
    coming = [_load_scales(w, tile, column, i, P) for i in (0, 1)]
    total = gl.zeros([128, M], gl.float32, sum_layout(M))
    REST: gl.constexpr = pair_decoder(P.format).rest if P.decoder == "paired" else None
    if REST is not None:
        unit = REST(w, tile.expert, gl.to_tensor(0), 0, True, P)
        rest = unit
    for step in range(P.steps):
        await_stage(pipeline, at, P)
        stored, coming = coming, [_load_scales(w, tile, column, 2 * step + i, P) for i in (2, 3)]
        if REST is not None and P.extra_out < P.n_in:
            total, stored, unit = _rebase(total, stored, unit, rest)
            rest = REST(w, tile.expert, gl.minimum((step + 1) * P.k, P.n_in - 1), 0, True, P)
        pending = total
        for part in gl.static_range(2):  # the second is decoded while the first is multiplied
            factors = _factors(stored[part], w, _outputs(2 * step + part, P), P)
            left = _decode(pipeline.weights.index(2 * at.stage + ME).slice(64 * part, 64), factors, P)
            left = gl.convert_layout(left, gl.DotOperandLayout(0, sum_layout(M), 2), True)
            right = pipeline.rows.index(at.stage).slice(0, M).slice(64 * part, 64, dim=1).permute([1, 0])
            pending = warpgroup_mma(left, right, pending, is_async=True)
        total = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(pipeline.empty.index(at.stage))
        at = advance(pipeline, at)

    if REST is not None:
        total *= unit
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
