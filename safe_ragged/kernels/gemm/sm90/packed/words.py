"""How a thread of Hopper's packed kernel holds its codes.

The four threads of a quad each take one word from every chunk of 16 bytes. Of the `n` registers that a word becomes,
number `j` gets every `n`th code from code `j` on. That takes the fewest instructions, but puts the inputs in another
order than the tensor cores assume. `staging.reorder` gives the rows that order.

In `mixed`, a thread takes one whole chunk of every four, so that its words share their scale. The staging kernel loads
the rows accordingly. That order spans 128 inputs, so it pads them to a multiple of 128.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def word_layout():
    """Of `[outputs, chunks, threads of a quad]`."""
    return gl.BlockedLayout([1, 1, 1], [8, 1, 4], [4, 1, 1], [2, 1, 0])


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
def concatenate(tiles, FIRST: gl.constexpr, N: gl.constexpr):
    """`N` of a tuple of matrices, side by side."""
    if N == 1:
        return tiles[FIRST]
    else:
        both = gl.join(concatenate(tiles, FIRST, N // 2), concatenate(tiles, FIRST + N // 2, N // 2))
        return both.permute([0, 2, 1]).reshape([both.shape[0], 2 * both.shape[1]])


@gluon.jit
def _block(v, FIRST: gl.constexpr):
    lows = gl.join(gl.join(v[FIRST], v[FIRST + 4]), gl.join(v[FIRST + 2], v[FIRST + 6]))
    highs = gl.join(gl.join(v[FIRST + 1], v[FIRST + 5]), gl.join(v[FIRST + 3], v[FIRST + 7]))
    return gl.join(lows, highs).permute([0, 1, 3, 4, 2, 5]).reshape([v[0].shape[0], 32])


@gluon.jit
def arrange(v):
    """From a thread's 16 weights, pair by pair, to `[outputs, 64]` in the order of `reorder`."""
    return gl.join(_block(v, 0), _block(v, 8)).permute([0, 2, 1]).reshape([v[0].shape[0], 64])
