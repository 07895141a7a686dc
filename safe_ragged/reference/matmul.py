"""The ragged matmul in PyTorch.

It reads the slice sizes on the host and multiplies slice by slice, so no stack of matrices is ever copied. That
happens inside opaque operators, where a compiler does not see it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.gradients import Gradients
from .._core.rows import upcast
from ..weights import Projection, round_rows
from . import few_rows
from .rows import take

Spans = list[tuple[int, slice]]
"""Experts, each with its rows."""

_ALL = slice(None)


def _spans(sizes: Tensor, offs: Tensor, n_rows: int) -> Spans:
    """The id and the rows of each slice that has some. A slice is cut at the last row, and where another starts."""
    slices = enumerate(zip(sizes.tolist(), offs.tolist(), strict=False))
    found = sorted((start, i, size) for i, (size, start) in slices if size > 0 and 0 <= start < n_rows)
    ends = [*(start for start, _, _ in found[1:]), n_rows]
    return [(i, slice(start, min(start + size, end))) for (start, i, size), end in zip(found, ends, strict=False)]


def _matrix(projection: Projection, expert: int, dtype: torch.dtype) -> Tensor:
    """`[in, out]`: one expert's matrix, which is unpacked for each use."""
    if projection.scales is None:
        return projection.values[expert]
    extra = None if projection.extra is None else projection.extra[expert]
    return projection.format.unpack(projection.values[expert], projection.scales[expert], extra).to(dtype).T


def product(rows: Tensor, projection: Projection, spans: Spans, out: Tensor | None = None) -> Tensor:
    """`[rows, out]`: the rows through their experts."""
    out = total = rows.new_empty((rows.shape[0], projection.shape[2])) if out is None else out
    if projection.format.input_block:
        rows = round_rows(rows, projection.format)
        total = rows.new_empty(out.shape)
    for expert, span in spans:
        own = rows[span]
        if few_rows.takes(own, projection):
            total[span] = few_rows.multiply(own, projection, expert)
            continue
        matrix = _matrix(projection, expert, rows.dtype)
        if projection.bias is None:
            torch.mm(own, matrix, out=total[span])
        else:
            torch.addmm(projection.bias[expert].to(rows.dtype), own, matrix, out=total[span])
    return out if total is out else out.copy_(total)


def input_gradient(grad: Tensor, projection: Projection, spans: Spans, out: Tensor | None = None) -> Tensor:
    """The gradient of the rows of `product`, in the dtype of `grad`. It goes straight through their rounding."""
    out = grad.new_empty((grad.shape[0], projection.shape[1])) if out is None else out
    for expert, span in spans:
        torch.mm(grad[span], _matrix(projection, expert, grad.dtype).T.to(grad.dtype), out=out[span])
    return out


class ParameterGradients:
    """The gradients of a projection's matrices and bias, each if it is needed. Only `busy` experts must be filled."""

    def __init__(self, projection: Projection, need_matrices: bool, need_bias: bool, busy: list[int]) -> None:
        values, bias = projection.values, projection.bias
        self.matrices = torch.empty_like(values) if need_matrices else None
        self.bias = bias.new_zeros(bias.shape) if need_bias and bias is not None else None
        if self.matrices is not None:
            for expert in set(range(len(values))) - set(busy):
                self.matrices[expert] = 0

    def fill(self, rows: Tensor, grad: Tensor, spans: Spans) -> None:
        """From the rows that went into `product`, and the gradient of its result."""
        for expert, span in spans:
            if self.matrices is not None:
                torch.mm(rows[span].T, grad[span], out=self.matrices[expert])
            if self.bias is not None:
                self.bias[expert] = upcast(grad[span]).sum(0)


def _rows(x: Tensor, gather: Tensor | None, span: slice) -> Tensor:
    return x[span] if gather is None else take(x, gather[span])


def ragged_matmul(x: Tensor, projection: Projection, sizes: Tensor, offs: Tensor, gather: Tensor | None) -> Tensor:
    """Return `[rows, out]`: each slice of `x[gather]` through its expert, and zeros in all other rows."""
    out = x.new_zeros(((x if gather is None else gather).shape[0], projection.shape[2]))
    for expert, span in _spans(sizes, offs, out.shape[0]):
        product(_rows(x, gather, span), projection, [(expert, _ALL)], out[span])
    return out


def ragged_matmul_backward(
    grad: Tensor,
    x: Tensor,
    projection: Projection,
    sizes: Tensor,
    offs: Tensor,
    gather: Tensor | None,
    needs: tuple[bool, ...],
) -> Gradients:
    """Return the gradients of `x[gather]`, the matrices and the bias."""
    (need_rows, need_matrices, need_bias), spans = needs, _spans(sizes, offs, grad.shape[0])
    d_rows = input_gradient(grad, projection, spans, x.new_zeros((len(grad), x.shape[1]))) if need_rows else None
    d_parameters = ParameterGradients(projection, need_matrices, need_bias, [expert for expert, _ in spans])
    for expert, span in spans if need_matrices or need_bias else ():
        d_parameters.fill(_rows(x, gather, span), grad[span], [(expert, _ALL)])
    return d_rows, d_parameters.matrices, d_parameters.bias


def invariant_linear(x: Tensor, projection: Projection) -> Tensor:
    """All rows through the one matrix, each by itself and from memory of its own."""
    rows = [product(x[i : i + 1].clone(), projection, [(0, _ALL)]) for i in range(len(x))]
    return torch.cat([*rows, x.new_empty((0, projection.shape[2]))])
