"""Hopper's kernels for 16-bit matrices and long slices, forward and backward, and the calls that they suit.

They reach matrices and rows through TMA descriptors, and gather only by indices that they have checked. Widths are
whole boxes, so a bias needs no mask. Gluon is imported only for a call that they suit.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ....formats import Slices
from ....weights import Projection
from ... import hopper
from ...gemm.product import Update
from ...runtime import empty, hardware, launch, suits_tma
from ...runtime.dependent import await_inputs

# In an average slice. Below this, reading the matrices takes all the time, and small tiles spread that better.
FEWEST_ROWS = 48


@triton.jit
def clear_counter_kernel(Counter, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    tl.store(Counter, 0)


def with_counter(slices: Slices, x: Tensor, n_rows: int) -> Slices:
    """Give `slices` a counter if these kernels may serve `n_rows` rows like those of `x`."""
    if not hopper.IS_KNOWN_RELEASE or hardware(x).table != "sm90" or x.element_size() != 2:
        return slices
    if not 0 < FEWEST_ROWS * slices.sizes.shape[0] <= n_rows <= 2**30:
        return slices
    counter = empty(slices.sizes, (1,))
    launch(clear_counter_kernel, (1, 1), counter, num_warps=1)
    return slices._replace(counter=counter)


def _are_alike(*tensors: Tensor) -> bool:
    return all(it.dtype == tensors[0].dtype and suits_tma(it) for it in tensors)


def suits_matmul(slices: Slices, out: Tensor, x: Tensor, projection: Projection, update: Update | None) -> bool:
    if slices.counter is None or projection.scales is not None:
        return False
    w, bias = projection.values, () if projection.bias is None else (projection.bias,)
    if any(width % 64 for width in (out.shape[1], *projection.shape[1:])):
        return False
    return _are_alike(x, out, w if w.stride(2) == 1 else w.mT, *bias, *(update or ()))


def suits_weight_grad(slices: Slices, out: Tensor, a: Tensor, b: Tensor) -> bool:
    n_experts, n_in, n_out = out.shape
    if slices.counter is None or out.stride() != (n_in * n_out, n_out, 1) or n_experts * n_in > 2**30:
        return False
    return n_in % 64 == 0 and n_out % 64 == 0 and _are_alike(out, a, b)


def launch_matmul(*arguments: Any) -> None:
    from .matmul import launch_matmul

    launch_matmul(*arguments)


def gate_gradient(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    from .matmul import gate_gradient

    return gate_gradient(*arguments)


def launch_weight_grad(*arguments: Any) -> None:
    from .weight_grad import launch_weight_grad

    launch_weight_grad(*arguments)
