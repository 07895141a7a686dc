"""The expert layer for very few tokens: no sort, and one matrix-vector product for each slot.

The time goes into reading weights, so the tiles are narrow enough to put several programs on every SM.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import Gate
from ...weights import Projection
from ..gemm.gates import gated, output_width, pairing_of
from ..gemm.tiles import Tiles, choose_tiles, is_k_major
from ..gemm.weights import kernel_weights, load_bias, weight_columns
from ..runtime import cdiv, empty, hardware, launch, power_of_two
from ..runtime.dependent import await_inputs
from ..slots import id_scalars, load_experts
from ..stacks import load_stack


@triton.jit(do_not_specialize=["map_length", "n_experts"])
def slot_matmul_kernel(
    Out, RowOf, X, w, Ids, Map, token_stride, rank_stride, map_stride, map_length, x_row_stride, x_k_stride,
    n_experts, n_in, n_out, alpha, limit, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
    GATE: tl.constexpr, PAIRING: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """With a gate, `X` has a row for each token. Without, it has one for each slot, and `RowOf` is written."""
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
        tl.store(RowOf + slot, tl.where(expert >= 0, slot, -1), mask=column == 0)
        first_x = tl.load(Row + first.to(tl.int64) * x_k_stride, mask=first < n_summed, other=0)
    products = tl.zeros([BK, BN], tl.float32)
    for k in tl.range(BK if GATE is None else 0, n_summed, BK, num_stages=STAGES):
        ks = k + tl.arange(0, BK)[:, None]
        tile = load_stack(w.matrices, expert, ks, columns[None, :], (ks < n_in) & is_column[None, :])
        x = tl.load(Row + ks.to(tl.int64) * x_k_stride, mask=ks < n_in, other=0)
        products += x.to(tl.float32) * tile.to(tl.float32)
    if GATE is None:
        products += first_x.to(tl.float32) * early.to(tl.float32)
    total = tl.sum(products, 0)
    if w.bias is not None:
        total += load_bias(w, expert, columns, is_column & (expert >= 0))
    if GATE is not None:
        total = tl.reshape(gated(tl.reshape(total, [1, BN]), alpha, limit, GATE, PAIRING), [OUT_BN])
    outputs = n + tl.arange(0, total.numel)
    tl.store(Out + slot.to(tl.int64) * n_out + outputs, total, mask=outputs < n_out)


def slot_outputs(x: Tensor, projection: Projection, expert_ids: Tensor, gate: Gate | None) -> tuple[Tensor, Any]:
    """A row for each slot, and for the projection down (no gate) also `row_indx`."""
    out = empty(x, (expert_ids.numel(), output_width(projection.shape[2], gate)))
    return out, None if gate else empty(x, expert_ids.shape, torch.int32)


def slot_matmul(
    x: Tensor,
    projection: Projection,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    gate: Gate | None,
    *,
    tiles: Tiles | None = None,
) -> tuple[Tensor, Any]:
    """Return the `slot_outputs`. The projection down must come straight after the one up."""
    n_slots, (n_experts, n_in, width) = expert_ids.numel(), projection.shape
    tiles = tiles or choose_tiles("gated_decode" if gate else "decode", projection, 1)
    out, row_indx = slot_outputs(x, projection, expert_ids, gate)
    launch(
        slot_matmul_kernel, (cdiv(width, tiles.n), n_slots), out, row_indx, x, kernel_weights(projection),
        expert_ids, expert_map, *id_scalars(expert_ids, expert_map), *x.stride(),
        n_experts, n_in, out.shape[1], *(gate[1:] if gate else (0.0, 0.0)), K=expert_ids.shape[1],
        BN=tiles.n, BK=tiles.k, STAGES=tiles.stages, GATE=gate.kind if gate else None, PAIRING=pairing_of(gate),
        follows=gate is None, num_warps=tiles.warps,
    )  # fmt: skip
    return out, row_indx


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
    if w.bias is not None:
        total += tl.sum(_over_slots(load_bias(w, experts, columns, exists) * weights, BN), 0)
    tl.store(Out + outputs, total, mask=outputs < n_out)


def token_matmul(
    hidden: Tensor, down: Projection, weights: Tensor, expert_ids: Tensor, expert_map: Tensor | None
) -> Tensor:
    """For one token, the projection down and the sum by `weights`. It must come straight after the projection up."""
    k, (_, n_in, n_out) = expert_ids.shape[1], down.shape
    tiles = choose_tiles("summed_decode", down, 1)
    out = empty(hidden, (1, n_out))
    # With more registers a program would take over half an SM, and would not fit beside another or the projection up.
    limit: dict[str, Any] = {"maxnreg": 128} if hardware(hidden).overlap else {}
    launch(
        token_matmul_kernel, (cdiv(n_out, tiles.n), 1), out, hidden, kernel_weights(down), weights,
        expert_ids, expert_map, *id_scalars(expert_ids, expert_map), weights.stride(1), *down.shape,
        K=k, K_PADDED=power_of_two(k), BN=tiles.n, BK=tiles.k, ONE_STEP=n_in <= tiles.k, num_warps=tiles.warps, **limit,
    )  # fmt: skip
    return out


def suits_token(expert_ids: Tensor, down: Projection) -> bool:
    """`token_matmul` saves two microseconds, which a large layer loses again to its narrow tiles."""
    (n_tokens, k), (_, n_in, n_out) = expert_ids.shape, down.shape
    is_small = k * n_in * n_out * down.values.element_size() <= 32_000_000
    return n_tokens == 1 and k <= 8 and is_k_major(down.values) and is_small


def suits(expert_ids: Tensor, up: Projection, down: Projection) -> bool:
    """Whether the weights are dense, and so few slots share an expert that reading them for each costs least."""
    n_slots, is_dense = expert_ids.numel(), up.scales is None and down.scales is None
    return is_dense and 0 < n_slots <= 64 and (expert_ids.shape[0] == 1 or 4 * n_slots <= up.shape[0])
