"""The ragged matmul in PyTorch.

It reads the slice sizes on the host and multiplies slice by slice, so no stack of matrices is ever copied. That
happens inside opaque operators, where a compiler does not see it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..weights import Projection, round_rows
from .rows import take, wide


def spans(sizes: Tensor, offs: Tensor, n_rows: int) -> list[tuple[int, slice]]:
    """The id and the rows of each slice that has some. A slice is cut at the last row, and where another starts."""
    slices = enumerate(zip(sizes.tolist(), offs.tolist(), strict=False))
    found = sorted((start, i, size) for i, (size, start) in slices if size > 0 and 0 <= start < n_rows)
    ends = [*(start for start, _, _ in found[1:]), n_rows]
    return [(i, slice(start, min(start + size, end))) for (start, i, size), end in zip(found, ends, strict=False)]


def _matrix(projection: Projection, expert: int, dtype: torch.dtype) -> Tensor:
    """`[in, out]`: one expert's matrix, which is unpacked for each use."""
    if projection.scales is None:
        return projection.values[expert]
    zero_points = None if projection.zero_points is None else projection.zero_points[expert]
    return projection.format.unpack(projection.values[expert], projection.scales[expert], zero_points).to(dtype).T


def product(rows: Tensor, projection: Projection, expert: int, out: Tensor | None = None) -> Tensor:
    """`[rows, out]`: the rows through one expert."""
    if projection.format.input_block:
        rounded = round_rows(rows, projection.format)
        # With `out`, autocast leaves the product in float32.
        total = rounded.new_empty((rows.shape[0], projection.shape[2]))
        torch.mm(rounded, _matrix(projection, expert, torch.float32), out=total)
        if projection.bias is not None:
            total += projection.bias[expert]
        return total.to(rows.dtype) if out is None else out.copy_(total)
    if projection.bias is None:
        return torch.mm(rows, _matrix(projection, expert, rows.dtype), out=out)
    return torch.addmm(projection.bias[expert], rows, _matrix(projection, expert, rows.dtype), out=out)


def input_gradient(grad: Tensor, projection: Projection, expert: int, out: Tensor | None = None) -> Tensor:
    """The gradient of the rows of `product`, in the dtype of `grad`. It goes straight through their rounding."""
    return torch.mm(grad, _matrix(projection, expert, grad.dtype).T.to(grad.dtype), out=out)


class ParameterGradients:
    """The gradients of a projection's matrices and bias, each if it is needed. An idle expert keeps zeros."""

    def __init__(self, projection: Projection, need_matrices: bool, need_bias: bool) -> None:
        values, bias = projection.values, projection.bias
        self.matrices = torch.zeros_like(values) if need_matrices else None
        self.bias = bias.new_zeros(bias.shape) if need_bias and bias is not None else None

    def fill(self, expert: int, rows: Tensor, grad: Tensor) -> None:
        """From the rows that went into `product`, and the gradient of its result."""
        if self.matrices is not None:
            torch.mm(rows.T, grad, out=self.matrices[expert])
        if self.bias is not None:
            self.bias[expert] = wide(grad).sum(0)


def _rows(x: Tensor, gather: Tensor | None, span: slice) -> Tensor:
    return x[span] if gather is None else take(x, gather[span])


def ragged_matmul(x: Tensor, projection: Projection, sizes: Tensor, offs: Tensor, gather: Tensor | None) -> Tensor:
    """Return `[rows, out]`: each slice of `x[gather]` through its expert, and zeros in all other rows."""
    out = x.new_zeros(((x if gather is None else gather).shape[0], projection.shape[2]))
    for expert, span in spans(sizes, offs, out.shape[0]):
        product(_rows(x, gather, span), projection, expert, out[span])
    return out


def ragged_matmul_backward(
    grad: Tensor,
    x: Tensor,
    projection: Projection,
    sizes: Tensor,
    offs: Tensor,
    gather: Tensor | None,
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """Return the gradients of `x[gather]`, the matrices and the bias."""
    d_rows = x.new_zeros((grad.shape[0], x.shape[1])) if needs[0] else None
    d_parameters = ParameterGradients(projection, needs[1], needs[2])
    for expert, span in spans(sizes, offs, grad.shape[0]):
        if d_rows is not None:
            input_gradient(grad[span], projection, expert, d_rows[span])
        if needs[1] or needs[2]:
            d_parameters.fill(expert, _rows(x, gather, span), grad[span])
    return d_rows, d_parameters.matrices, d_parameters.bias
