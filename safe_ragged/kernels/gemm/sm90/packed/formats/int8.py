"""int8's codes."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ......weights import Projection
from ..variant import row_pointers
from . import common


def has_pairs(projection: Projection, dtype: torch.dtype) -> bool:
    return projection.format.block[1] >= projection.shape[1]


@gluon.jit
def load(w, expert, outs, ins, mask, P: gl.constexpr):
    stored = common.load(w, expert, outs, ins, mask, P)
    if w.zero_points is not None:
        Zeros = row_pointers(w.zero_points, expert, outs) + ins // P.block_in * w.zero_points.k_stride
        stored += (gl.load(Zeros, mask=mask, other=0),)
    return stored


@gluon.jit
def factors(stored, w, outs):
    return [its.to(gl.float32) for its in stored]


@gluon.jit
def values(words):
    v = common.bytes_above_2_23(words ^ -0x7F7F7F80)  # adds 128 to each byte
    return [v[i] - (2.0**23 + 128) for i in (0, 2, 1, 3)]
