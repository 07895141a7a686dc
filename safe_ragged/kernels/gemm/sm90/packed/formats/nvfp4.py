"""NVFP4's codes, and its decoder. A code times its scale is exact in 16 bits, so the last factor waits for the sum."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ......weights import Projection
from .....formats.codes import e4m3_values
from ..variant import row_pointers
from ..words import cut_blocks, word_layout
from . import common
from .common import e2m1_part, quad, return_part, room, scale_part, take_part, weight_types


@gluon.jit
def _last_factors(w, expert, outs, P: gl.constexpr):
    return gl.load(row_pointers(w.factors, expert, outs // P.extra_out))


@gluon.jit
def load(w, expert, outs, ins, mask, P: gl.constexpr):
    return common.load(w, expert, outs, ins, mask, P)[0], _last_factors(w, expert, outs, P)


@gluon.jit
def factors(stored, w, outs):
    return (e4m3_values(stored[0].to(gl.int32)) * stored[1],)


def reads(projection: Projection, dtype: torch.dtype) -> bool:
    return common.has_scales_in_parts(projection)


@gluon.jit
def load_scales(w, expert, rows, step, CODES: gl.constexpr, P: gl.constexpr):
    """A thread has the four scales of every other part, and its neighbour has the rest."""
    Scales = row_pointers(w.scales, expert, rows)[:, None, None]
    pairs = gl.arange(0, P.k // 128, gl.SliceLayout(0, gl.SliceLayout(2, word_layout())))[None, :][:, :, None]
    parts = step * (P.k // 64) + 2 * pairs + quad() % 2
    return gl.load(Scales.to(gl.pointer_type(gl.int32)) + parts, mask=parts < P.n_in // 64, other=0)


@gluon.constexpr_function
def _prepare(is_float16):
    """The two bytes of `$1` that `$2` selects, times the largest power of two that keeps 448 in range, less `room`."""
    code = "{ .reg .b32 pair, a, b; .reg .b16 low, high; prmt.b32 pair, $1, 0, $2; cvt.u16.u32 low, pair;"
    code += "cvt.rn.f16x2.e4m3x2 pair, low;"
    if is_float16:
        return code + "mov.b32 a, 0x58005800; mul.rn.f16x2 $0, pair, a; }"
    code += "mov.b32 {low, high}, pair; cvt.f32.f16 a, low; cvt.f32.f16 b, high;"
    power = f"0f{127 + 118 - room(False) << 23:08X}"
    return code + f"mul.rn.f32 a, a, {power}; mul.rn.f32 b, b, {power}; cvt.rn.bf16x2.f32 $0, b, a; }}"


@gluon.jit
def prepare_scales(stored, w, rows, CODES: gl.constexpr, P: gl.constexpr):
    """A word's 32 inputs have two scales: one for the first two threads of a quad, and one for the others."""
    operands = [stored, 0x20 + 0x11 * (quad() // 2)]
    return cut_blocks(gl.inline_asm_elementwise(_prepare(P.is_float16), "=r,r,r", operands, gl.int32, True, 1))


@gluon.constexpr_function
def _code(thread, is_float16):
    code = f"{{ .reg .b32 a<8>, pair; shfl.sync.idx.b32 pair, $24, {thread}, 0x1E1F, -1;"
    return code + take_part() + scale_part(is_float16) + return_part() + "}"


@gluon.jit
def decode(words, factors, PART: gl.constexpr, CODES: gl.constexpr, P: gl.constexpr):
    operands = e2m1_part(words, PART, P) + (factors[PART // 2],)  # noqa: RUF005
    TYPES: gl.constexpr = weight_types(P.is_float16, 16)
    CODE: gl.constexpr = _code(PART % 2, P.is_float16)
    return gl.inline_asm_elementwise(CODE, "=h," * 16 + "r," * 8 + "r", operands, TYPES, False, 1)


@gluon.jit
def finish(sums, w, expert, rows, P: gl.constexpr):
    """Apart from their `room`, the decoded weights are 2^7 times too small in float16, and 2^8 times in bfloat16."""
    factors = _last_factors(w, expert, rows, P) * (128.0 if P.is_float16 else 256.0)
    return sums * factors[:, None] * 2.0 ** room(P.is_float16)
