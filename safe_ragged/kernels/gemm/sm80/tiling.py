"""The tiles, from the rows in an average slice and from the GPU's SM count and shared memory."""

from ...runtime import cdiv, hardware
from ..kernel import Tiles
from ..problem import Kind, Problem

_RESERVED = 1024  # of an SM's shared memory, for each program


def _fitted(problem: Problem, m: int, n: int) -> Tiles:
    """With a third stage only if four programs then fit an SM. They hide more of a wait than further stages do."""
    bits = problem.projection.format.bits
    # Where memory bounds the time, a step reads a whole cache line of each output.
    k = 64 if problem.transposed else 256 if bits == 4 and m <= 16 else 128
    room = hardware(problem.x.values).shared // 4 - _RESERVED
    if problem.transposed:
        room -= 2 * n * k  # the decoded weights
    return Tiles(m, n, k, min(n // 16, 4), 3 if room >= 3 * (n * k * bits // 8 + 2 * m * k) else 2)


def _heights(problem: Problem) -> tuple[int, ...]:
    return (8,) if problem.kind is Kind.BY_SLOT else (16, 32, 64)


def _widths(problem: Problem) -> tuple[int, ...]:
    """A wider tile would read the rows less often, but it spills."""
    return (128,) if problem.transposed else (64, 32) if problem.kind is Kind.BY_SLOT else (128, 64)


def tiles(problem: Problem) -> Tiles:
    """So tall that few slices need a second tile, and narrow unless each SM gets six wide ones."""
    n_rows, n_experts, heights = problem.grouping.n_rows, problem.projection.shape[0], _heights(problem)
    m = next((m for m in heights[:-1] if 4 * n_rows <= 3 * m * n_experts), heights[-1])
    widths = _widths(problem)
    blocks = cdiv(6 * hardware(problem.x.values).sms, cdiv(int(problem.width), widths[0]))
    # The first row of each expert starts a block of rows. After that it takes `m` for one.
    is_full = n_rows >= (blocks if problem.kind is Kind.BY_SLOT or blocks <= n_experts else blocks * m)
    return _fitted(problem, m, widths[0] if is_full else widths[-1])


def choices(problem: Problem) -> list[Tiles]:
    return [_fitted(problem, m, n) for m in _heights(problem) for n in _widths(problem)]
