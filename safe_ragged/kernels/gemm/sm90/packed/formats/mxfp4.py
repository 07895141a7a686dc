"""MXFP4's decoders. A scale goes into the factor that corrects its codes' exponents, or in e4m3 into those."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ......weights import Projection
from .....formats.codes import scale_value
from ..variant import row_pointers
from ..words import word_layout
from .common import e2m1_part, has_scales_in_parts, quad, return_part, scale_part, take_part, weight_types

# e4m3 holds all codes times 2^6, and exactly so down to this many binades lower.
_BINADES = gl.constexpr(11)


def reads(projection: Projection, dtype: torch.dtype) -> bool:
    return has_scales_in_parts(projection)


@gluon.jit
def load_scales(w, expert, rows, step, CODES: gl.constexpr, P: gl.constexpr):
    """Each thread of a quad has the two scales of one part."""
    Scales = row_pointers(w.scales, expert, rows)[:, None, None]
    parts = step * (P.k // 64) + quad() % (P.k // 64)
    return gl.load(Scales.to(gl.pointer_type(gl.uint16)) + parts, mask=parts < P.n_in // 64, other=0)


@gluon.constexpr_function
def _prepare(is_float16):
    """Two E8M0 bytes to 16 bits each, `$0`; to their factors, `$1`; and whether a scale in the warp is above 2, `$2`.

    No factor has the range for such a scale. One too small for float16 has only weights that round to 0.
    """
    code = "{ .reg .b32 bound, cut; .reg .pred p; mov.b32 bound, 0x00800080; prmt.b32 $0, $3, 0, 0x4140;"
    code += "min.u16x2 cut, $0, bound; setp.ne.u32 p, cut, $0; vote.sync.any.pred p, p, -1; selp.b32 $2, 1, 0, p;"
    if is_float16:
        code += "mov.b32 bound, 0x00620062; max.u16x2 cut, cut, bound;"
        return code + f"mad.lo.u32 $1, cut, 1024, {-0x00620062 * 1024 % 2**32}; }}"
    return code + "mad.lo.u32 $1, cut, 128, 0x3F003F00; }"


@gluon.jit
def prepare_scales(stored, w, rows, CODES: gl.constexpr, P: gl.constexpr):
    CODE: gl.constexpr = _prepare(P.is_float16)
    return gl.inline_asm_elementwise(CODE, "=&r,=r,=r,r", [stored.to(gl.int32)], (gl.int32,) * 3, False, 1)


@gluon.constexpr_function
def _scale_large(is_float16):
    """PTX for the rest of the scales above 2, whose bytes are in `pair`. Byte 255 becomes NaN."""
    code = "{ .reg .b32 c, rest; mov.b32 c, 0x00800080; max.u16x2 rest, pair, c;"
    if not is_float16:  # as infinity times 0
        code += "shl.b32 pair, rest, 7; mov.b32 c, 0; fma.rn.bf16x2 pair, pair, c, pair; mov.b32 c, 0x3F003F00;"
        return code + "mul.rn.bf16x2 pair, pair, c;" + scale_part(False) + "}"
    # A rest above 2^15 becomes 65504, and so does the usual factor. Together they take every code but 0 out of range.
    code += ".reg .b32 nan; mov.b32 c, 0x00FF00FF; set.eq.u32.f16x2 nan, pair, c; mov.b32 c, 0x00900090;"
    code += f"min.u16x2 rest, rest, c; mad.lo.u32 pair, rest, 1024, {-0x00710071 * 1024 % 2**32};"
    code += "mov.b32 c, 0x7BFF7BFF; min.u16x2 pair, pair, c; lop3.b32 usual, pair, 0x03FF03FF, usual, 0xEA;"
    return code + "or.b32 pair, pair, nan;" + scale_part(True) + "}"


@gluon.constexpr_function
def _code(thread, is_float16):
    """From a part's pairs and the results of `_prepare` to 16 values, with the scales of that `thread` of the quad."""
    code = f"{{ .reg .b32 a<8>, usual, pair; .reg .pred p; shfl.sync.idx.b32 usual, $25, {thread}, 0x1C1F, -1;"
    code += take_part() + f"setp.eq.u32 p, $26, 0; @p bra.uni done; shfl.sync.idx.b32 pair, $24, {thread}, 0x1C1F, -1;"
    return code + _scale_large(is_float16) + "done: mov.b32 pair, usual;" + scale_part(is_float16) + return_part() + "}"


@gluon.jit
def decode(words, factors, PART: gl.constexpr, CODES: gl.constexpr, P: gl.constexpr):
    operands = e2m1_part(words, PART, P) + factors
    TYPES: gl.constexpr = weight_types(P.is_float16, 16)
    CODE: gl.constexpr = _code(PART, P.is_float16)
    return gl.inline_asm_elementwise(CODE, "=h," * 16 + "r," * 10 + "r", operands, TYPES, False, 1)


@gluon.jit
def load_step(w, expert, rows, step, P: gl.constexpr):
    """The exponent of a thread's block in each part. Past the last input, the last one stands in."""
    Scales, first = row_pointers(w.scales, expert, rows), 8 * step + quad()
    return [gl.load(Scales + gl.minimum(first + i, P.n_in // 32 - 1)).to(gl.int32) for i in (0, 4)]


@gluon.jit
def survey(w, expert, rows, P: gl.constexpr):
    """An output's base is its highest exponent."""
    EACH: gl.constexpr = 8 if P.steps > 4 else 4
    steps = gl.arange(0, EACH, gl.SliceLayout(0, gl.SliceLayout(2, word_layout())))[None, :][:, :, None]
    Pairs = row_pointers(w.scales, expert, rows).to(gl.pointer_type(gl.uint16))
    highest = gl.zeros([P.box, 1, 4], gl.int32, word_layout())
    lowest = highest + 255
    for first in range(0, P.steps, EACH):
        stored = gl.load(Pairs + gl.minimum(4 * (first + steps) + quad(), P.n_in // 64 - 1)).to(gl.int32)
        highest = gl.maximum(highest, gl.max(gl.maximum(stored >> 8, stored & 255), 1, keep_dims=True))
        lowest = gl.minimum(lowest, gl.min(gl.minimum(stored >> 8, stored & 255), 1, keep_dims=True))
    base = gl.max(highest, 2, keep_dims=True)
    return base, base - lowest > _BINADES


@gluon.jit
def window(words, e, ceiling):
    """Of the blocks below `ceiling`, those that the highest one's base serves."""
    below, kept = [gl.where(its < ceiling, its, 0) for its in e], ()
    base = gl.max(gl.maximum(below[0], below[1]), 2, keep_dims=True)
    for i in gl.static_range(8):
        kept += (gl.where((e[i // 4] < ceiling) & (e[i // 4] >= base - _BINADES), words[i], 0),)
    return kept, base, base - _BINADES, gl.minimum(e[0], e[1]) < base - _BINADES


@gluon.jit
def byte_factors(stored, base, PART: gl.constexpr):
    return scale_value(base.to(gl.uint8)) * 2.0**-6


# Look the magnitudes of the word `$2` up in the table of eight bytes `$3` and `$4`.
_LOOK_UP = gl.constexpr(
    "{ .reg .b32 codes, low, high, a, signs; and.b32 codes, $2, 0x77777777; prmt.b32 low, $3, $4, codes;"
    "shr.u32 codes, codes, 16; prmt.b32 high, $3, $4, codes; shl.b32 signs, $2, 4;"
    "prmt.b32 a, low, high, 0x7531; lop3.b32 $1, $2, a, 0x80808080, 0xE4;"
    "prmt.b32 a, low, high, 0x6420; lop3.b32 $0, signs, a, 0x80808080, 0xE4; }"
)


@gluon.jit
def decode_bytes(words, e, rows, base, PART: gl.constexpr):
    low, high, registers = 0x6C686000 + (e[PART] - base) * 0x08080800, 0x7C787470 + (e[PART] - base) * 0x08080808, ()
    for i in gl.static_range(4 * PART, 4 * PART + 4):
        operands = [words[i], low, high]
        registers += gl.inline_asm_elementwise(_LOOK_UP, "=r,=r,r,r,r", operands, (gl.int32,) * 2, True, 1)
    return registers
