"""8-bit weights for very few slots: one matrix-vector product for each, as in `portable.vector`.

A program is one warp, without shared memory or barriers. A tile of the packed kernel spans a whole block of the
activation, so a few slots would reach only some of the SMs. Here each program rounds its row for itself, which also
saves a launch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....formats import packing_of
from ....formats.codes import ROOM
from ....gates import gate_constants, gate_variant, gated, pairing_of
from ....rounding import magnitudes, scale_for_e4m3, scales_for
from ....runtime import cdiv, launch
from ....runtime.dependent import await_inputs
from ....slots import id_scalars, load_experts
from ... import handover
from ...kernel import Tiles
from ...problem import Problem, Result
from ...weights import kernel_weights
from .formats import codes
from .variant import row_pointers


@gluon.constexpr_function
def _layout(n_blocks, per_thread):
    """Of `[outputs, blocks, elements]` in one warp. Eight threads share a block, and each has 16 bytes of weights."""
    return gl.BlockedLayout([1, 1, per_thread], [4 // n_blocks, n_blocks, 8], [1, 1, 1], [2, 1, 0])


@gluon.jit
def _whole_scale(Row, k_stride, N_IN: gl.constexpr, POWER_OF_TWO: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([8], [32], [1], [0])
    largest = gl.to_tensor(0)
    for first in range(0, N_IN, 2048):
        ks = first + gl.arange(0, 2048, LAYOUT)
        values = gl.load(Row + ks.to(gl.int64) * k_stride, mask=ks < N_IN, other=0)
        largest = gl.maximum(largest, gl.max(magnitudes(values.to(gl.float32)), 0))
    return scales_for(largest, POWER_OF_TWO)


@gluon.jit
def _load_step(Words, places, w, expert, rows, first, mask, N_IN: gl.constexpr, PACKING: gl.constexpr):
    """The weights from block `first` on, and the scale of each thread's 16, unless one spans the inputs.

    They stay in words until used. `places` count a step's words. Past the last input all is 0, since a stray code could
    be NaN.
    """
    BLOCKS: gl.constexpr = places.shape[1]
    THREADS: gl.constexpr = _layout(BLOCKS, 1)
    ins = 128 * (first + gl.arange(0, BLOCKS, gl.SliceLayout(0, gl.SliceLayout(2, THREADS)))[None, :][:, :, None])
    if PACKING.block_in % 128 != 0:
        ins += 16 * gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, THREADS)))[None, :][:, None, :]
    outs = gl.convert_layout(rows, gl.SliceLayout(1, gl.SliceLayout(2, THREADS)), True)[:, None][:, :, None]
    if N_IN % (128 * BLOCKS) == 0:
        words = gl.load(Words + 32 * first, mask=mask)
    else:
        words, mask = gl.load(Words + 32 * first, mask & (32 * first + places < N_IN // 4), 0), mask & (ins < N_IN)
    return words, () if PACKING.block_in >= N_IN else codes(PACKING.format).load(w, expert, outs, ins, mask, PACKING)


@gluon.jit(do_not_specialize=["map_length", "n_experts"])
def byte_slot_kernel(
    Out, RowOf, Counters, X, w, Ids, Map, token_stride, rank_stride, map_stride, map_length, n_experts, row_stride,
    k_stride, alpha, limit, K: gl.constexpr, N_IN: gl.constexpr, N_OUT: gl.constexpr, BN: gl.constexpr,
    BLOCKS: gl.constexpr, GATE: gl.constexpr, PAIRING: gl.constexpr, PACKING: gl.constexpr, ROW_BLOCK: gl.constexpr,
    POWER_OF_TWO: gl.constexpr, NEXT_BITS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """A step is `[BN, BLOCKS, 128]`, and 16 divides `N_IN`. Arguments are as for `slot_matmul_kernel`."""
    if GATE is not None:
        await_inputs(OVERLAP)
    slot = gl.program_id(1)
    expert = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slot, slot >= 0, n_experts, K)
    LAYOUT: gl.constexpr = _layout(BLOCKS, 4)
    WIDTH: gl.constexpr = BN if PAIRING == "none" else BN // 2
    lanes, n = gl.arange(0, BN, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))), gl.program_id(0) * WIDTH
    rows = gl.minimum(n + lanes % WIDTH, N_OUT - 1)
    rows = 2 * rows + lanes // WIDTH if PAIRING == "interleaved" else rows + lanes // WIDTH * N_OUT
    ROW: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    blocks, words = gl.arange(0, BLOCKS, gl.SliceLayout(1, ROW))[:, None], gl.arange(0, 32, gl.SliceLayout(0, ROW))
    Words = row_pointers(w.matrices, expert, rows).to(gl.pointer_type(gl.int32))[:, None][:, :, None]
    places, kept = (32 * blocks + words[None, :])[None, :, :], expert >= 0
    Words = gl.multiple_of(Words, [16, 16, 16]) + places
    coming = _load_step(Words, places, w, expert, rows, 0, kept, N_IN, PACKING)
    SCALES_LAST: gl.constexpr = PACKING.block_in >= N_IN
    if SCALES_LAST:
        of_outputs = codes(PACKING.format).load(w, expert, rows, 0, kept, PACKING)
    if GATE is None:  # the projection up has waited for the ids, so the first step is read while that still runs
        await_inputs(OVERLAP)
    handover.mark_slot(RowOf, Counters, slot, kept)

    if kept:
        INPUTS: gl.constexpr = gl.SliceLayout(0, _layout(BLOCKS, 16))
        ks = 128 * gl.arange(0, BLOCKS, gl.SliceLayout(1, INPUTS))[:, None]
        ks += gl.arange(0, 128, gl.SliceLayout(0, INPUTS))[None, :]
        Row = X + (slot if GATE is None else slot // K).to(gl.int64) * row_stride
        if ROW_BLOCK > 128:
            whole = _whole_scale(Row, k_stride, N_IN, POWER_OF_TWO)
        THREADS: gl.constexpr = _layout(BLOCKS, 1)
        sums = gl.zeros([BN, BLOCKS, 8], gl.float32, THREADS)
        N_BLOCKS: gl.constexpr = (N_IN + 127) // 128
        for first in range(0, N_BLOCKS, BLOCKS):
            is_input = (128 * first + ks < N_IN) | (N_IN % (128 * BLOCKS) == 0)
            row = gl.load(Row + (128 * first + ks).to(gl.int64) * k_stride, is_input, 0).to(gl.float32)
            packed, stored = coming
            coming = _load_step(
                Words, places, w, expert, rows, first + BLOCKS, first + BLOCKS < N_BLOCKS, N_IN, PACKING
            )
            if ROW_BLOCK > 128:
                row = (row * gl.div_rn(1.0, whole)).to(gl.float8e4nv).to(gl.float32) * (whole * 2.0**-ROOM)
            elif ROW_BLOCK > 0:
                row, row_scales = scale_for_e4m3(row, POWER_OF_TWO)
                row = row.to(gl.float8e4nv).to(gl.float32) * (row_scales * 2.0**-ROOM)
            else:
                row *= 2.0**-ROOM
            v = codes(PACKING.format).values(packed)
            values = gl.join(gl.join(v[0], v[1]), gl.join(v[2], v[3])).reshape([BN, BLOCKS, 128])
            products = gl.convert_layout(values, _layout(BLOCKS, 16), True) * row[None, :, :]
            own = gl.convert_layout(gl.sum(products.reshape([BN, BLOCKS, 8, 16]), 3), THREADS, True)
            sums += own if SCALES_LAST else own * codes(PACKING.format).factors(stored, w, None)[0]
        total = gl.convert_layout(gl.sum(gl.sum(sums, 2), 1), rows.type.layout, True)
        if SCALES_LAST:
            total *= codes(PACKING.format).factors(of_outputs, w, None)[0]
        total *= 2.0**ROOM
        if w.addends is not None:
            total += gl.load(row_pointers(w.addends, slot, rows))
        if w.bias is not None:
            total += gl.load(row_pointers(w.bias, expert, rows)).to(gl.float32)
        if GATE is not None:
            total = gl.convert_layout(total, gl.BlockedLayout([BN], [32], [1], [0])).reshape([1, BN])
            total = gated(total, alpha, limit, GATE, "none" if PAIRING == "none" else "halves").reshape([WIDTH])
        outputs = n + gl.arange(0, WIDTH, total.type.layout)
        Places = Out + slot.to(gl.int64) * N_OUT + handover.places_of(outputs, NEXT_BITS)
        gl.store(Places, total.to(Out.dtype.element_ty), mask=outputs < N_OUT)


def launch_vector(problem: Problem, tiles: Tiles) -> Result:
    """A dropped slot's row is not written. The projection down must come after a kernel that waited for the ids."""
    (expert_ids, expert_map, _), x, gate = problem.unsorted, problem.x.values, problem.gate
    projection, (result, *marks, next_bits) = problem.projection, handover.allocate(problem)
    # Unless it is told its registers, ptxas saves them, and loads a step late. But rounding and masks need more,
    # and so do two steps, which it unrolls.
    needs_more = projection.format.input_block or problem.n_in % tiles.k or problem.n_in == 2 * tiles.k
    options = {} if needs_more else {"maxnreg": 128}
    launch(
        byte_slot_kernel, (cdiv(problem.width, tiles.n), expert_ids.numel()), result.rows.values, *marks, x,
        kernel_weights(projection, problem.addends), expert_ids, expert_map, *id_scalars(expert_ids, expert_map),
        projection.shape[0], *x.stride(), *gate_constants(gate), K=expert_ids.shape[1], N_IN=problem.n_in,
        N_OUT=problem.n_out, BN=tiles.n, BLOCKS=tiles.k // 128, GATE=gate_variant(gate), PAIRING=pairing_of(gate),
        PACKING=packing_of(projection, tiles.k, False), ROW_BLOCK=min(projection.format.input_block, problem.n_in),
        POWER_OF_TWO=projection.format.input_power_of_two, NEXT_BITS=next_bits, follows=not problem.is_first_launch,
        num_warps=tiles.warps, **options,
    )  # fmt: skip
    return result
