"""The choice of tiles. They come from `tiles.json`, which `benchmarks/tune.py` writes; nothing is tuned at run time."""

import functools
import json
import math
from importlib import resources
from typing import NamedTuple

import torch
from torch import Tensor

from ...weights import Projection
from ..runtime import hardware

# The token count enters only through the rows in an average slice, rounded up to one of these.
ROW_BUCKETS = (8, 24, 48, 96, 192, 384, 768)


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
    tma: int = 0
    """1 loads through TMA where strides allow it; 2 also stores through it."""
    flatten: bool = False
    """Start a tile's loads during the last steps of the tile before."""


class Problem(NamedTuple):
    """What tiles are tuned for."""

    kernel: str
    """Sorted: "matmul", "gathered", "gated", "weight_grad", and for packed matrices "transposed".

    Others: "[gated_]batch", "[gated_|summed_]decode".
    """
    format: str
    """By the bits of a weight: "dense16", "dense32", "packed4" or "packed8"."""
    k_major: bool
    """Whether the weights are dense along the summed dimension, as in a transposed checkpoint."""
    rows: int
    n_in: int
    n_out: int


@functools.cache
def _tables() -> dict[str, list[tuple[Problem, Tiles]]]:
    tables = json.loads(resources.files(__package__).joinpath("tiles.json").read_text())
    return {name: [(Problem(*problem), Tiles(*tiles)) for problem, tiles in table] for name, table in tables.items()}


def _portable_packed(problem: Problem) -> Tiles:
    """A step reads at least one 32-byte sector of each stored row, and a tall tile shares the work of decoding."""
    if problem.rows <= 24:
        return Tiles(16, 64, 64 if problem.format == "packed8" or problem.kernel == "transposed" else 128, 4, 3)
    if problem.rows <= 96:
        return Tiles(16 if problem.kernel.endswith("batch") else 64, 64, 64, 4, 3)
    return Tiles(128, 128, 64, 8, 2)


def _portable(problem: Problem) -> Tiles:
    """Tiles that fit the 64 KiB of shared memory of the smallest GPU."""
    # It overlaps the kernel before, so the tuner cannot time it alone.
    if problem.kernel == "summed_decode":
        # One narrow step is fastest while all programs run at once, two on each SM of an H100. A larger tile spills.
        return Tiles(1, 4, 512, 8, 1) if problem.n_in <= 512 and problem.n_out <= 1024 else Tiles(1, 8, 256, 8, 1)
    if problem.kernel.endswith("decode"):
        return Tiles(1, 16, 256, 4, 1) if problem.k_major else Tiles(1, 64, 64, 4, 1)
    if not problem.format.startswith("dense"):
        return _portable_packed(problem)
    if problem.kernel.endswith("batch"):
        return Tiles(16, 64, 64, 4, 3)
    if problem.format == "dense32":
        return Tiles(64 if problem.rows > 24 or problem.kernel == "weight_grad" else 16, 64, 32, 4, 2)
    if problem.kernel == "weight_grad" or problem.rows > 96:
        return Tiles(128, 128, 32, 4, 3)
    return Tiles(16 if problem.rows <= 24 else 64, 64, 64, 4, 3)


@functools.lru_cache(maxsize=4096)
def _lookup(table: str, problem: Problem) -> Tiles:
    def distance(entry: tuple[Problem, Tiles]) -> tuple[float, bool, float]:
        rows, *widths = (abs(math.log(max(a, 1) / b)) for a, b in zip(problem[3:], entry[0][3:], strict=True))
        return rows, entry[0].k_major != problem.k_major, sum(widths)

    entries = [entry for entry in _tables().get(table, []) if entry[0][:2] == problem[:2]]
    return min(entries, key=distance)[1] if entries else _portable(problem)


def is_k_major(w: Tensor) -> bool:
    return w.stride(1) == 1 and w.stride(2) != 1


def describe(kernel: str, projection: Projection, n_rows: int, dtype: torch.dtype | None = None) -> Problem:
    """The problem of running `kernel` over `n_rows` rows, whose `dtype` only packed matrices do not tell."""
    (n_experts, n_in, n_out), w = projection.shape, projection.values
    rows = next((bucket for bucket in ROW_BUCKETS if n_rows <= bucket * n_experts), 2 * ROW_BUCKETS[-1])
    if projection.scales is None:
        return Problem(kernel, f"dense{8 * w.element_size()}", is_k_major(w), rows, n_in, n_out)
    # In float32 the product bounds a tile, and the format does not.
    name = "dense32" if dtype == torch.float32 else f"packed{projection.format.bits}"
    return Problem(kernel, name, kernel != "transposed", rows, n_in, n_out)


def choose_tiles(kernel: str, projection: Projection, n_rows: int, dtype: torch.dtype | None = None) -> Tiles:
    """The tiles of the nearest tuned problem, or portable ones."""
    return _lookup(hardware(projection.values).table, describe(kernel, projection, n_rows, dtype))


def grid_size(n_tiles: int, tiles: Tiles, x: Tensor) -> int:
    return torch.sym_min(n_tiles, tiles.occupancy * hardware(x).sms) if tiles.occupancy else n_tiles
