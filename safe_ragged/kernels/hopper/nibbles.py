"""MXFP4 and int4, from the checkpoint's words to 16-bit values in registers.

A thread takes one word of eight codes from each block of 32 inputs. Nibbles `j` and `j + 4` of it make a pair in one
step, which puts the inputs in another order than the tensor cores assume. `staging.reorder` gives the rows that order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .pipeline import row_pointers

# Two E8M0 bytes to 16 bits each, `$0`; to bfloat16 factors of 2^126 times the scale, as far as that range goes, `$1`;
# and whether any scale in the warp is beyond it, `$2`.
_E8M0 = gl.constexpr(
    "{ .reg .b32 most, cut; .reg .pred p; mov.b32 most, 0x00800080; prmt.b32 $0, $3, 0, 0x4140;"
    "min.u16x2 cut, $0, most; mad.lo.u32 $1, cut, 128, 0x3F003F00;"
    "setp.ne.u32 p, cut, $0; vote.sync.any.pred p, p, -1; selp.b32 $2, 1, 0, p; }"
)


@gluon.constexpr_function
def _mxfp4_code(thread):
    """From two words and the results of `_E8M0` to 16 values. Their scales are those of `thread` in the quad."""
    code = "{ .reg .b32 a<8>, upper, usual, pair, s<2>, c; .reg .b16 low, high; .reg .pred p;"
    code += f"shfl.sync.idx.b32 usual, $19, {thread}, 0x1C1F, -1;"
    to_scales = "mov.b32 {low, high}, pair; mov.b32 s0, {low, low}; mov.b32 s1, {high, high};"
    scale_all = to_scales + "".join(f"mul.rn.bf16x2 a{i}, a{i}, s{i // 4};" for i in range(8))
    for i in range(8):
        # One product moves a nibble's sign to bit 15 and its magnitude to bits 6 to 8: a bfloat16 2^126 too small.
        code += f"shr.u32 upper, ${16 + i // 4}, {i % 4 // 2 * 8}; and.b32 a{i}, upper, {0xF000F << i % 2 * 4};"
        code += f"mul.lo.u32 a{i}, a{i}, {0x1040 >> i % 2 * 4}; and.b32 a{i}, a{i}, 0x81C081C0;"
    # Scales above 2 are rare, and take another factor first. Byte 255 gives infinity, and that times 0 is NaN.
    code += f"setp.eq.u32 p, $20, 0; @p bra.uni done; shfl.sync.idx.b32 pair, $18, {thread}, 0x1C1F, -1;"
    code += "mov.b32 c, 0x00800080; max.u16x2 pair, pair, c; shl.b32 pair, pair, 7; mov.b32 c, 0;"
    code += "fma.rn.bf16x2 pair, pair, c, pair; mov.b32 c, 0x3F003F00; mul.rn.bf16x2 pair, pair, c;" + scale_all
    code += "done: mov.b32 pair, usual;" + scale_all
    return code + "".join(f"mov.b32 {{${2 * i}, ${2 * i + 1}}}, a{i};" for i in range(8)) + "}"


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
def word_layout():
    """Of `[outputs, blocks of 32 inputs, threads of a quad]`."""
    return gl.BlockedLayout([1, 1, 1], [8, 1, 4], [4, 1, 1], [2, 1, 0])


@gluon.jit
def load_scales(w, expert, rows, step, P: gl.constexpr):
    """A step's scales and zero points for one side, as they are stored. Past the last input they are 0."""
    Scales = row_pointers(w.scales, expert, rows)[:, None, None]
    if P.format == "mxfp4":
        quad = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, word_layout())))[None, :][:, None, :]
        # Opaque, or Triton 3.9 hoists its addresses to where a waiting warp has 24 registers, and spills them.
        quad = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [quad], gl.int32, False, 1)
        pairs = step * (P.k // 64) + quad % (P.k // 64)
        scales = gl.load(Scales.to(gl.pointer_type(gl.uint16)) + pairs, mask=pairs < P.n_in // 64, other=0)
        zeros = scales
    else:
        RUN: gl.constexpr = P.block_in if P.block_in < P.k and P.block_in < P.n_in else P.k
        runs = gl.arange(0, P.k // RUN, gl.SliceLayout(0, gl.SliceLayout(2, word_layout())))[None, :][:, :, None]
        inputs = step * P.k + runs * RUN
        scales = gl.load(Scales + inputs // P.block_in, mask=inputs < P.n_in, other=0)
        zeros = scales
        if w.zero_points is not None:
            Zeros = row_pointers(w.zero_points, expert, rows // 8)[:, None, None]
            zeros = gl.load(Zeros + inputs // P.block_in * w.zero_points.k_stride, mask=inputs < P.n_in, other=0)
    return scales, zeros


@gluon.jit
def cut_blocks(tile):
    """Cut `[outputs, n, threads]` into a tuple of `n`."""
    if tile.shape[1] == 1:
        return (gl.convert_layout(tile, word_layout(), True),)
    else:
        halves = tile.reshape([tile.shape[0], 2, tile.shape[1] // 2, tile.shape[2]])
        first, second = gl.split(halves.permute([0, 2, 3, 1]))
        return cut_blocks(first) + cut_blocks(second)


@gluon.jit
def prepare_scales(stored, rows, has_zero_points: gl.constexpr, P: gl.constexpr):
    """From `load_scales` to what `decode` takes."""
    scales, zeros = stored
    if P.format == "mxfp4":
        return gl.inline_asm_elementwise(_E8M0, "=&r,=r,=r,r", [scales.to(gl.int32)], (gl.int32,) * 3, False, 1)
    else:
        BITS: gl.constexpr = 0x4300 if scales.dtype == gl.bfloat16 else 0x6400
        if has_zero_points:
            codes = (zeros >> (rows % 8 * 4)[:, None, None]) & 15
        else:
            codes = gl.full(scales.shape, 8, gl.int32, word_layout())
        return cut_blocks(scales), cut_blocks((codes | BITS).to(gl.int16).to(scales.dtype, bitcast=True))


@gluon.jit
def _arrange(v, FIRST: gl.constexpr, P: gl.constexpr):
    """From the eight values of each word, pair by pair, to `[outputs, 32]` in the order of `reorder`."""
    lows = gl.join(gl.join(v[FIRST], v[FIRST + 4]), gl.join(v[FIRST + 2], v[FIRST + 6]))
    highs = gl.join(gl.join(v[FIRST + 1], v[FIRST + 5]), gl.join(v[FIRST + 3], v[FIRST + 7]))
    return gl.join(lows, highs).permute([0, 1, 3, 4, 2, 5]).reshape([P.box, 32])


@gluon.jit
def _int4_word(words, factors, BLOCK: gl.constexpr):
    RUN: gl.constexpr = BLOCK * len(factors[0]) // len(words)
    operands = [words[BLOCK], factors[0][RUN], factors[1][RUN]]
    CODE: gl.constexpr = _int4_code(operands[1].dtype == gl.bfloat16)
    return gl.inline_asm_elementwise(CODE, "=h," * 8 + "r,h,h", operands, (operands[1].dtype,) * 8, True, 1)


@gluon.jit
def decode(words, factors, PART: gl.constexpr, P: gl.constexpr):
    """`[outputs, 64]`: the weights in blocks `2 * PART` and `2 * PART + 1` of a step."""
    if P.format == "mxfp4":
        operands = [words[2 * PART], words[2 * PART + 1], factors[0], factors[1], factors[2]]
        v = gl.inline_asm_elementwise(
            _mxfp4_code(PART), "=h," * 16 + "r,r,r,r,r", operands, (gl.bfloat16,) * 16, False, 1
        )
    else:
        v = _int4_word(words, factors, 2 * PART) + _int4_word(words, factors, 2 * PART + 1)
    return gl.join(_arrange(v, 0, P), _arrange(v, 8, P)).permute([0, 2, 1]).reshape([P.box, 64])
