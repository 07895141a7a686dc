"""Moving and summing rows in PyTorch. Every sum has a fixed order, so results repeat bit for bit."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.rows import upcast


def take(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]` for a vector of indices, with zeros for one outside `x`."""
    if x.shape[0] == 0:
        return x.new_zeros((index.shape[0], x.shape[1]))
    outside = (index < 0) | (index >= x.shape[0])
    return x.index_select(0, index.masked_fill(outside, 0)).index_fill_(0, outside.nonzero()[:, 0], 0)


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    """`total[index] += rows`, where an index may repeat. Each of the two ways has a fixed order only on its device."""
    if total.is_cpu:
        total.index_add_(0, index, rows)
    else:
        total.index_put_((index,), rows, accumulate=True)


def combine(rows: Tensor, row_indx: Tensor, weights: Tensor | None) -> Tensor:
    """Return `[tokens, columns]`: the sum over `j` of `weights[token, j] * rows[row_indx[token, j]]`."""
    out = upcast(rows.new_zeros((row_indx.shape[0], rows.shape[1])))
    for j, index in enumerate(row_indx.T):
        if weights is None:
            out += take(rows, index)
        else:
            out.addcmul_(take(rows, index), torch.where(index >= 0, weights[:, j], 0)[:, None])
    return out.to(rows.dtype)


def spread(x: Tensor, gather: Tensor, scale: Tensor | None) -> Tensor:
    """Return `[rows, columns]`: `x[gather[row]] * scale[row]`, and zeros for an index outside `x`."""
    rows = take(x, gather)
    if scale is not None:
        rows = (upcast(rows) * torch.where(gather >= 0, scale, 0)[:, None]).to(x.dtype)
    return rows.contiguous()


def sum_into_sources(rows: Tensor, gather: Tensor, n_sources: int) -> Tensor:
    """Return `[n_sources, columns]`: each row added to the one that it was gathered from."""
    index = torch.where((gather >= 0) & (gather < n_sources), gather, n_sources).long()
    total = upcast(rows.new_zeros((n_sources + 1, rows.shape[1])))
    add_rows(total, index, upcast(rows))
    return total[:-1].to(rows.dtype, copy=True)


def slot_dots(x: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """Return `[tokens, k]`, in float32 or wider: `x[token] . table[index[token, j]]`, and 0 where the index is -1."""
    x = upcast(x)
    out = x.new_zeros(index.shape)
    for j, column in enumerate(index.T):
        out[:, j] = torch.where(column >= 0, (x * take(table, column)).sum(1), 0)
    return out
