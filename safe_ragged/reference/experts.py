"""The steps of the expert layer in PyTorch.

The matmuls read the slice sizes on the host and multiply slice by slice, so no weight is ever copied. They run inside
opaque operators, where a compiler does not see that.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..formats import Gate, Slices
from .gates import apply_gate, gate_gradient


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _spans(sizes: Tensor, offs: Tensor, n_slices: int, n_rows: int) -> Iterator[tuple[int, slice]]:
    """Yield the id and the rows of each slice that has some."""
    for i, (size, start) in enumerate(zip(sizes[:n_slices].tolist(), offs.tolist(), strict=False)):
        if size > 0 and 0 <= start < n_rows:
            yield i, slice(start, min(start + size, n_rows))


def _take(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with zeros for an index outside `x`."""
    if x.shape[0] == 0:
        return x.new_zeros((*index.shape, *x.shape[1:]))
    outside = (index < 0) | (index >= x.shape[0])
    return x[index.masked_fill(outside, 0)].masked_fill_(outside[..., None], 0)


def _rows(x: Tensor, gather: Tensor | None, span: slice) -> Tensor:
    return x[span] if gather is None else _take(x, gather[span])


def matmul(
    x: Tensor,
    w: Tensor,
    slices: Slices,
    bias: Tensor | None = None,
    gather: Tensor | None = None,
    *,
    zero_rest: bool = False,
) -> Tensor:
    """Return `[rows, out]`: each slice of `x[gather]` times its `w`. Other rows are zeros if `zero_rest` asks."""
    n_rows = (x if gather is None else gather).shape[0]
    out = x.new_zeros((n_rows, w.shape[2]))
    for i, span in _spans(slices.sizes, slices.offs, w.shape[0], n_rows):
        if bias is None:
            torch.mm(_rows(x, gather, span), w[i], out=out[span])
        else:
            torch.addmm(bias[i], _rows(x, gather, span), w[i], out=out[span])
    return out


def gated_matmul(
    x: Tensor, w: Tensor, slices: Slices, bias: Tensor | None, gather: Tensor, gate: Gate, *, save: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the activation of `matmul`, `[rows, inner]`, and with `save` its input, `[rows, 2 * inner]`."""
    pre = matmul(x, w, slices, bias, gather)
    return apply_gate(_wide(pre), gate).to(x.dtype), pre if save else None


def weight_grad(x: Tensor, grad: Tensor, slices: Slices, like: Tensor) -> Tensor:
    """Return `x[slice].T @ grad[slice]` for each slice, in the shape and strides of `like`."""
    out = torch.zeros_like(like)
    for i, span in _spans(slices.sizes, slices.offs, like.shape[0], grad.shape[0]):
        torch.mm(x[span].T, grad[span], out=out[i])
    return out


def slice_sum(
    x: Tensor, sizes: Tensor, offs: Tensor, gather: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    """Return `[slices, columns]`: the sum over each slice of the rows of `x[gather]`, each times `scale[row]`."""
    out = x.new_zeros((sizes.shape[0], x.shape[1]))
    for i, span in _spans(sizes, offs, sizes.shape[0], (x if gather is None else gather).shape[0]):
        rows = _wide(_rows(x, gather, span))
        out[i] = (rows if scale is None else rows * scale[span, None]).sum(0)
    return out


def combine(rows: Tensor, row_indx: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return `[tokens, columns]`: the sum over `j` of `weights[token, j] * rows[row_indx[token, j]]`."""
    out = _wide(rows.new_zeros((row_indx.shape[0], rows.shape[1])))
    for j, index in enumerate(row_indx.T):
        term = _wide(_take(rows, index))
        out += term if weights is None else term * torch.where(index >= 0, weights[:, j], 0)[:, None]
    return out.to(rows.dtype)


def spread(x: Tensor, gather: Tensor, scale: Tensor | None = None) -> Tensor:
    """Return `[rows, columns]`: `x[gather[row]] * scale[row]`, and zeros for an index outside `x`."""
    rows = _take(x, gather)
    if scale is not None:
        rows = (_wide(rows) * torch.where(gather >= 0, scale, 0)[:, None]).to(x.dtype)
    return rows.contiguous()


def spread_tokens(x: Tensor, row_indx: Tensor) -> Tensor:
    """Return `[tokens * k, columns]`, with `x[token]` in each row of `row_indx[token]`. Other rows mean nothing."""
    rows = x.new_zeros((row_indx.numel(), x.shape[1]))
    for index in row_indx.T:
        rows[index[index >= 0]] = x[index >= 0]
    return rows


def slot_dots(x: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """Return `[tokens, k]`, in float32 or wider: `x[token] . table[index[token, j]]`, and 0 where the index is -1."""
    x = _wide(x)
    out = x.new_zeros(index.shape)
    for j, column in enumerate(index.T):
        out[:, j] = torch.where(column >= 0, (x * _take(table, column)).sum(1), 0)
    return out


def gate_backward(
    pre: Tensor,
    grad: Tensor | None,
    weights: Tensor,
    row_indx: Tensor,
    gate: Gate,
    needs: tuple[bool, bool, bool],
    dtype: torch.dtype,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Go back through the activation and the routing weights.

    `grad`, `[rows, inner]`, is the gradient of the activation before weighting. The results, each only if `needs`
    asks, are the gradient of `pre`, the weighted activation, and the gradient of `weights` in `dtype`.
    """
    wide = _wide(pre)
    kept = row_indx >= 0
    scale = wide.new_zeros((pre.shape[0], 1))
    scale[row_indx[kept], 0] = weights[kept].to(wide.dtype)
    hidden = apply_gate(wide, gate)
    d_pre = d_weights = None
    if grad is not None and needs[0]:
        d_pre = gate_gradient(wide, grad * scale, gate).to(pre.dtype)
    if grad is not None and needs[2]:
        d_weights = _take((grad * hidden).sum(1, keepdim=True), row_indx)[..., 0].to(dtype).contiguous()
    return d_pre, (hidden * scale).to(pre.dtype) if needs[1] else None, d_weights
