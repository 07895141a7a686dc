"""Hopper's kernels for 16-bit matrices and long slices, forward and backward, and the calls that they suit.

They reach matrices and rows through TMA descriptors, and gather only by indices that they have checked. Widths are
whole boxes, so a bias needs no mask. Gluon is imported only for a call that they suit.
"""

from typing import Any

from torch import Tensor

from ....formats import Slices
from ....weights import Projection
from ... import hopper
from ...gemm.product import Update
from ...runtime import suits_tma

# In an average slice. Below this, reading the matrices takes all the time, and small tiles spread that better.
FEWEST_ROWS = 48


def _suits(slices: Slices, n_rows: int, first: Tensor, *others: Tensor) -> bool:
    if not hopper.takes(first) or not 0 < FEWEST_ROWS * slices.sizes.shape[0] <= n_rows <= 2**30:
        return False
    return all(it.dtype == first.dtype and suits_tma(it) for it in (first, *others))


def suits_matmul(slices: Slices, out: Tensor, x: Tensor, projection: Projection, update: Update | None) -> bool:
    if projection.scales is not None:
        return False
    w, bias = projection.values, () if projection.bias is None else (projection.bias,)
    if any(width % 64 for width in (out.shape[1], *projection.shape[1:])):
        return False
    return _suits(slices, out.shape[0], x, out, w if w.stride(2) == 1 else w.mT, *bias, *(update or ()))


def suits_weight_grad(slices: Slices, n_rows: int, out: Tensor, a: Tensor, b: Tensor) -> bool:
    n_experts, n_in, n_out = out.shape
    if out.stride() != (n_in * n_out, n_out, 1) or n_experts * n_in > 2**30:
        return False
    return n_in % 64 == 0 and n_out % 64 == 0 and _suits(slices, n_rows, out, a, b)


def launch_matmul(*arguments: Any) -> None:
    from .matmul import launch_matmul

    launch_matmul(*arguments)


def gate_gradient(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    from .matmul import gate_gradient

    return gate_gradient(*arguments)


def launch_weight_grad(*arguments: Any) -> None:
    from .weight_grad import launch_weight_grad

    launch_weight_grad(*arguments)
