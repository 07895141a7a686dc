"""Routing for any size: a counting sort in three launches, without atomics.

1. Count: for each chunk of slots and each expert, the chunk's slots with that id or a lower one.
2. Scan: down the chunks, which gives each expert's size and offset, and each chunk's first row for that expert.
3. Place: a slot's row is that, plus its place in its chunk's sorted order. The same launch writes the metadata.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..._core.layouts import RoutingTensors
from ..metadata import make
from ..metadata.writer import LAYOUT_NAMES, write_metadata
from ..runtime import cdiv, empty, launch, power_of_two
from ..runtime.dependent import await_inputs
from ..slots import count_experts, count_lower, id_scalars, load_experts

_BLOCK = 128
_MAX_BINS = 512
# (most chunks; chunks, experts and warps for a program of the scan)
SCAN_TILES = ((64, 64, 2, 1), (256, 256, 2, 2), (512, 512, 2, 4), (2**31, 1024, 2, 8))


@triton.jit(do_not_specialize=["map_length", "n_slots"])
def count_kernel(
    Counts, Ids, Map, token_stride, rank_stride, map_stride, map_length, n_experts, n_slots,
    K: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, BINS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    chunk, lowest = tl.program_id(0), tl.program_id(1) * BINS
    counts = tl.zeros([BINS], tl.int32)
    below = tl.zeros([BLOCK], tl.int32)
    for start in range(0, CHUNK, BLOCK):
        slots = chunk * CHUNK + start + tl.arange(0, BLOCK)
        experts = load_experts(
            Ids, Map, token_stride, rank_stride, map_stride, map_length, slots, slots < n_slots, n_experts, K
        )
        counts += count_experts(experts - lowest, BINS)
        below += ((experts >= 0) & (experts < lowest)).to(tl.int32)
    bins = lowest + tl.arange(0, BINS)
    tl.store(Counts + chunk.to(tl.int64) * n_experts + bins, tl.cumsum(counts, 0) + tl.sum(below, 0), bins < n_experts)


@triton.jit(do_not_specialize=["n_chunks"])
def scan_kernel(
    Shifts, Totals, Counts, n_experts, n_chunks, CHUNKS: tl.constexpr, EXPERTS: tl.constexpr, OVERLAP: tl.constexpr
):
    """`Totals` gets the sizes, then the offsets. `Shifts` takes a place in a chunk's order to one in its expert."""
    await_inputs(OVERLAP)
    experts = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)[None, :]
    sizes = tl.zeros([1, EXPERTS], tl.int32)
    offs = tl.zeros([1, EXPERTS], tl.int32)
    for start in range(0, n_chunks, CHUNKS):
        chunks = start + tl.arange(0, CHUNKS)[:, None]
        at, inside = chunks.to(tl.int64) * n_experts + experts, (chunks < n_chunks) & (experts < n_experts)
        below = tl.load(Counts + at - 1, mask=inside & (experts > 0), other=0)
        counts = tl.load(Counts + at, mask=inside, other=0) - below
        tl.store(Shifts + at, sizes + tl.cumsum(counts, 0) - counts - below, mask=inside)
        sizes += tl.sum(counts, 0, keep_dims=True)
        offs += tl.sum(below, 0, keep_dims=True)
    tl.store(Totals + experts, sizes, mask=experts < n_experts)
    tl.store(Totals + n_experts + experts, offs, mask=experts < n_experts)


@triton.jit
def _keys(experts, places, n_experts):
    return (tl.where(experts >= 0, experts, n_experts) << 15) + places


@triton.jit(do_not_specialize=["map_length", "n_slots", *LAYOUT_NAMES, "n_groups", "grid_length", "n_parts"])
def place_kernel(
    Base, Scatter, Gather, RowOf, Shifts, Totals, Ids, Map, token_stride, rank_stride, map_stride, map_length,
    n_experts, n_slots, sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride,
    n_groups, per_group, grid_length, n_parts,
    K: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, SLICES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    block = tl.program_id(0) - grid_length * n_parts
    if block < 0:
        base = Base, sizes_at, sizes_stride, offs_at, offs_stride, block_offs_at, schedule_at, schedule_stride
        write_metadata(
            base, Totals, 1, n_experts, n_slots,
            tl.program_id(0) // n_parts, n_groups, per_group, grid_length, tl.program_id(0) % n_parts, n_parts,
            SLICES, BLOCK,
        )  # fmt: skip
    else:
        BLOCKS: tl.constexpr = (CHUNK + BLOCK - 1) // BLOCK
        chunk = block // BLOCKS
        places = block % BLOCKS * BLOCK + tl.arange(0, BLOCK)
        slots = chunk * CHUNK + places
        exists = (places < CHUNK) & (slots < n_slots)
        experts = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slots, exists, n_experts, K)
        kept = experts >= 0
        rows = tl.load(Totals + n_experts + experts, mask=kept, other=0)
        rows += tl.load(Shifts + chunk.to(tl.int64) * n_experts + experts, mask=kept, other=0)
        n_kept = tl.load(Totals + n_experts - 1) + tl.load(Totals + 2 * n_experts - 1)
        keys = _keys(experts, places, n_experts)
        if BLOCKS == 1:
            rows += count_lower(keys, keys)
        else:
            for start in range(0, CHUNK, BLOCK):
                other_places = start + tl.arange(0, BLOCK)
                other_slots = chunk * CHUNK + other_places
                others = load_experts(
                    Ids, Map, token_stride, rank_stride, map_stride, map_length,
                    other_slots, other_slots < n_slots, n_experts, K,
                )  # fmt: skip
                rows += count_lower(keys, _keys(others, other_places, n_experts))
        tl.store(Scatter + rows, slots, mask=kept)
        tl.store(Gather + rows, slots // K, mask=kept)
        tl.store(RowOf + slots, tl.where(kept, rows, -1), mask=exists)
        tl.store(Scatter + slots, -1, mask=exists & (slots >= n_kept))
        tl.store(Gather + slots, -1, mask=exists & (slots >= n_kept))


def sort(outputs: RoutingTensors, ids: Tensor, n_experts: int, expert_map: Tensor | None, follows: bool) -> None:
    n_slots, k, padded = ids.numel(), max(ids.shape[1], 1), power_of_two(n_experts, 32)
    # Chunks grow with the expert count, so that there are never more than two counts for each slot.
    chunk, bins = max(_BLOCK, padded // 2), min(padded, _MAX_BINS)
    n_chunks, shares = cdiv(n_slots, chunk), make.share_work(n_experts, n_slots)
    _, chunks, experts, warps = next(tiles for tiles in SCAN_TILES if n_chunks <= tiles[0])
    counts, shifts, totals = (empty(outputs[0], (n * n_experts,)) for n in (n_chunks, n_chunks, 2))
    slots = ids, expert_map, *id_scalars(ids, expert_map), n_experts, n_slots
    launch(
        count_kernel, (n_chunks, cdiv(n_experts, bins)), counts, *slots,
        K=k, CHUNK=chunk, BLOCK=_BLOCK, BINS=bins, follows=follows, num_warps=4,
    )  # fmt: skip
    launch(
        scan_kernel, (cdiv(n_experts, experts), 1), shifts, totals, counts, n_experts, n_chunks,
        CHUNKS=chunks, EXPERTS=experts, num_warps=warps,
    )  # fmt: skip
    launch(
        place_kernel, (shares.grid[0] * shares.grid[1] + n_chunks * cdiv(chunk, _BLOCK), 1), *outputs, shifts, totals,
        *slots, *shares.arguments, *shares.grid,
        K=k, CHUNK=chunk, BLOCK=_BLOCK, SLICES=max(shares.chunk, _BLOCK), num_warps=4,
    )  # fmt: skip
