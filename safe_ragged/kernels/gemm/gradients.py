"""The products of a backward pass, as problems."""

import torch
from torch import Tensor

from ...weights import Projection
from ..gate_gradient import GateGradient, gate_backward
from ..runtime import empty
from .problem import Problem, Rows, Sorted, Update
from .select import choose, log, run


def unweighted_dtype(grad: Tensor) -> torch.dtype:
    """For a gradient that the routing weights have not yet scaled, which may be out of float16's range."""
    return torch.float32 if grad.dtype == torch.float16 else grad.dtype


def input_gradient(grad: Rows, projection: Projection, grouping: Sorted, update: Update | None = None) -> Problem:
    """Each slice of `grad` times its expert's transposed matrix."""
    if projection.scales is None:
        return Problem(grad, Projection(projection.values.mT), grouping, update=update)
    return Problem(grad, projection._replace(bias=None), grouping, update=update, transposed=True)


def through_gate(problem: Problem, back: GateGradient) -> None:
    """Go back through the gate from the `input_gradient` of the projection down, in its epilogue if a kernel can."""
    fused = problem._replace(backward=back)
    if (choice := choose(fused)).kernel:
        run(fused)
    elif back.d_pre is None and back.d_weights is None:
        gate_backward(None, back)
    else:
        log(fused, choice)
        gate_backward(run(problem._replace(dtype=unweighted_dtype(problem.x.values))).rows.values, back)


def empty_like(like: Tensor) -> Tensor:
    """Laid out as `torch.empty_like(like)`."""
    strides = torch.empty_like(torch.empty_strided(like.shape, like.stride(), device="meta")).stride()
    return empty(like, like.shape, strides=strides)


def weight_gradient(x: Rows, grad: Rows, grouping: Sorted, like: Tensor) -> Tensor:
    """Return `x[slice].T @ grad[slice]` for each slice, laid out as `torch.empty_like(like)`."""
    out = empty_like(like)
    if out.stride(2) == 1:
        run(Problem(x, Projection(out), grouping, grad=grad))
    else:  # the transposed product, so that stores are dense
        run(Problem(grad, Projection(out.mT), grouping, grad=x))
    return out
