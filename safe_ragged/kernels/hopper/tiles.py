"""The tiles of Hopper's kernels. `n` counts a tile's rows of weights, and `warps` those of its consumers."""

import math

from torch import Tensor

from ...weights import Projection
from ..gemm.tiles import Tiles
from ..runtime import cdiv, hardware


def needs_sort(expert_ids: Tensor, up: Projection) -> bool:
    """Unless so few slots share an expert that reading its weights for each of them costs least."""
    return expert_ids.shape[0] > 1 and 4 * expert_ids.numel() > up.shape[0]


def slot_tiles(projection: Projection) -> Tiles:
    """For `few_slots`. A program that is launched early takes the first free SM, so long sums must be many."""
    n_in = projection.shape[1]
    return Tiles(1, 4 if n_in > 4096 else 8, math.gcd(n_in, 512), 1, 1)


def choose_tiles(expert_ids: Tensor, projection: Projection, is_up: bool) -> Tiles:
    n_rows, (n_experts, _, width) = expert_ids.numel(), projection.shape
    if projection.format.name == "fp8":
        return Tiles(64, 256, 128, 4, 5, 1) if n_rows <= 40 * n_experts else Tiles(128, 256, 128, 8, 4, 1, 16)
    if not needs_sort(expert_ids, projection):
        # Decoding bounds a program, so an SM must have no room for more than its share of them.
        n_tiles, sms = n_rows * cdiv(width, 64), hardware(expert_ids).sms
        if n_tiles <= 2 * sms and not is_up:
            return Tiles(8, 64, 256, 4, 6, 2)
        return Tiles(8, 64, 256, 4, 4, 3) if n_tiles <= 3 * sms else Tiles(8, 64, 256, 4, 3, 4)
    if n_rows <= 12 * n_experts:
        return Tiles(16, 64, 256, 4, 3, 4)
    if n_rows <= 24 * n_experts:
        return Tiles(32, 128, 256, 8, 3, 2)
    if n_rows <= 48 * n_experts:
        return Tiles(64, 128, 128, 8, 4, 2)
    # Small groups have more scales in flight than the registers of the widest tile can hold.
    is_wide = projection.format.name == "mxfp4" or projection.format.block[1] >= 128
    return Tiles(128, 256, 128, 8, 4, 1) if is_wide else Tiles(128, 128, 128, 8, 5, 1)
