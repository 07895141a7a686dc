"""The consumer for MXFP4 and int4: weights are decoded into registers, and are the left operand of the tensor cores.

So a tile's row count can be as low as 8, and each consumer has outputs of its own. A thread takes one word of eight
codes from each 32 inputs, as the checkpoint stores them. Nibbles `j` and `j + 4` of it make a pair in one step, which
puts the inputs in another order than the tensor cores assume. `reorder` gives the rows that same order.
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
from .pipeline import add_biases, next_stage, row_pointers, store_tile, weight_rows
from .staging import reorder

# One product moves a nibble's sign to bit 15 and its magnitude to bits 6 to 8: a bfloat16 that is 2^126 too small.
_MXFP4 = gl.constexpr(
    "{ .reg .b32 a, upper, big, scale; mov.b32 big, 0x7E807E80; mov.b32 scale, {$9, $9}; shr.u32 upper, $8, 8;"
    + "".join(
        f"and.b32 a, {'upper' if j > 1 else '$8'}, {0xF000F << j % 2 * 4}; mul.lo.u32 a, a, {0x1040 >> j % 2 * 4};"
        "and.b32 a, a, 0x81C081C0; mul.rn.bf16x2 a, a, big; mul.rn.bf16x2 a, a, scale;"
        f"mov.b32 {{${2 * j}, ${2 * j + 1}}}, a;"
        for j in range(4)
    )
    + "}"
)


@gluon.constexpr_function
def _e8m0_code(n_pairs):
    """Each thread of a quad has two E8M0 bytes, and gets those of all as bfloat16. 0 is 2^-127, and 255 is NaN."""
    code = "{ .reg .b32 a, b, least, zero; mov.b32 least, 0x00400040; mov.b32 zero, 0;"
    code += (
        f"prmt.b32 a, ${2 * n_pairs}, 0, 0x4140; shl.b32 a, a, 7; max.bf16x2 a, a, least; fma.rn.bf16x2 a, a, zero, a;"
    )
    for i in range(n_pairs):
        code += f"shfl.sync.idx.b32 b, a, {i}, 0x1C1F, -1; mov.b32 {{${2 * i}, ${2 * i + 1}}}, b;"
    return code + "}"


@gluon.constexpr_function
def _int4_code(is_bfloat16):
    """A nibble in the low bits of 128, or in float16 of 1,024, adds to that number. So does the zero point, `$10`."""
    kind, bits = ("bf16x2", 0x43004300) if is_bfloat16 else ("f16x2", 0x64006400)
    code = "{ .reg .b32 a, scale, zero; mov.b32 scale, {$9, $9}; mov.b32 zero, {$10, $10};"
    for j in range(4):
        code += f"shr.u32 a, $8, {4 * j}; lop3.b32 a, a, 0xF000F, {bits}, 0xEA; sub.rn.{kind} a, a, zero;"
        code += f"mul.rn.{kind} a, a, scale; mov.b32 {{${2 * j}, ${2 * j + 1}}}, a;"
    return code + "}"


@gluon.constexpr_function
def _word_layout():
    """Of `[outputs, blocks of 32 inputs, threads of a quad]`."""
    return gl.BlockedLayout([1, 1, 1], [8, 1, 4], [4, 1, 1], [2, 1, 0])


@gluon.jit
def _load_scales(w, expert, rows, step, P: gl.constexpr):
    """A step's scales and zero points for one side, as they are stored. Past the last input they are 0."""
    Scales = row_pointers(w.scales, expert, rows)[:, None, None]
    if P.format == "mxfp4":
        quad = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, _word_layout())))[None, :][:, None, :]
        pairs = step * (P.k // 64) + quad % (P.k // 64)
        scales = gl.load(Scales.to(gl.pointer_type(gl.uint16)) + pairs, mask=pairs < P.n_in // 64, other=0)
        zeros = scales
    else:
        RUN: gl.constexpr = P.block_in if P.block_in < P.k and P.block_in < P.n_in else P.k
        runs = gl.arange(0, P.k // RUN, gl.SliceLayout(0, gl.SliceLayout(2, _word_layout())))[None, :][:, :, None]
        inputs = step * P.k + runs * RUN
        scales = gl.load(Scales + inputs // P.block_in, mask=inputs < P.n_in, other=0)
        zeros = scales
        if w.zero_points is not None:
            Zeros = row_pointers(w.zero_points, expert, rows // 8)[:, None, None]
            zeros = gl.load(Zeros + inputs // P.block_in * w.zero_points.k_stride, mask=inputs < P.n_in, other=0)
    return scales, zeros


@gluon.jit
def _for_each_block(runs, P: gl.constexpr):
    """From `[outputs, runs, 1]` to `[outputs, blocks of 32 inputs, 1]`."""
    both = gl.join(runs, runs).permute([0, 1, 3, 2]).reshape([P.box, 2 * runs.shape[1], 1])
    if both.shape[1] < P.k // 32:
        return _for_each_block(both, P)
    else:
        return both


@gluon.jit
def _parts(blocks):
    """Cut `[outputs, blocks, threads]` into a tuple of two blocks each."""
    if blocks.shape[1] == 2:
        return (blocks,)
    else:
        halves = blocks.reshape([blocks.shape[0], 2, blocks.shape[1] // 2, blocks.shape[2]]).permute([0, 2, 3, 1])
        first, second = gl.split(halves)
        return _parts(first) + _parts(second)


@gluon.jit
def _join_four(a, b, c, d):
    """Two new dimensions, which count these in their order."""
    return gl.join(gl.join(a, c), gl.join(b, d))


@gluon.jit
def _as_words(values, P: gl.constexpr):
    """Give `[outputs, runs, 1 or 4]` an entry for each word of a step."""
    if values.shape[1] < P.k // 32:
        values = _for_each_block(values, P)
    words = gl.zeros([P.box, P.k // 32, 4], gl.int32, _word_layout())
    return _parts(gl.broadcast(gl.convert_layout(values, _word_layout(), assert_trivial=True), words)[0])


@gluon.jit
def _factors(stored, rows, has_zero_points: gl.constexpr, P: gl.constexpr):
    """From `_load_scales` to the scale and the zero point of each word, in the `_parts` of a step."""
    scales, zeros = stored
    if P.format == "mxfp4":
        N: gl.constexpr = P.k // 32
        parts = gl.inline_asm_elementwise(
            _e8m0_code(N // 2), "=h," * N + "r", [scales.to(gl.int32)], (gl.bfloat16,) * N, True, 1
        )
        if N == 8:
            even, odd = (
                _join_four(parts[0], parts[2], parts[4], parts[6]),
                _join_four(parts[1], parts[3], parts[5], parts[7]),
            )
            joined = gl.join(even, odd)
        else:
            joined = _join_four(parts[0], parts[1], parts[2], parts[3])
        scales = _as_words(joined.reshape([P.box, 4, N]).permute([0, 2, 1]), P)
        return scales, scales
    else:
        BITS: gl.constexpr = 0x4300 if scales.dtype == gl.bfloat16 else 0x6400
        if has_zero_points:
            codes = (zeros >> (rows % 8 * 4)[:, None, None]) & 15
        else:
            codes = gl.full(scales.shape, 8, gl.int32, _word_layout())
        return _as_words(scales, P), _as_words((codes | BITS).to(gl.int16).to(scales.dtype, bitcast=True), P)


@gluon.jit
def _decode(words, scales, zeros, P: gl.constexpr):
    """`[outputs, inputs]` in the order of `reorder`."""
    words = gl.convert_layout(words, _word_layout(), assert_trivial=True)
    scales = gl.convert_layout(scales, _word_layout(), assert_trivial=True)
    zeros = gl.convert_layout(zeros, _word_layout(), assert_trivial=True)
    CODE: gl.constexpr = _MXFP4 if P.format == "mxfp4" else _int4_code(scales.dtype == gl.bfloat16)
    v = gl.inline_asm_elementwise(CODE, "=h," * 8 + "r,h,h", [words, scales, zeros], (scales.dtype,) * 8, True, 1)
    values = gl.join(_join_four(v[0], v[2], v[4], v[6]), _join_four(v[1], v[3], v[5], v[7]))
    return values.permute([0, 1, 3, 4, 2, 5]).reshape([P.box, 64])


@gluon.jit
def consume(Out, buffer, ring, stage, phase, place, operands, ME: gl.constexpr, P: gl.constexpr):
    x, weights, full, empty = ring
    expert, start, height, n = place
    w, _, _, alpha, limit = operands
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, P.m, 16])
    lanes = ME * P.box + gl.arange(0, P.box, gl.SliceLayout(1, gl.SliceLayout(2, _word_layout())))
    rows = weight_rows(n, lanes, 0, P), weight_rows(n, lanes, 1, P)
    coming = _load_scales(w, expert, rows[0], 0, P), _load_scales(w, expert, rows[1], 0, P)
    total = gl.zeros([2 * P.box, P.m], gl.float32, MMA)
    for step in range(P.steps):
        factors = [_factors(coming[side], rows[side], w.zero_points is not None, P) for side in (0, 1)]
        coming = _load_scales(w, expert, rows[0], step + 1, P), _load_scales(w, expert, rows[1], step + 1, P)
        mbarrier.wait(full.index(stage), phase)
        boxes = [weights.index((stage * P.boxes + ME) * 2 + side) for side in (0, 1)]
        words = [box.load(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])) for box in boxes]
        words = [_parts(side.reshape([P.box, P.k // 32, 4])) for side in words]
        pending = total
        for part in gl.static_range(P.k // 64):  # each is decoded while the one before is multiplied
            sides = [_decode(words[side][part], factors[side][0][part], factors[side][1][part], P) for side in (0, 1)]
            # Rows r and r + 8 of the operand lie in one thread, so that is where the two sides go.
            left = gl.join(sides[0], sides[1]).reshape([P.box // 8, 8, 64, 2]).permute([0, 3, 1, 2])
            left = gl.convert_layout(left.reshape([2 * P.box, 64]), gl.DotOperandLayout(0, MMA, 2), True)
            right = x.index(stage).slice(64 * part, 64, dim=1).permute([1, 0])
            pending = warpgroup_mma(left, right, pending, is_async=True)
            if part > 0 and part < P.k // 64 - 1:  # frees the registers of the part before
                pending = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[pending]))
        total = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(empty.index(stage))
        stage, phase = next_stage(stage, phase, P)

    first, second = gl.split(total.reshape([P.box // 8, 2, 8, P.m]).permute([3, 0, 2, 1]).reshape([P.m, P.box, 2]))
    outputs = ME * P.box + gl.arange(0, P.box, gl.SliceLayout(0, first.type.layout))
    first, second = add_biases(first, second, w, expert, n, outputs, P)
    if P.gate is None:
        store_tile(Out, buffer, first, start, height, 0, n + ME * P.box)
        store_tile(Out, buffer, second, start, height, 0, n + P.side + ME * P.box)
    else:
        hidden = reorder(activate(first, second, alpha, limit, P.gate))
        store_tile(Out, buffer, hidden, start, height, 0, n + ME * P.box)
    return stage, phase
