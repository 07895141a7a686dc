"""The tiles of Hopper's kernels. `n` counts a tile's rows of weights, and `warps` those of its consumers."""

import math

from torch import Tensor

from ...weights import Projection
from ..gemm.tiles import Tiles


def needs_sort(expert_ids: Tensor, up: Projection) -> bool:
    """Unless so few slots share an expert that reading its weights for each of them costs least."""
    return expert_ids.shape[0] > 1 and 4 * expert_ids.numel() > up.shape[0]


def slot_tiles(projection: Projection) -> Tiles:
    return Tiles(1, 8, math.gcd(projection.shape[1], 512), 1, 1)


def choose_tiles(expert_ids: Tensor, projection: Projection) -> Tiles:
    n_rows, n_experts = expert_ids.numel(), projection.shape[0]
    if projection.format.name == "fp8":
        return Tiles(64, 256, 128, 4, 5, 1) if n_rows <= 40 * n_experts else Tiles(128, 256, 128, 8, 4, 1)
    if not needs_sort(expert_ids, projection):
        return Tiles(8, 64, 256, 4, 4, 3)
    if n_rows <= 12 * n_experts:
        return Tiles(16, 64, 256, 4, 3, 4, tma=1)
    if n_rows <= 24 * n_experts:
        return Tiles(32, 128, 256, 8, 3, 2, tma=1)
    if n_rows <= 48 * n_experts:
        return Tiles(64, 128, 128, 8, 4, 2, tma=2)
    # Small groups have more scales in flight than the registers of the widest tile can hold.
    is_wide = projection.format.name == "mxfp4" or projection.format.block[1] >= 128
    return Tiles(128, 256, 128, 8, 4, 1, tma=2) if is_wide else Tiles(128, 128, 128, 8, 5, 1, tma=2)
