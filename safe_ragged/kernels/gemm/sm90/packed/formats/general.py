"""The decoder for any format and scale: a code times its scale in float32, rounded once to the rows' dtype.

That dtype holds every code. If it holds the scales too, one product in 16 bits gives the same two weights.
"""

import math

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ......weights import Projection
from .....formats.pairs import times, twice
from ..words import cut_blocks, word_layout
from .common import from_quad, halves, quad, row_type


def inputs_per_scale(projection: Projection, dtype: torch.dtype) -> int:
    block, n_in = projection.format.block[1], projection.shape[1]
    run = math.gcd(256, block if block < n_in else 0, n_in if dtype == torch.float16 else 0)
    return 128 if run == 32 else run  # see `_is_shared`


@gluon.constexpr_function
def _run(block, step, n_in, is_float16, chunk):
    """A thread loads a scale for so many inputs. In smaller blocks, each thread of a quad has its own.

    In float16 a run ends with the inputs. Times a scale, the padding could be infinite, and its product with 0 NaN.
    """
    return max(math.gcd(block, step, n_in if is_float16 else 0), chunk)


@gluon.constexpr_function
def _is_shared(block, run):
    """Whether each thread of a quad loads the scale of one in four runs, and hands it to the others."""
    return run == 32 and block % run == 0


@gluon.jit
def load_scales(w, expert, rows, step, CODES: gl.constexpr, P: gl.constexpr):
    CHUNK: gl.constexpr = 128 // P.bits
    RUN: gl.constexpr = _run(P.block_in, P.k, P.n_in, P.is_float16, CHUNK)
    SPAN: gl.constexpr = 4 * RUN if _is_shared(P.block_in, RUN) else RUN
    COUNT: gl.constexpr = (P.k + SPAN - 1) // SPAN
    spans = gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(2, word_layout())))[None, :][:, :, None]
    inputs = step * P.k + spans * SPAN
    if SPAN > RUN or P.block_in % CHUNK != 0:
        inputs += quad() * (SPAN // 4 if SPAN > RUN else CHUNK // 4)
    return CODES.load(w, expert, rows[:, None, None], inputs, inputs < P.n_in, P)


@gluon.constexpr_function
def _holds(dtype, scale_dtype):
    """uint8 means E8M0."""
    return scale_dtype == dtype or (scale_dtype, dtype) == (gl.uint8, gl.bfloat16)


@gluon.jit
def prepare_scales(stored, w, rows, CODES: gl.constexpr, P: gl.constexpr):
    """A lone scale that the rows' dtype holds becomes a pair."""
    factors = CODES.factors(stored, w, rows[:, None, None])
    if len(stored) == 1 and _holds(row_type(P.is_float16), stored[0].dtype):
        factors = (twice(factors[0].to(row_type(P.is_float16))),)
    return [cut_blocks(factor) for factor in factors]


@gluon.jit
def of_word(loaded, WORD: gl.constexpr, P: gl.constexpr):
    """From each tuple of a step's scales, as `load_scales` spreads them, that of one word."""
    RUN: gl.constexpr = _run(P.block_in, P.k, P.n_in, P.is_float16, 128 // P.bits)
    NUMBER: gl.constexpr = WORD * 128 // P.bits // RUN
    if _is_shared(P.block_in, RUN):
        return [from_quad(spans[NUMBER // 4], NUMBER % 4) for spans in loaded]
    else:
        return [runs[NUMBER] for runs in loaded]


@gluon.jit
def _as_pair(low, high, P: gl.constexpr):
    CODE: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if P.is_float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [low, high], gl.uint32, True, 1)


@gluon.jit
def weigh_pair(low, high, low_factors, high_factors, P: gl.constexpr):
    """From two codes, each with its `factors`, to two weights in one register."""
    if len(low_factors) == 2:
        low, high = low - low_factors[1], high - high_factors[1]
    return halves(_as_pair(low * low_factors[0], high * high_factors[0], P), P)


@gluon.jit
def decode(words, factors, PART: gl.constexpr, CODES: gl.constexpr, P: gl.constexpr):
    weights = ()
    for word in gl.static_range(PART * P.bits // 2, (PART + 1) * P.bits // 2):
        values, own = CODES.values(words[word]), of_word(factors, word, P)
        for j in gl.static_range(16 // P.bits):
            low, high = values[2 * j], values[2 * j + 1]
            if own[0].dtype == gl.uint32:
                weights += halves(times(_as_pair(low, high, P), own[0], row_type(P.is_float16)), P)
            else:
                weights += weigh_pair(low, high, own, own, P)
    return weights
