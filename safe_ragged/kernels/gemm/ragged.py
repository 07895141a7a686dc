"""The ragged matmul, with an optional gather on the way in and a gated activation on the way out."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import store_ragged

from ...formats import BLOCK_SIZES, Gate, Slices, n_blocks
from .. import rows
from ..gates import activate, pairing_of
from ..rows import slice_span
from ..runtime.launch import await_inputs, cdiv, strides
from ..runtime.plans import Launch, cache_by_layout
from .operands import halves, locate, precision, ragged_descriptor, suits_tma
from .product import tile_product, weight_descriptor
from .tiles import Tiles, choose_tiles, grid_size


@triton.jit
def _store(Out, tile, start, height, n, n_end, row_stride, TMA: tl.constexpr):
    if TMA:
        store_ragged(Out, start, height, [0, n], tile.to(Out.dtype))
    else:
        rows, columns = tl.arange(0, tile.shape[0])[:, None], n + tl.arange(0, tile.shape[1])[None, :]
        tl.store(Out + (start + rows).to(tl.int64) * row_stride + columns, tile, (rows < height) & (columns < n_end))


@triton.jit(do_not_specialize=["n_matrices", "max_blocks", "n_rows", "n_sources"])
def matmul_kernel(
    Out, Pre, X, W, Bias, Gather, Sizes, Offs, Schedule,
    x_row_stride, x_k_stride, w_expert_stride, w_k_stride, w_n_stride, bias_expert_stride, bias_n_stride,
    n_matrices, max_blocks, n_rows, n_sources, n_in, n_out, alpha, limit,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr,
    PERSISTENT: tl.constexpr, FLATTEN: tl.constexpr, GATE: tl.constexpr, PAIRING: tl.constexpr,
    EVEN_K: tl.constexpr, PRECISION: tl.constexpr,
    X_TMA: tl.constexpr, W_TMA: tl.constexpr, OUT_TMA: tl.constexpr, K_MAJOR: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`n_out` is the width of `Out`. With a gate, `w` and `Pre` have twice that, and a tile has `BN // 2` outputs."""
    await_inputs(OVERLAP)
    HALF: tl.constexpr = BN // 2
    OUT_BN: tl.constexpr = BN if GATE is None else HALF
    tiles_n = tl.cdiv(n_out, OUT_BN)

    # Remapped block offsets do not say where their count is, so the schedule itself says where it ends.
    if PERSISTENT:
        scheduled = tl.zeros([1024], tl.int32)
        for lowest in range(0, max_blocks, 1024):
            blocks = lowest + tl.arange(0, 1024)
            scheduled += (tl.load(Schedule + blocks, mask=blocks < max_blocks, other=-1) != -1).to(tl.int32)
        tiles_m = tl.sum(scheduled, 0)
        end = tiles_m * tiles_n
    else:
        tiles_m = max_blocks
        own_block, _ = locate(tl.program_id(0), tiles_m, tiles_n, GROUP)
        end = tl.where(tl.load(Schedule + own_block) == -1, 0, tl.program_id(0) + 1)

    for tile in tl.range(tl.program_id(0), end, tl.num_programs(0), flatten=FLATTEN):
        block, column = locate(tile, tiles_m, tiles_n, GROUP)
        entry = tl.load(Schedule + block)
        has_matrix = (entry & 0xFFFF) < n_matrices
        expert, skipped = tl.where(has_matrix, entry & 0xFFFF, 0), ((entry >> 16) & 0xFFFF) * BM
        size = tl.where(has_matrix, tl.minimum(tl.load(Sizes + expert) - skipped, BM), 0)
        start, height = slice_span(tl.load(Offs + expert) + skipped, size, n_rows)
        n = column * OUT_BN
        if PAIRING == "halves" and OUT_TMA and Pre is not None:
            # The copy engine would let the gate run on into the second half of `Pre`. So the last tile moves left,
            # and the columns that it shares with its neighbour get the same values twice.
            n = tl.minimum(n, n_out - HALF)

        sources, is_row = start + tl.arange(0, BM), tl.arange(0, BM) < height
        if Gather is not None:
            sources = tl.load(Gather + sources, mask=is_row, other=-1)
            is_row = (sources >= 0) & (sources < n_sources)
        total = tile_product(
            X, W, Bias, start, height, sources, is_row, expert, n,
            x_row_stride, x_k_stride, w_expert_stride, w_k_stride, w_n_stride, bias_expert_stride, bias_n_stride,
            n_in, n_out, BN, BK, PAIRING, EVEN_K, PRECISION, X_TMA, W_TMA, K_MAJOR,
        )  # fmt: skip
        left, right = halves(total)
        if GATE is None:
            _store(Out, left, start, height, n, n_out, n_out, OUT_TMA)
            _store(Out, right, start, height, n + HALF, n_out, n_out, OUT_TMA)
        else:
            if PAIRING == "interleaved":
                left_at, left_end, right_at = 2 * n, 2 * n_out, 2 * n + HALF
                gating, linear = tl.split(tl.reshape(total, [BM, HALF, 2]))
            else:
                left_at, left_end, right_at = n, n_out, n_out + n
                gating, linear = left, right
            if Pre is not None:
                _store(Pre, left, start, height, left_at, left_end, 2 * n_out, OUT_TMA)
                _store(Pre, right, start, height, right_at, 2 * n_out, 2 * n_out, OUT_TMA)
            _store(Out, activate(gating, linear, alpha, limit, GATE), start, height, n, n_out, n_out, OUT_TMA)


@cache_by_layout
def _plan(
    out: Tensor,
    pre: Tensor | None,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    gathers: bool,
    max_blocks: int,
    gate: Gate | None,
    tiles: Tiles,
    arithmetic: str,
) -> Launch:
    (n_rows, n_out), (n_matrices, n_in, _), half = out.shape, w.shape, tiles.n // 2
    pairing = pairing_of(gate)
    w_descriptor = weight_descriptor(w, pairing == "halves", tiles)
    x_tma = tiles.tma > 0 and not gathers and suits_tma(x)
    out_tma = tiles.tma > 1 and suits_tma(out) and n_out >= half
    described = (
        ragged_descriptor(out, tiles.m, half) if out_tma else None,
        ragged_descriptor(pre, tiles.m, half) if out_tma and pre is not None else None,
        ragged_descriptor(x, tiles.m, tiles.k) if x_tma else None,
        w_descriptor,
    )
    return Launch(
        matmul_kernel, (grid_size(max_blocks * cdiv(n_out, half if gate else tiles.n), tiles, w), 1),
        *x.stride(), *w.stride(), *strides(bias, 2),
        n_matrices, max_blocks, n_rows, x.shape[0], n_in, n_out, *(gate[1:] if gate else (0.0, 0.0)),
        BM=tiles.m, BN=tiles.n, BK=tiles.k, GROUP=tiles.group, PERSISTENT=tiles.occupancy > 0, FLATTEN=tiles.flatten,
        GATE=gate.kind if gate else None, PAIRING=pairing, EVEN_K=n_in > 0 and n_in % tiles.k == 0,
        PRECISION=arithmetic, X_TMA=x_tma, W_TMA=w_descriptor is not None, OUT_TMA=out_tma, K_MAJOR=w.stride(2) != 1,
        described=described, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def _run(
    out: Tensor,
    pre: Tensor | None,
    x: Tensor,
    w: Tensor,
    slices: Slices,
    bias: Tensor | None,
    gather: Tensor | None,
    gate: Gate | None,
    tiles: Tiles,
) -> None:
    n_rows = out.shape[0]
    if w.shape[0] == 0:
        return
    if n_rows > 2**16 * tiles.m:  # an entry of the schedule has 16 bits for its block
        message = f"metadata: expected at most {2**16 * tiles.m} rows in a slice, got more"
        torch._assert_async(slices.sizes.max() <= 2**16 * tiles.m, message)
    schedule = slices.schedule[BLOCK_SIZES.index(tiles.m)].contiguous()
    max_blocks = min(n_blocks(slices.sizes.shape[0], n_rows, tiles.m), schedule.shape[0])
    run = _plan(out, pre, x, w, bias, gather is not None, max_blocks, gate, tiles, precision(x))
    run(out, pre, x, w, bias, gather, slices.sizes, slices.offs, schedule)


def matmul(
    x: Tensor,
    w: Tensor,
    slices: Slices,
    bias: Tensor | None = None,
    gather: Tensor | None = None,
    *,
    zero_rest: bool = False,
    tiles: Tiles | None = None,
) -> Tensor:
    """Return `[rows, out]`: each slice of `x[gather]` times its `w`. Other rows are zeros if `zero_rest` asks."""
    n_rows = (x if gather is None else gather).shape[0]
    out = torch.empty((n_rows, w.shape[2]), dtype=x.dtype, device=x.device)
    if zero_rest:
        rows.zero_rest(out, slices, w.shape[0])
    tiles = tiles or choose_tiles("matmul" if gather is None else "gathered", w, n_rows)
    _run(out, None, x, w, slices, bias, gather, None, tiles)
    return out


def gated_matmul(
    x: Tensor,
    w: Tensor,
    slices: Slices,
    bias: Tensor | None,
    gather: Tensor,
    gate: Gate,
    *,
    save: bool,
    tiles: Tiles | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the activation of `matmul`, `[rows, inner]`, and with `save` its input, `[rows, 2 * inner]`."""
    n_rows = gather.shape[0]
    out = torch.empty((n_rows, w.shape[2] // 2), dtype=x.dtype, device=x.device)
    pre = None
    if save:
        pre = torch.empty((n_rows, w.shape[2]), dtype=x.dtype, device=x.device)
        rows.zero_rest(pre, slices, w.shape[0])  # it leaves the operator
    _run(out, pre, x, w, slices, bias, gather, gate, tiles or choose_tiles("gated", w, n_rows))
    return out, pre
