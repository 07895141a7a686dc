"""The expert layer for very few tokens: no sort, and one matrix-vector product for each slot.

The time goes into reading weights, so the tiles are narrow enough to put several programs on every SM.
"""

import triton
import triton.language as tl

from ...gates import gate_constants, gate_variant, gated, pairing_of
from ...runtime import cdiv, empty, hardware, launch, power_of_two
from ...runtime.dependent import await_inputs
from ...slots import id_scalars, load_experts
from ...stacks import column_pointers, load_stack
from .. import handover
from ..kernel import Kernel, Tiles, why_not_by_slot
from ..problem import Kind, Problem, Result, Rows
from ..weights import kernel_weights, load_bias, weight_columns
from . import table


@triton.jit(do_not_specialize=["map_length", "n_experts"])
def slot_matmul_kernel(
    Out, RowOf, Counters, X, w, Ids, Map, token_stride, rank_stride, map_stride, map_length, x_row_stride, x_k_stride,
    n_experts, n_in, n_out, alpha, limit, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
    GATE: tl.constexpr, PAIRING: tl.constexpr, NEXT_BITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """With a gate, `X` has a row for each token. Without, it has one for each slot."""
    if GATE is not None:
        await_inputs(OVERLAP)
    OUT_BN: tl.constexpr = BN if PAIRING == "none" else BN // 2
    column, slot = tl.program_id(0), tl.program_id(1)
    expert = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slot, slot >= 0, n_experts, K)
    if GATE is None:
        source, n = slot, column * BN
    else:
        source, n = slot // K, column * OUT_BN
    columns, is_column = weight_columns(n, n_out, BN, PAIRING)

    Row = X + source.to(tl.int64) * x_row_stride
    n_summed = tl.where(expert >= 0, n_in, 0)
    if GATE is None:
        # The projection up has waited for the ids and the weights, so the first tile is read while that still runs.
        first = tl.arange(0, BK)[:, None]
        early = load_stack(w.matrices, expert, first, columns[None, :], (first < n_summed) & is_column[None, :])
        await_inputs(OVERLAP)
        first_x = tl.load(Row + first.to(tl.int64) * x_k_stride, mask=first < n_summed, other=0)
    handover.mark_slot(RowOf, Counters, slot, expert >= 0)
    products = tl.zeros([BK, BN], tl.float32)
    for k in tl.range(BK if GATE is None else 0, n_summed, BK, num_stages=STAGES):
        ks = k + tl.arange(0, BK)[:, None]
        tile = load_stack(w.matrices, expert, ks, columns[None, :], (ks < n_in) & is_column[None, :])
        x = tl.load(Row + ks.to(tl.int64) * x_k_stride, mask=ks < n_in, other=0)
        products += x.to(tl.float32) * tile.to(tl.float32)
    if GATE is None:
        products += first_x.to(tl.float32) * early.to(tl.float32)
    total = tl.sum(products, 0)
    if w.addends is not None:
        total += tl.load(column_pointers(w.addends, slot, columns), mask=is_column & (expert >= 0), other=0)
    if w.bias is not None:
        total += load_bias(w, expert, columns, is_column & (expert >= 0))
    if GATE is not None:
        total = tl.reshape(gated(tl.reshape(total, [1, BN]), alpha, limit, GATE, PAIRING), [OUT_BN])
    outputs = n + tl.arange(0, total.numel)
    tl.store(Out + slot.to(tl.int64) * n_out + handover.places_of(outputs, NEXT_BITS), total, mask=outputs < n_out)


def _why_not(problem: Problem) -> str | None:
    if problem.projection.scales is not None:
        return "the matrices are packed"
    if problem.invariant:
        return "its order of sums is not batch invariant"
    return "there are more than 64 slots" if problem.grouping.n_rows > 64 else why_not_by_slot(problem, 64)


def _launch(problem: Problem, tiles: Tiles) -> Result:
    """The projection down must come after a kernel that waited for the ids."""
    (expert_ids, expert_map, _), x, gate = problem.unsorted, problem.x.values, problem.gate
    result, *marks, next_bits = handover.allocate(problem)
    launch(
        slot_matmul_kernel, (cdiv(problem.width, tiles.n), expert_ids.numel()), result.rows.values, *marks, x,
        kernel_weights(problem.projection, problem.addends), expert_ids, expert_map,
        *id_scalars(expert_ids, expert_map), *x.stride(), problem.projection.shape[0], problem.n_in, problem.n_out,
        *gate_constants(gate), K=expert_ids.shape[1], BN=tiles.n, BK=tiles.k, STAGES=tiles.stages,
        GATE=gate_variant(gate), PAIRING=pairing_of(gate), NEXT_BITS=next_bits, follows=not problem.is_first_launch,
        num_warps=tiles.warps,
    )  # fmt: skip
    return result


@triton.jit
def _over_slots(tile, BN: tl.constexpr):
    return tl.sum(tl.reshape(tile, [tile.shape[0], tile.shape[1] // BN, BN]), 1)


@triton.jit(do_not_specialize=["map_length", "n_experts"])
def token_matmul_kernel(
    Out, X, w, Weights, Ids, Map, token_stride, rank_stride, map_stride, map_length,
    weight_stride, n_experts, n_in, n_out,
    K: tl.constexpr, K_PADDED: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, ONE_STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program sums `BN` columns over all slots of the one token. Its tiles are `[BK, K_PADDED * BN]`.

    That keeps a column's slots in one thread. Triton 3.9 would spread a third dimension over the warps.
    """
    outputs = tl.program_id(0) * BN + tl.arange(0, BN)
    first, lanes = tl.arange(0, BK)[:, None], tl.arange(0, K_PADDED * BN)[None, :]
    slots, columns = lanes // BN, (tl.program_id(0) * BN + lanes % BN).to(tl.int64)
    experts = load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slots, slots < K, n_experts, K)
    kept = experts >= 0
    exists = kept & (columns < n_out)
    Rows = X + slots * n_in

    # As in `slot_matmul_kernel`, all but `X` is ready while the projection up still runs.
    weights = tl.load(Weights + slots.to(tl.int64) * weight_stride, mask=kept, other=0).to(tl.float32)
    tile = load_stack(w.matrices, experts, first, columns, exists & (first < n_in))
    await_inputs(OVERLAP)
    x = tl.load(Rows + first, mask=kept & (first < n_in), other=0)
    products = _over_slots(x.to(tl.float32) * weights * tile.to(tl.float32), BN)
    if not ONE_STEP:
        for k in tl.range(BK, n_in, BK, num_stages=1):
            ks = k + first
            tile = load_stack(w.matrices, experts, ks, columns, exists & (ks < n_in))
            x = tl.load(Rows + ks, mask=kept & (ks < n_in), other=0)
            products += _over_slots(x.to(tl.float32) * weights * tile.to(tl.float32), BN)
    total = tl.sum(products, 0)
    if w.addends is not None:
        addends = tl.load(column_pointers(w.addends, slots, columns), mask=exists, other=0)
        total += tl.sum(_over_slots(addends * weights, BN), 0)
    if w.bias is not None:
        total += tl.sum(_over_slots(load_bias(w, experts, columns, exists) * weights, BN), 0)
    tl.store(Out + outputs, total, mask=outputs < n_out)


def _why_not_summed(problem: Problem) -> str | None:
    """It saves two microseconds, which a large layer loses again to its narrow tiles."""
    (n_tokens, k), w = problem.unsorted.expert_ids.shape, problem.projection.values
    if problem.weights is None or n_tokens != 1 or k > 8:
        return "it is only for the projection down of one token, with k up to 8"
    if not table.is_k_major(w) or k * problem.n_in * problem.width * w.element_size() > 32_000_000:
        return "the token's matrices are not dense along the inputs, or take more than 32 MB"
    return _why_not(problem)


def _launch_summed(problem: Problem, tiles: Tiles) -> Result:
    """It must come after a kernel that waited for the ids."""
    assert problem.weights is not None
    (expert_ids, expert_map, _), x, down = problem.unsorted, problem.x.values, problem.projection
    k, out = expert_ids.shape[1], empty(x, (1, problem.width))
    # With more registers a program would take over half an SM, and would not fit beside another or the projection up.
    options = {"maxnreg": 128} if hardware(x).overlap else {}
    launch(
        token_matmul_kernel, (cdiv(problem.width, tiles.n), 1), out, x, kernel_weights(down, problem.addends),
        problem.weights, expert_ids, expert_map, *id_scalars(expert_ids, expert_map), problem.weights.stride(1),
        *down.shape, K=k, K_PADDED=power_of_two(k), BN=tiles.n, BK=tiles.k, ONE_STEP=problem.n_in <= tiles.k,
        follows=True, num_warps=tiles.warps, **options,
    )  # fmt: skip
    return Result(Rows(out), is_summed=True)


# It overlaps the kernel before, so the tuner cannot time it alone.
_NARROW, _WIDE = _SUMMED_TILES = Tiles(1, 4, 512, 8, 1), Tiles(1, 8, 256, 8, 1)


def _summed_tiles(problem: Problem) -> Tiles:
    """One narrow step is fastest while all programs run at once, two on each SM of an H100. A larger tile spills."""
    return _NARROW if problem.n_in <= 512 and problem.width <= 1024 else _WIDE


KERNEL = Kernel(
    "portable vector", (Kind.BY_SLOT,), _why_not, table.tiles, table.choices, _launch, stages_for="Hopper decoding"
)
SUMMED = Kernel(
    "portable summed vector", (Kind.BY_SLOT,), _why_not_summed, _summed_tiles, lambda _: _SUMMED_TILES, _launch_summed
)
