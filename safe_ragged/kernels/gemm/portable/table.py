"""The portable kernels' tiles: from `tiles.json`, which `benchmarks/tune.py` writes, or else ones that fit any GPU.

Nothing is tuned at run time.
"""

import functools
import json
import math
from importlib import resources
from typing import NamedTuple

import torch
from torch import Tensor

from ...operands import precision
from ...runtime import hardware, power_of_two
from ..kernel import Tiles
from ..problem import Kind, Problem

# The token count enters only through the rows in an average slice, rounded up to one of these.
ROW_BUCKETS = (8, 24, 48, 96, 192, 384, 768, 1536)


class Key(NamedTuple):
    """What tiles are tuned for."""

    kernel: str
    """Sorted: "matmul", "gathered", "gated", "weight_grad", and for packed matrices "transposed".

    Others: "[gated_]batch", "[gated_]decode".
    """
    format: str
    """By the bits of a weight: "dense16", "dense32", "packed4" or "packed8"."""
    k_major: bool
    """Whether the weights are dense along the summed dimension, as in a transposed checkpoint."""
    rows: int
    n_in: int
    n_out: int


@functools.cache
def tables() -> dict[str, list[tuple[Key, Tiles]]]:
    """By the name of the hardware."""
    stored = json.loads(resources.files(__package__).joinpath("tiles.json").read_text())
    return {name: [(Key(*key), Tiles(*tiles)) for key, tiles in table] for name, table in stored.items()}


def _untuned_packed(key: Key) -> Tiles:
    """A step reads at least one 32-byte sector of each stored row, and a tall tile shares the work of decoding."""
    if key.rows <= 24:
        return Tiles(16, 64, 64 if key.format == "packed8" or key.kernel == "transposed" else 128, 4, 3)
    if key.rows <= 96:
        return Tiles(16 if key.kernel.endswith("batch") else 64, 64, 64, 4, 3)
    return Tiles(128, 128, 64, 8, 2)


def _untuned(key: Key) -> Tiles:
    """Tiles that fit the 64 KiB of shared memory of the smallest GPU."""
    if key.kernel.endswith("decode"):
        return Tiles(1, 16, 256, 4, 1) if key.k_major else Tiles(1, 64, 64, 4, 1)
    if not key.format.startswith("dense"):
        return _untuned_packed(key)
    if key.kernel.endswith("batch"):
        return Tiles(16, 64, 64, 4, 3)
    if key.format == "dense32":
        return Tiles(64 if key.rows > 24 or key.kernel == "weight_grad" else 16, 64, 32, 4, 2)
    if key.kernel == "weight_grad" or key.rows > 96:
        return Tiles(128, 128, 32, 4, 3)
    return Tiles(16 if key.rows <= 24 else 64, 64, 64, 4, 3)


def _entries(table: str, key: Key) -> list[tuple[Key, Tiles]]:
    return [(its, tiles) for its, tiles in tables().get(table, []) if (its.kernel, its.format) == key[:2]]


@functools.lru_cache(maxsize=4096)
def _nearest(table: str, key: Key) -> Tiles:
    def distance(entry: tuple[Key, Tiles]) -> tuple[float, bool, float]:
        rows, *widths = (abs(math.log(max(a, 1) / b)) for a, b in zip(key[3:], entry[0][3:], strict=True))
        return rows, entry[0].k_major != key.k_major, sum(widths)

    return min(entries, key=distance)[1] if (entries := _entries(table, key)) else _untuned(key)


def is_k_major(w: Tensor) -> bool:
    return w.stride(1) == 1 and w.stride(2) != 1


def _role(problem: Problem) -> str:
    if problem.kind in (Kind.BY_SLOT, Kind.MASKED):
        return ("gated_" if problem.gate else "") + ("batch" if problem.kind is Kind.MASKED else "decode")
    if problem.grad is not None:
        return "weight_grad"
    if problem.transposed:
        return "transposed"
    return "gated" if problem.gate and problem.gate.n_parts == 2 else "matmul" if problem.gather is None else "gathered"


def key_of(problem: Problem) -> Key:
    projection, n_rows = problem.projection, problem.grouping.n_rows
    n_experts, n_in, n_out = projection.shape
    if problem.kind is Kind.MASKED:  # a tile has all tokens
        n_rows = power_of_two(problem.unsorted.expert_ids.shape[0], 16) * n_experts
    elif problem.kind is Kind.BY_SLOT:
        n_rows = 1
    rows = next((bucket for bucket in ROW_BUCKETS[:-1] if n_rows <= bucket * n_experts), ROW_BUCKETS[-1])
    if projection.scales is None:
        format, k_major = f"dense{8 * projection.values.element_size()}", is_k_major(projection.values)
    else:  # in float32 the product bounds a tile, and the format does not
        format = "dense32" if problem.x.values.dtype == torch.float32 else f"packed{projection.format.bits}"
        k_major = not problem.transposed
        # Triton gives `mma.sync` decoded weights in another order of inputs. From 64 rows on, a GPU keeps to one
        # instruction: that one, or a newer one in the plain order.
        rows = max(rows, 48) if problem.invariant else rows
    return Key(_role(problem), format, k_major, rows, n_in, n_out)


def _narrow(problem: Problem, rows: int) -> Tiles:
    """Memory bounds the products that are as wide as an adapter's rank, so one choice serves every GPU."""
    n = min(power_of_two(problem.width, 16), 64)
    if problem.grad is not None:
        m, k, operand = 128, 64, problem.grad.values
    else:
        # In full precision a step is one chain of roundings, and the next product inherits their error.
        m, operand = 16 if rows <= 24 else 64, problem.x.values
        # Short slices make few programs, whose time is that of their steps in turn.
        k = 32 if precision(operand) == "ieee" else 256 if m == n == 16 else 128
    return Tiles(m, n, k // 2 if operand.dtype == torch.float32 or n > 32 else k, 4, 3)


def tiles(problem: Problem) -> Tiles:
    key = key_of(problem)
    return _narrow(problem, key.rows) if problem.is_narrow else _nearest(hardware(problem.x.values).table, key)


def choices(problem: Problem) -> set[Tiles]:
    key = key_of(problem)
    if problem.is_narrow:
        return {_narrow(problem, rows) for rows in ROW_BUCKETS}
    buckets = ROW_BUCKETS[:4] if problem.kind is Kind.MASKED else ROW_BUCKETS  # a masked batch has up to 64 rows
    tuned = _entries(hardware(problem.x.values).table, key)
    is_tuned_so = any(its.k_major == key.k_major for its, _ in tuned)
    untuned = {_untuned(key._replace(rows=rows)) for rows in buckets}
    return untuned | {tiles for its, tiles in tuned if its.k_major == key.k_major or not is_tuned_so}
