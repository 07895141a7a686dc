"""What every matmul kernel tells about itself."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import hardware
from .problem import Kind, Problem, Result


class Tiles(NamedTuple):
    """How a kernel cuts its work. A tile of the output is `m` by `n`, and is summed in steps of `k`."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    occupancy: int = 0
    """Persistent programs for each SM, or 0 for one program for each tile."""
    group: int = 8
    """So many rows of tiles go through the columns together."""
    tma: int = 0
    """1 loads through TMA where strides allow it; 2 also stores through it."""
    flatten: bool = False
    """Start a tile's loads during the last steps of the tile before."""

    def grid_size(self, n_tiles: int, x: Tensor) -> int:
        return torch.sym_min(n_tiles, self.occupancy * hardware(x).sms) if self.occupancy else n_tiles


class Kernel(NamedTuple):
    name: str
    kinds: tuple[Kind, ...]
    why_not: Callable[[Problem], str | None]
    """The reason why it does not take a problem of one of its `kinds`, or None. It reads no value and no slice."""
    tiles: Callable[[Problem], Tiles]
    choices: Callable[[Problem], Collection[Tiles]]
    """All that `tiles` gives for problems which differ from this one only in their sizes. The tests run each."""
    launch: Callable[[Problem, Tiles], Result]
    fuses: Callable[[Problem], bool] = lambda problem: True
    """Whether it has the problem's gate as an epilogue. If not, the gate is a launch of its own."""
    stages_for: str | None = None
    """The name of a kernel in whose own form it can leave its result, if `Problem.feeds` asks."""
    has_partial_steps: bool = True
    """Whether it takes a sum that ends inside a step."""


def why_not_by_slot(problem: Problem, most_k: int) -> str | None:
    """Going slot by slot reads an expert's matrix once for each, which costs least while few slots share an expert."""
    n_tokens, k = problem.unsorted.expert_ids.shape
    if n_tokens > 1 and 4 * problem.grouping.n_rows > problem.projection.shape[0]:
        return "there are several tokens, and more than a quarter as many slots as experts"
    if problem.invariant and problem.projection.low_rank is not None:
        return "with LoRA, its order of sums is not batch invariant"
    return f"k is above {most_k}" if k > most_k else None
