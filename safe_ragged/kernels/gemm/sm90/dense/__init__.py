"""Hopper's kernels for 16-bit matrices and long slices, forward and backward, and what they take.

Data moves in boxes of 64. In a plain or gated product a width may end inside one, and TMA pads or clips it.
`mainloop` tells which warp does what.
"""

from torch import Tensor

from ....runtime import suits_tma
from ...kernel import Kernel, Tiles
from ...problem import Kind, Problem, Result, Rows
from .. import why_not_gluon

# In an average slice. Below this, reading the matrices takes all the time, and small tiles spread that better.
FEWEST_ROWS = 48
TILES = Tiles(128, 256, 64, 8, 4, 1, 16)


def _why_not(problem: Problem, *others: Tensor, unit: int = 64) -> str | None:
    """What all these kernels need. They reach the `others` through TMA too."""
    x, n_experts = problem.x.values, problem.projection.shape[0]
    if problem.projection.scales is not None or problem.is_narrow:
        return "the matrices are packed, or an adapter's"
    if reason := why_not_gluon(x):
        return reason
    if not 0 < FEWEST_ROWS * n_experts <= problem.grouping.n_rows <= 2**30:
        return f"an average slice has fewer than {FEWEST_ROWS} rows, or there are more than 2^30"
    if any(width % unit for width in (problem.n_in, problem.width, problem.n_out)):
        return f"a width is no multiple of {unit}"
    if problem.out_dtype != x.dtype or any(it.dtype != x.dtype for it in others):
        return "an operand or the result has another dtype"
    return None if all(map(suits_tma, (x, *others))) else "an operand is not dense, in rows of a multiple of 16 bytes"


def _why_not_product(problem: Problem) -> str | None:
    halves = problem.projection.halves
    matrices = [half.values if half.values.stride(2) == 1 else half.values.mT for half in halves]
    biases = [half.bias for half in halves if half.bias is not None]
    if problem.gather is not None and problem.n_in % 64:
        return "the rows are gathered, and their width is no multiple of 64"
    return _why_not(problem, *matrices, *biases, *problem.update or (), unit=32 if problem.backward is None else 64)


def write(result: Result, problem: Problem) -> None:
    """Into tensors that exist."""
    from .ragged import launch_product

    launch_product(result.rows.values, result.saved, problem)


def _launch(problem: Problem, tiles: Tiles) -> Result:
    write(result := problem.allocate(), problem)
    return result


def _why_not_gate_gradient(problem: Problem) -> str | None:
    assert problem.backward is not None
    if problem.backward.d_pre is None or problem.backward.gate.n_parts != 2:
        return "the activation has no gate, or the gradient of its input is not needed"
    return _why_not_product(problem) or _why_not(problem, problem.backward.pre)


def _launch_gate_gradient(problem: Problem, tiles: Tiles) -> Result:
    from .ragged import launch_gate_gradient

    return Result(Rows(launch_gate_gradient(problem)))


def _why_not_weight_gradient(problem: Problem) -> str | None:
    assert problem.grad is not None
    out, (n_experts, n_in, n_out) = problem.projection.values, problem.projection.shape
    if out.stride() != (n_in * n_out, n_out, 1) or n_experts * n_in > 2**30:
        return "the matrices are not contiguous, or have more than 2^30 rows in all"
    return _why_not(problem, out, problem.grad.values)


def _launch_weight_gradient(problem: Problem, tiles: Tiles) -> Result:
    from .weight_grad import launch_weight_gradient

    launch_weight_gradient(problem)
    return Result(Rows(problem.projection.values))


KERNEL = Kernel("Hopper 16-bit", (Kind.SORTED,), _why_not_product, lambda _: TILES, lambda _: [TILES], _launch)
GATE_GRADIENT = KERNEL._replace(
    name="Hopper gate gradient",
    kinds=(Kind.GATE_GRADIENT,),
    why_not=_why_not_gate_gradient,
    launch=_launch_gate_gradient,
    has_partial_steps=False,
)
WEIGHT_GRADIENT = KERNEL._replace(
    name="Hopper gradient", kinds=(Kind.WEIGHT_GRADIENT,), why_not=_why_not_weight_gradient,
    launch=_launch_weight_gradient,
)  # fmt: skip
