"""The fused layer's forward pass on Hopper's kernels: sort, stage the rows, up, down, and sum."""

import torch
from torch import Tensor

from ...formats import BLOCK_SIZES, Gate, layout_for_rows
from ...weights import Projection
from ..routing import route
from ..rows import combine
from ..runtime import cdiv, empty, launch
from ..slots import id_scalars
from .few_slots import slot_matmul
from .matmul import project
from .pipeline import Blocks, Slots
from .staging import stage_rows_kernel
from .tiles import choose_tiles, needs_sort, slot_tiles


def stage_rows(
    x: Tensor, expert_ids: Tensor, expert_map: Tensor | None, up: Projection, sorts: bool
) -> tuple[Tensor, Tensor | None, Tensor, dict[int, Blocks | Slots], Tensor]:
    """Return the rows, their scales, `row_indx`, the blocks for each row count of a tile, and the tile counters."""
    (n_tokens, k), n_rows, (n_experts, width, _) = expert_ids.shape, expert_ids.numel(), up.shape
    scalars, counters = id_scalars(expert_ids, expert_map), empty(x, (2,), torch.int32)
    blocks: dict[int, Blocks | Slots]
    if sorts:
        base, _, _, row_indx = route(expert_ids, n_experts, expert_map)
        sizes, offs, block_offs, schedule = layout_for_rows(n_experts, n_rows).views(base)
        totals = block_offs.select(1, n_experts)
        blocks = {m: Blocks(schedule.select(0, i), sizes, offs, totals.select(0, i)) for i, m in enumerate(BLOCK_SIZES)}
    else:
        row_indx = empty(x, expert_ids.shape, torch.int32)
        blocks = dict.fromkeys((8, *BLOCK_SIZES), Slots(expert_ids, expert_map, *scalars))
    is_fp8 = up.format.name == "fp8"
    rows = empty(x, (n_rows, width), torch.float8_e4m3fn if is_fp8 else x.dtype)
    scales = empty(x, (n_rows, width // 128), torch.float32) if is_fp8 else None
    launch(
        stage_rows_kernel, (n_tokens, cdiv(width, 1024)), rows, scales, row_indx, counters, x, expert_ids,
        expert_map, *scalars, n_experts, *x.stride(),
        WIDTH=width, K=k, BLOCKS=8, POWER_OF_TWO=up.format.input_power_of_two, SORTED=sorts,
        follows=sorts, num_warps=2,
    )  # fmt: skip
    return rows, scales, row_indx, blocks, counters


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    gate: Gate,
    invariant: bool,
) -> Tensor:
    steps, sorts = ((up, gate), (down, None)), needs_sort(expert_ids, up) or (invariant and up.format.name == "fp8")
    if up.format.name == "fp8" and not sorts:
        rows = x
        for projection, its_gate in steps:
            rows, row_indx = slot_matmul(rows, projection, expert_ids, expert_map, its_gate, slot_tiles(projection))
    else:
        rows, scales, row_indx, blocks, counters = stage_rows(x, expert_ids, expert_map, up, sorts)
        for projection, its_gate in steps:
            tiles = choose_tiles(expert_ids, projection, its_gate is not None)
            rows, scales = project(rows, scales, projection, blocks[tiles.m], counters, its_gate, x.dtype, tiles)
    return combine(rows, row_indx, weights)
