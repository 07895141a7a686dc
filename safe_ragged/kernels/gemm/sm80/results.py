"""What follows either main loop: LoRA's update, and the store."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .operands import chunk_layout


@gluon.jit
def update_operands(update, tile, columns, first, width, MMA: gl.constexpr, P: gl.constexpr):
    """For 16 ranks from `first` on: the factor as `[columns, 16]`, and the rows as `[16, m]`."""
    ranks = first + gl.arange(0, 16, gl.SliceLayout(0, gl.DotOperandLayout(0, MMA, 2)))[None, :]
    Factor = update.factor + (tile.expert.to(gl.int64) * P.rank + ranks) * width + columns[:, None]
    factor = gl.load(Factor, mask=ranks < P.rank, other=0)
    ranks = first + gl.arange(0, 16, gl.SliceLayout(1, gl.DotOperandLayout(1, MMA, 2)))[:, None]
    rows = gl.arange(0, P.m, gl.SliceLayout(0, gl.DotOperandLayout(1, MMA, 2)))[None, :]
    Rows = update.rows + (tile.start + rows).to(gl.int64) * P.rank + ranks
    return factor, gl.load(Rows, mask=(rows < tile.height) & (ranks < P.rank), other=0)


@gluon.jit
def store(Out, values, tile, first, end, row_stride, P: gl.constexpr):
    """`[m, any]`, to the columns from `first` on that lie before `end`."""
    LAYOUT: gl.constexpr = chunk_layout(values.shape[1], 8, P.warps)
    rows = gl.arange(0, P.m, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = first + gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    values = gl.convert_layout(values.to(Out.dtype.element_ty), LAYOUT)
    gl.store(
        Out + (tile.start + rows).to(gl.int64) * row_stride + columns, values, (rows < tile.height) & (columns < end)
    )
