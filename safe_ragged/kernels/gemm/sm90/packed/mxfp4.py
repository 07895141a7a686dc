"""MXFP4, from the checkpoint's words to bfloat16 in registers."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....weights import Format, Projection
from ....runtime import is_aligned
from .variant import row_pointers
from .words import word_layout

# Two E8M0 bytes to 16 bits each, `$0`; to bfloat16 factors of 2^126 times the scale, as far as that range goes, `$1`;
# and whether any scale in the warp is beyond it, `$2`.
_E8M0 = gl.constexpr(
    "{ .reg .b32 most, cut; .reg .pred p; mov.b32 most, 0x00800080; prmt.b32 $0, $3, 0, 0x4140;"
    "min.u16x2 cut, $0, most; mad.lo.u32 $1, cut, 128, 0x3F003F00;"
    "setp.ne.u32 p, cut, $0; vote.sync.any.pred p, p, -1; selp.b32 $2, 1, 0, p; }"
)


def why_not(projection: Projection, dtype: torch.dtype) -> str | None:
    """Two scales are one load."""
    scales = projection.scales
    if dtype != torch.bfloat16 or projection.shape[1] % 64:
        return "the rows are not bfloat16, or their width is no multiple of 64"
    if scales is None or scales.stride(0) % 2 or scales.stride(1) % 2 or not is_aligned(scales):
        return "the scales are not aligned"
    return None


def inputs_per_scale(format: Format) -> int:
    """A register has two scales, and the four threads of a quad share theirs."""
    return 8 * format.block[1]


@gluon.constexpr_function
def _code(thread):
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


@gluon.jit
def load_scales(w, expert, rows, step, P: gl.constexpr):
    Scales = row_pointers(w.scales, expert, rows)[:, None, None]
    quad = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, word_layout())))[None, :][:, None, :]
    # Opaque, or Triton 3.9 hoists its addresses to where a waiting warp has 24 registers, and spills them.
    quad = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [quad], gl.int32, False, 1)
    pairs = step * (P.k // 64) + quad % (P.k // 64)
    return gl.load(Scales.to(gl.pointer_type(gl.uint16)) + pairs, mask=pairs < P.n_in // 64, other=0)


@gluon.jit
def prepare_scales(stored, w, rows, P: gl.constexpr):
    return gl.inline_asm_elementwise(_E8M0, "=&r,=r,=r,r", [stored.to(gl.int32)], (gl.int32,) * 3, False, 1)


@gluon.jit
def decode(words, factors, PART: gl.constexpr):
    exponents, usual, has_large = factors
    operands = [words[2 * PART], words[2 * PART + 1], exponents, usual, has_large]
    return gl.inline_asm_elementwise(_code(PART), "=h," * 16 + "r,r,r,r,r", operands, (gl.bfloat16,) * 16, False, 1)
