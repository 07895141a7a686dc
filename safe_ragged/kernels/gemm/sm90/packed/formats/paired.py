"""The decoder that stays in 16 bits, with a format's `PairDecoder`. Its rest must be the same along the sum."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....formats import pair_decoder
from ..words import cut_blocks
from .common import halves, room, row_type
from .general import of_word


@gluon.jit
def pair_factors(stored, outs, P: gl.constexpr):
    """From what `Codes.load` gives."""
    return pair_decoder(P.format).factors(
        stored[0], stored[1] if len(stored) == 2 else None, outs, row_type(P.is_float16), room(P.is_float16)
    )


@gluon.jit
def decode_word(word, factors, P: gl.constexpr):
    """Its weights, pair by pair."""
    weights, word = (), word.to(gl.uint32, bitcast=True)
    for j in gl.static_range(16 // P.bits):
        pair = pair_decoder(P.format).pair(word, factors, j, True, row_type(P.is_float16), room(P.is_float16))
        weights += halves(pair, P)
    return weights


@gluon.jit
def prepare_scales(stored, w, rows, CODES: gl.constexpr, P: gl.constexpr):
    """They take fewer registers as they are stored."""
    return [cut_blocks(its) for its in stored[: 1 if w.zero_points is None else 2]], rows[:, None, None]


@gluon.jit
def decode(words, factors, PART: gl.constexpr, CODES: gl.constexpr, P: gl.constexpr):
    weights = ()
    for word in gl.static_range(PART * P.bits // 2, (PART + 1) * P.bits // 2):
        weights += decode_word(words[word], pair_factors(of_word(factors[0], word, P), factors[1], P), P)
    return weights


@gluon.jit
def finish(sums, w, expert, rows, P: gl.constexpr):
    if pair_decoder(P.format).rest is not None:
        sums = sums * pair_decoder(P.format).rest(w, expert, rows, 0, True, P)[:, None] * 2.0 ** room(P.is_float16)
    return sums
