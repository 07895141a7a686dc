"""The list of matmul kernels, and the choice among them. The logger `safe_ragged` tells each choice, at level DEBUG."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from . import sm80, unpacking
from .kernel import Kernel
from .portable import batch, ragged, vector, weight_grad
from .problem import Problem, Result
from .sm90 import dense, packed

KERNELS = (
    packed.VECTOR,
    packed.FP8,
    packed.MIXED,
    packed.DECODING,
    packed.TRANSPOSED,
    sm80.KERNEL,
    sm80.TRANSPOSED,
    vector.SUMMED,
    vector.KERNEL,
    batch.KERNEL,
    unpacking.KERNEL,
    dense.KERNEL,
    ragged.KERNEL,
    dense.GATE_GRADIENT,
    dense.WEIGHT_GRADIENT,
    weight_grad.KERNEL,
)
"""Where two take a problem, the earlier one is faster."""

_logger = logging.getLogger("safe_ragged")


class Choice(NamedTuple):
    kernel: Kernel | None
    """Sorted rows and the matrices' gradient always find one."""
    refusals: dict[str, str]
    """The reasons of the kernels before it, by name."""


def choose(problem: Problem) -> Choice:
    refusals: dict[str, str] = {}
    for kernel in KERNELS:
        if problem.kind in kernel.kinds:
            if (reason := kernel.why_not(problem)) is None:
                return Choice(kernel, refusals)
            refusals[kernel.name] = reason
    return Choice(None, refusals)


def log(problem: Problem, choice: Choice) -> None:
    if _logger.isEnabledFor(logging.DEBUG):
        projection, name = problem.projection, choice.kernel.name if choice.kernel else "no kernel"
        reasons = "".join(f" Not {kernel}: {reason}." for kernel, reason in choice.refusals.items())
        _logger.debug(
            "%s %s, %s: %s.%s", projection.format.scheme, [*projection.shape], problem.kind.value, name, reasons
        )


def choose_grouping(candidates: Sequence[Sequence[Problem]]) -> int:
    """Each candidate is the same products in another grouping. Return the first that reaches the earliest kernel."""
    ranks = []
    for problems in candidates:
        choices = [choose(problem) for problem in problems]
        if all(choice.kernel for choice in choices):
            ranks.append(min(KERNELS.index(choice.kernel) for choice in choices))
        else:
            ranks.append(len(KERNELS))
            log(*next(pair for pair in zip(problems, choices, strict=True) if pair[1].kernel is None))
    return ranks.index(min(ranks))


def run(problem: Problem) -> Result:
    choice = choose(problem)
    assert choice.kernel is not None
    log(problem, choice)
    return choice.kernel.launch(problem, choice.kernel.tiles(problem))
