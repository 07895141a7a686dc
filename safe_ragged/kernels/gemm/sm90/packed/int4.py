"""int4, from the checkpoint's words to 16-bit values in registers."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....weights import Format, Projection
from .variant import row_pointers
from .words import cut_blocks, word_layout


def why_not(projection: Projection, dtype: torch.dtype) -> str | None:
    n_in, group = projection.shape[1], projection.format.block[1]
    if projection.scales is None or projection.scales.dtype != dtype:
        return "the scales do not have the dtype of the rows"
    # A step that passes the last input must end a group there, or that group's scale would reach the padding.
    if n_in % 32 or not ((group in (32, 64, 128) and group < n_in) or group % 256 == 0):
        return "there are neither several groups of 32, 64 or 128, nor groups of a multiple of 256"
    return None


def inputs_per_scale(format: Format) -> int:
    return format.block[1]


@gluon.jit
def load_scales(w, expert, rows, step, P: gl.constexpr):
    Scales = row_pointers(w.scales, expert, rows)[:, None, None]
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
def prepare_scales(stored, w, rows, P: gl.constexpr):
    scales, zeros = stored
    BITS: gl.constexpr = 0x4300 if scales.dtype == gl.bfloat16 else 0x6400
    if w.zero_points is not None:
        codes = (zeros >> (rows % 8 * 4)[:, None, None]) & 15
    else:
        codes = gl.full(scales.shape, 8, gl.int32, word_layout())
    return cut_blocks(scales), cut_blocks((codes | BITS).to(gl.int16).to(scales.dtype, bitcast=True))


@gluon.constexpr_function
def _code(is_bfloat16):
    """A nibble in the low bits of 128, or in float16 of 1,024, adds to that number. So does the zero point, `$10`."""
    kind, bits = ("bf16x2", 0x43004300) if is_bfloat16 else ("f16x2", 0x64006400)
    code = "{ .reg .b32 a, scale, zero; mov.b32 scale, {$9, $9}; mov.b32 zero, {$10, $10};"
    for j in range(4):
        code += f"shr.u32 a, $8, {4 * j}; lop3.b32 a, a, 0xF000F, {bits}, 0xEA; sub.rn.{kind} a, a, zero;"
        code += f"mul.rn.{kind} a, a, scale; mov.b32 {{${2 * j}, ${2 * j + 1}}}, a;"
    return code + "}"


@gluon.jit
def _decode_word(words, factors, BLOCK: gl.constexpr):
    scales, zeros = factors
    RUN: gl.constexpr = BLOCK * len(scales) // len(words)
    scale = scales[RUN]
    CODE: gl.constexpr = _code(scale.dtype == gl.bfloat16)
    operands = [words[BLOCK], scale, zeros[RUN]]
    return gl.inline_asm_elementwise(CODE, "=h," * 8 + "r,h,h", operands, (scale.dtype,) * 8, True, 1)


@gluon.jit
def decode(words, factors, PART: gl.constexpr):
    return _decode_word(words, factors, 2 * PART) + _decode_word(words, factors, 2 * PART + 1)
