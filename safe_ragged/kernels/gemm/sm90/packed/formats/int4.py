"""int4's codes, and its decoder to e4m3."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ......weights import Projection
from ..variant import row_pointers
from ..words import word_layout
from . import common


@gluon.jit
def load(w, expert, outs, ins, mask, P: gl.constexpr):
    stored = common.load(w, expert, outs, ins, mask, P)
    if w.zero_points is not None:
        Zeros = row_pointers(w.zero_points, expert, outs // 8) + ins // P.block_in * w.zero_points.k_stride
        stored += (gl.load(Zeros, mask=mask, other=0),)
    return stored


@gluon.jit
def _zero_points(words, outs):
    return (words >> (outs % 8 * 4)) & 15


@gluon.jit
def factors(stored, w, outs):
    found = (stored[0].to(gl.float32),)
    if w.zero_points is not None:
        found += ((_zero_points(stored[1], outs) - 8).to(gl.float32),)
    return found


@gluon.jit
def values(words):
    v = common.bytes_above_2_23(words & 0x0F0F0F0F) + common.bytes_above_2_23((words >> 4) & 0x0F0F0F0F)
    return [v[i] - (2.0**23 + 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]


def has_pairs(projection: Projection, dtype: torch.dtype) -> bool:
    """GPTQ and AWQ store float16 scales whatever the model's dtype."""
    return projection.scales is not None and projection.scales.dtype in (dtype, torch.float16)


def has_one_scale_a_part(projection: Projection) -> bool:
    return projection.format.block[1] % 128 == 0 or projection.format.block[1] >= projection.shape[1]


@gluon.jit
def load_step(w, expert, rows, step, P: gl.constexpr):
    """Past the last part, that one stands in."""
    return [load(w, expert, rows, 128 * gl.minimum(2 * step + i, (P.n_in - 1) // 128), True, P) for i in (0, 1)]


@gluon.jit
def byte_factors(stored, base, PART: gl.constexpr):
    return stored[PART][0].to(gl.float32) * 512


# From four codes `$1`, a byte each, to e4m3's lowest numbers, which are the multiples of 2^-9. Each byte of `$2` is 128
# plus the zero point, and of `$3` 128 less it. One difference has the sign, and either can have the magnitude.
_DIFFERENCES = gl.constexpr(
    "{ .reg .b32 below, above, mask; sub.u32 below, $2, $1; add.u32 above, $3, $1; prmt.b32 mask, below, 0, 0xBA98;"
    "or.b32 mask, mask, 0x80808080; lop3.b32 $0, below, above, mask, 0xE4; }"
)


@gluon.jit
def decode_bytes(words, stored, rows, base, PART: gl.constexpr):
    own = stored[PART]
    zeros = _zero_points(own[1], rows) if len(own) == 2 else gl.full(rows.shape, 8, gl.int32, word_layout())
    biased, registers = [(128 + zeros) * 0x01010101, (128 - zeros) * 0x01010101], ()
    for i in gl.static_range(8):
        operands = [(words[4 * PART + i // 2] >> i % 2 * 4) & 0x0F0F0F0F, biased[0], biased[1]]
        difference = gl.inline_asm_elementwise(_DIFFERENCES, "=r,r,r,r", operands, gl.int32, True, 1)
        registers += (difference,)  # type: ignore[assignment]
    return registers
