"""Kernels that move and sum rows. Every sum has a fixed order, so results repeat bit for bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.layouts import Slices
from .runtime import cdiv, empty, launch, power_of_two, replayed, strides
from .runtime.dependent import await_inputs
from .slots import id_scalars, load_experts


def _column_block(n_columns: int, most: int = 1024) -> int:
    return min(power_of_two(n_columns, 256), most)


@triton.jit
def slice_span(start, size, n_rows):
    """A slice's first row and row count, cut to the rows that exist."""
    exists = (start >= 0) & (start < n_rows) & (size > 0)
    return tl.where(exists, start, 0), tl.where(exists, tl.minimum(size, n_rows - start), 0)


@triton.jit(do_not_specialize=["n_rows"])
def combine_kernel(
    Out, Rows, RowOf, Weights, weight_token_stride, weight_rank_stride, n_rows, n_columns,
    K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for j in tl.range(0, K, loop_unroll_factor=max(min(K, 8), 1)):
        row = tl.load(RowOf + token * K + j)
        kept = (row >= 0) & (row < n_rows)
        Row = Rows + row.to(tl.int64) * n_columns + columns
        # A row is read once, and others may still be in L2.
        term = tl.load(Row, mask=kept & (columns < n_columns), other=0, eviction_policy="evict_first")
        if Weights is None:
            total += term.to(tl.float32)
        else:
            at = token * weight_token_stride + tl.cast(j, tl.int64) * weight_rank_stride
            weight = tl.load(Weights + at)
            total += term.to(tl.float32) * tl.where(kept, weight.to(tl.float32), 0.0)
    tl.store(Out + token * n_columns + columns, total, mask=columns < n_columns)


@replayed
def combine(rows: Tensor, row_indx: Tensor, weights: Tensor | None) -> Tensor:
    """Return `[tokens, columns]`: the sum over `j` of `weights[token, j] * rows[row_indx[token, j]]`."""
    (n_tokens, k), n_columns = row_indx.shape, rows.shape[1]
    out = empty(rows, (n_tokens, n_columns))
    block = _column_block(n_columns, 256 if n_tokens <= 128 else 1024)
    rows, row_indx = rows.contiguous(), row_indx.contiguous()
    launch(
        combine_kernel, (n_tokens, cdiv(n_columns, block)), out, rows, row_indx, weights,
        *strides(weights, 2), rows.shape[0], n_columns,
        K=k, BLOCK=block, num_warps=block // 256,
    )  # fmt: skip
    return out


@triton.jit
def _load_rows(X, Gather, Scale, rows, is_row, columns, row_stride, column_stride, n_sources, n_columns):
    """`x[gather[rows], columns] * scale[rows]`, with zeros for all that does not exist."""
    sources = rows
    if Gather is not None:
        sources = tl.load(Gather + rows, mask=is_row, other=-1)
        is_row = is_row & (sources >= 0) & (sources < n_sources)
    at = sources.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    values = tl.load(X + at, mask=is_row[:, None] & (columns < n_columns)[None, :], other=0)
    if Scale is not None:
        values = values.to(tl.float32) * tl.load(Scale + rows, mask=is_row, other=0).to(tl.float32)[:, None]
    return values


@triton.jit(do_not_specialize=["n_rows", "n_sources"])
def spread_kernel(
    Out, X, Gather, Scale, row_stride, column_stride, n_rows, n_sources, n_columns,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    for start in range(0, n_columns, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _load_rows(
            X, Gather, Scale, rows, rows < n_rows, columns, row_stride, column_stride, n_sources, n_columns
        )
        inside = (rows < n_rows)[:, None] & (columns < n_columns)[None, :]
        tl.store(Out + rows.to(tl.int64)[:, None] * n_columns + columns[None, :], values, mask=inside)


@replayed
def spread(x: Tensor, gather: Tensor, scale: Tensor | None) -> Tensor:
    """Return `[rows, columns]`: `x[gather[row]] * scale[row]`, and zeros for an index outside `x`."""
    n_rows, n_columns = gather.shape[0], x.shape[1]
    out = empty(x, (n_rows, n_columns))
    launch(
        spread_kernel, (cdiv(n_rows, 4), 1), out, x, gather.contiguous(), scale, *x.stride(), n_rows, *x.shape,
        ROWS=4, BLOCK=_column_block(n_columns), num_warps=4,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["n_rows"])
def spread_tokens_kernel(
    Out, X, RowOf, Weights, row_stride, column_stride, weight_token_stride, weight_rank_stride, n_rows, n_columns,
    K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    for start in range(0, n_columns, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        at = token * row_stride + columns.to(tl.int64) * column_stride
        values = tl.load(X + at, mask=columns < n_columns)
        for j in tl.range(0, K, loop_unroll_factor=max(min(K, 8), 1)):
            row = tl.load(RowOf + token * K + j)
            inside = (row >= 0) & (row < n_rows) & (columns < n_columns)
            scaled = values
            if Weights is not None:
                Weight = Weights + token * weight_token_stride + tl.cast(j, tl.int64) * weight_rank_stride
                scaled = values.to(tl.float32) * tl.load(Weight).to(tl.float32)
            tl.store(Out + row.to(tl.int64) * n_columns + columns, scaled, mask=inside)


def spread_tokens(x: Tensor, row_indx: Tensor, weights: Tensor | None) -> Tensor:
    """Return `[tokens * k, columns]`, with `x[token] * weights[token, j]` in row `row_indx[token, j]`.

    Other rows are left unwritten. It reads each token once, where `spread` reads it for each of its rows.
    """
    (n_tokens, k), n_columns = row_indx.shape, x.shape[1]
    out = empty(x, (n_tokens * k, n_columns))
    block = _column_block(n_columns)
    launch(
        spread_tokens_kernel, (n_tokens, 1), out, x, row_indx, weights, *x.stride(), *strides(weights, 2), *out.shape,
        K=k, BLOCK=block, num_warps=block // 256,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["n_rows", "n_sources"])
def slice_sum_kernel(
    Out, X, Gather, Sizes, Offs, row_stride, column_stride, n_rows, n_sources, n_columns,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    i = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, size = slice_span(tl.load(Offs + i), tl.load(Sizes + i), n_rows)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(0, size, ROWS):
        rows = first + tl.arange(0, ROWS)
        total += _load_rows(
            X, Gather, None, start + rows, rows < size, columns, row_stride, column_stride, n_sources, n_columns
        ).to(tl.float32)
    tl.store(Out + i.to(tl.int64) * n_columns + columns, tl.sum(total, 0), mask=columns < n_columns)


@replayed
def slice_sum(x: Tensor, sizes: Tensor, offs: Tensor, gather: Tensor | None) -> Tensor:
    """Return `[slices, columns]`: the sum over each slice of the rows of `x[gather]`."""
    n_slices, n_rows, n_columns = sizes.shape[0], (x if gather is None else gather).shape[0], x.shape[1]
    out = empty(x, (n_slices, n_columns))
    rows, block = (8, 512) if n_rows <= 16 * n_slices else (64, 64)
    launch(
        slice_sum_kernel, (n_slices, cdiv(n_columns, block)), out, x, gather, sizes, offs, *x.stride(), n_rows,
        *x.shape, ROWS=rows, BLOCK=block, num_warps=4,
    )  # fmt: skip
    return out


def sum_into_sources(rows: Tensor, gather: Tensor, n_sources: int) -> Tensor:
    """Return `[n_sources, columns]`: each row added to the one that it was gathered from."""
    sources, order = gather.sort(stable=True)
    ids = torch.arange(n_sources + 1, dtype=torch.int32, device=rows.device)
    offs = torch.searchsorted(sources, ids, out_int32=True)
    return slice_sum(rows, offs.diff(), offs, order.int())


@triton.jit(do_not_specialize=["map_length", "n_entries"])
def slot_dots_kernel(
    Out, X, Table, Ids, Map, token_stride, rank_stride, map_stride, map_length,
    x_row_stride, x_column_stride, table_row_stride, table_column_stride, n_entries, n_columns,
    K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    slot = tl.program_id(0).to(tl.int64)
    entry = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slot, slot >= 0, n_entries, K)
    entry = entry.to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, tl.where(entry >= 0, n_columns, 0), BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside, wide = columns < n_columns, columns.to(tl.int64)
        left = tl.load(X + slot // K * x_row_stride + wide * x_column_stride, mask=inside, other=0)
        right = tl.load(Table + entry * table_row_stride + wide * table_column_stride, mask=inside, other=0)
        total += left.to(tl.float32) * right.to(tl.float32)
    tl.store(Out + slot, tl.sum(total, 0))


@replayed
def slot_dots(x: Tensor, table: Tensor, index: Tensor, index_map: Tensor | None = None) -> Tensor:
    """Return `[tokens, k]`: `x[token] . table[index_map[index[token, j]]]`, and 0 outside the table."""
    out = empty(x, index.shape, torch.float32)
    block = _column_block(x.shape[1])
    launch(
        slot_dots_kernel, (index.numel(), 1), out, x, table, index, index_map, *id_scalars(index, index_map),
        *x.stride(), *table.stride(), *table.shape, K=index.shape[1], BLOCK=block, num_warps=block // 256,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["n_slices", "n_rows"])
def zero_rest_kernel(
    Out, Sizes, Offs, n_slices, n_rows, n_columns, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    await_inputs(OVERLAP)
    first = tl.program_id(0) * ROWS
    last = tl.minimum(first + ROWS, n_rows)
    covered = tl.zeros([BLOCK], tl.int32)
    for lowest in range(0, n_slices, BLOCK):
        ids = lowest + tl.arange(0, BLOCK)
        offs, sizes = tl.load(Offs + ids, ids < n_slices, other=0), tl.load(Sizes + ids, ids < n_slices, other=0)
        starts, sizes = slice_span(offs, sizes, n_rows)
        covered += tl.maximum(tl.minimum(starts + sizes, last) - tl.maximum(starts, first), 0)
    if tl.sum(covered, 0) != last - first:
        Tile, length = Out + first.to(tl.int64) * n_columns, (last - first).to(tl.int64) * n_columns
        for start in range(0, length, 8 * BLOCK):
            at = start + tl.arange(0, 8 * BLOCK)
            tl.store(Tile + at, tl.zeros([8 * BLOCK], tl.float32), mask=at < length)


def zero_rest(out: Tensor, slices: Slices) -> None:
    """Before a matmul, clear each tile of `out` with a row in none of the slices, which must not overlap."""
    launch(
        zero_rest_kernel, (cdiv(out.shape[0], 64), 1), out, slices.sizes, slices.offs, slices.sizes.shape[0],
        *out.shape,
        ROWS=64, BLOCK=256, num_warps=4,
    )  # fmt: skip
