"""The decoder for any format and scale: a code times its scale in float32, rounded once to the rows' dtype."""

import math

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ......weights import Projection
from ..words import cut_blocks, word_layout
from .common import from_quad, quad, weight_types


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


@gluon.jit
def prepare_scales(stored, w, rows, CODES: gl.constexpr, P: gl.constexpr):
    return [cut_blocks(factor) for factor in CODES.factors(stored, w, rows[:, None, None])]


@gluon.jit
def of_word(loaded, WORD: gl.constexpr, P: gl.constexpr):
    """From each tuple of a step's scales, as `load_scales` spreads them, that of one word."""
    RUN: gl.constexpr = _run(P.block_in, P.k, P.n_in, P.is_float16, 128 // P.bits)
    NUMBER: gl.constexpr = WORD * 128 // P.bits // RUN
    if _is_shared(P.block_in, RUN):
        return [from_quad(spans[NUMBER // 4], NUMBER % 4) for spans in loaded]
    else:
        return [runs[NUMBER] for runs in loaded]


@gluon.constexpr_function
def _narrow(is_float16):
    return f"{{ .reg .b32 a; cvt.rn.{'f' if is_float16 else 'bf'}16x2.f32 a, $3, $2; mov.b32 {{$0, $1}}, a; }}"


@gluon.jit
def weigh_pair(low, high, low_factors, high_factors, P: gl.constexpr):
    """From two codes, each with its `factors`, to two weights in one register."""
    if len(low_factors) == 2:
        low, high = low - low_factors[1], high - high_factors[1]
    CODE: gl.constexpr = _narrow(P.is_float16)
    operands = [low * low_factors[0], high * high_factors[0]]
    return gl.inline_asm_elementwise(CODE, "=h,=h,r,r", operands, weight_types(P.is_float16, 2), True, 1)


@gluon.jit
def decode(words, factors, PART: gl.constexpr, CODES: gl.constexpr, P: gl.constexpr):
    weights = ()
    for word in gl.static_range(PART * P.bits // 2, (PART + 1) * P.bits // 2):
        values, own = CODES.values(words[word]), of_word(factors, word, P)
        for j in gl.static_range(16 // P.bits):
            weights += weigh_pair(values[2 * j], values[2 * j + 1], own, own, P)
    return weights
