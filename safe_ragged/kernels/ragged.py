"""The ragged matmul, with an optional gather on the way in and a gated activation on the way out."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import load_ragged, store_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from ..formats import BLOCK_SIZES, Gate, Slices, n_blocks
from . import rows
from .gates import activate
from .launch import await_inputs, cdiv, launch, overlap, strides
from .operands import halves, locate, multiply, precision, ragged_descriptor, suits_tma
from .rows import slice_span
from .tiles import Tiles, choose_tiles, grid_size


@triton.jit
def _load_w(
    W, expert, k, n, k_stride, n_stride, n_in, n_end,
    BK: tl.constexpr, BN: tl.constexpr, TMA: tl.constexpr, K_MAJOR: tl.constexpr, EVEN_K: tl.constexpr,
):  # fmt: skip
    """`w[expert, k : k + BK, n : n + BN]`. Without TMA, `W` points at the expert."""
    if not TMA:
        ks, columns = k + tl.arange(0, BK)[:, None], n + tl.arange(0, BN)[None, :]
        inside = columns < n_end
        if not EVEN_K:
            inside = inside & (ks < n_in)
        tile = tl.load(W + ks.to(tl.int64) * k_stride + columns.to(tl.int64) * n_stride, mask=inside, other=0)
    elif K_MAJOR:
        tile = tl.reshape(W.load([expert, n, k]), [BN, BK]).T
    else:
        tile = tl.reshape(W.load([expert, k, n]), [BK, BN])
    return tile


@triton.jit
def _add_bias(tile, Bias, stride, n, n_end):
    columns = n + tl.arange(0, tile.shape[1])
    return tile + tl.load(Bias + columns.to(tl.int64) * stride, mask=columns < n_end, other=0).to(tl.float32)[None, :]


@triton.jit
def _store(Out, tile, start, height, n, n_end, row_stride, TMA: tl.constexpr):
    if TMA:
        store_ragged(Out, start, height, [0, n], tile.to(Out.dtype))
    else:
        rows, columns = tl.arange(0, tile.shape[0])[:, None], n + tl.arange(0, tile.shape[1])[None, :]
        tl.store(Out + (start + rows).to(tl.int64) * row_stride + columns, tile, (rows < height) & (columns < n_end))


@triton.jit(do_not_specialize=["n_slices", "n_matrices", "max_blocks", "n_rows", "n_sources"])
def matmul_kernel(
    Out, Pre, X, W, Bias, Gather, Sizes, Offs, Schedule,
    x_row_stride, x_k_stride, w_expert_stride, w_k_stride, w_n_stride, bias_expert_stride, bias_n_stride,
    n_slices, n_matrices, max_blocks, n_rows, n_sources, n_in, n_out, alpha, limit,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr, FLATTEN: tl.constexpr,
    GATE: tl.constexpr, INTERLEAVED: tl.constexpr, EVEN_K: tl.constexpr, PRECISION: tl.constexpr,
    X_TMA: tl.constexpr, W_TMA: tl.constexpr, OUT_TMA: tl.constexpr, K_MAJOR: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`n_out` is the width of `Out`. With a gate, `w` and `Pre` are twice as wide, and a tile gives `BN // 2` columns."""
    await_inputs(OVERLAP)
    HALF: tl.constexpr = BN // 2
    OUT_BN: tl.constexpr = BN if GATE is None else HALF
    # A gate in the first half takes two products, of columns that lie `n_out` apart.
    TWO_PRODUCTS: tl.constexpr = GATE is not None and not INTERLEAVED
    W_BN: tl.constexpr = HALF if TWO_PRODUCTS else BN

    # Remapped block offsets do not say where their count is, so it is taken from the sizes.
    counts = tl.zeros([256], tl.int32)
    for lowest in range(0, n_slices, 256):
        ids = lowest + tl.arange(0, 256)
        counts += (tl.maximum(tl.load(Sizes + ids, mask=ids < n_slices, other=0), 0) - 1 + BM) // BM
    tiles_m = tl.maximum(tl.minimum(tl.sum(counts, 0), max_blocks), 0)
    tiles_n = tl.cdiv(n_out, OUT_BN)
    steps = tl.maximum(tl.cdiv(n_in, BK), 1)
    tl.assume(steps > 0)

    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=FLATTEN):
        block, column = locate(tile, tiles_m, tiles_n, GROUP)
        entry = tl.load(Schedule + block)
        has_matrix = (entry & 0xFFFF) < n_matrices
        expert, skipped = tl.where(has_matrix, entry & 0xFFFF, 0), ((entry >> 16) & 0xFFFF) * BM
        size = tl.where(has_matrix, tl.minimum(tl.load(Sizes + expert) - skipped, BM), 0)
        start, height = slice_span(tl.load(Offs + expert) + skipped, size, n_rows)
        n = column * OUT_BN
        if TWO_PRODUCTS and OUT_TMA:
            # The copy engine would let a gate's tile run on into the second half of `Pre`. So the last tile moves
            # left, and the columns that it shares with its neighbour get the same values twice.
            n = tl.multiple_of(tl.minimum(n, n_out - HALF), 8)
        if INTERLEAVED:
            w_n, w_end = 2 * n, 2 * n_out
        else:
            w_n, w_end = n, n_out

        if not X_TMA:
            sources, is_row = start + tl.arange(0, BM), tl.arange(0, BM) < height
            if Gather is not None:
                sources = tl.load(Gather + sources, mask=is_row, other=-1)
                is_row = (sources >= 0) & (sources < n_sources)
            Rows = X + sources.to(tl.int64)[:, None] * x_row_stride
        if W_TMA:
            Matrix = W
        else:
            Matrix = W + expert.to(tl.int64) * w_expert_stride

        first = tl.zeros([BM, W_BN], tl.float32)
        second = tl.zeros([BM, W_BN], tl.float32)
        for step in range(steps):
            k = step * BK
            if X_TMA:
                x = load_ragged(X, start, height, [0, k])
            else:
                ks = k + tl.arange(0, BK)[None, :]
                inside = is_row[:, None]
                if not EVEN_K:
                    inside = inside & (ks < n_in)
                x = tl.load(Rows + ks.to(tl.int64) * x_k_stride, mask=inside, other=0)
            w = _load_w(Matrix, expert, k, w_n, w_k_stride, w_n_stride, n_in, w_end, BK, W_BN, W_TMA, K_MAJOR, EVEN_K)
            if TWO_PRODUCTS:
                w_second = _load_w(
                    Matrix, expert, k, n_out + n, w_k_stride, w_n_stride, n_in, 2 * n_out,
                    BK, W_BN, W_TMA, K_MAJOR, EVEN_K,
                )  # fmt: skip
            first = multiply(x, w, first, PRECISION)
            if TWO_PRODUCTS:
                second = multiply(x, w_second, second, PRECISION)

        if Bias is not None:
            BiasRow = Bias + expert.to(tl.int64) * bias_expert_stride
            first = _add_bias(first, BiasRow, bias_n_stride, w_n, w_end)
            if TWO_PRODUCTS:
                second = _add_bias(second, BiasRow, bias_n_stride, n_out + n, 2 * n_out)

        if GATE is None:
            left, right = halves(first)
            _store(Out, left, start, height, n, n_out, n_out, OUT_TMA)
            _store(Out, right, start, height, n + HALF, n_out, n_out, OUT_TMA)
        else:
            if INTERLEAVED:
                if Pre is not None:
                    left, right = halves(first)
                    _store(Pre, left, start, height, w_n, w_end, w_end, OUT_TMA)
                    _store(Pre, right, start, height, w_n + HALF, w_end, w_end, OUT_TMA)
                gating, linear = tl.split(tl.reshape(first, [BM, HALF, 2]))
            else:
                gating, linear = first, second
                if Pre is not None:
                    _store(Pre, gating, start, height, n, n_out, 2 * n_out, OUT_TMA)
                    _store(Pre, linear, start, height, n_out + n, 2 * n_out, 2 * n_out, OUT_TMA)
            _store(Out, activate(gating, linear, alpha, limit, GATE), start, height, n, n_out, n_out, OUT_TMA)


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
    (n_rows, n_out), (n_matrices, n_in, _), n_slices = out.shape, w.shape, slices.sizes.shape[0]
    if n_matrices == 0:
        return
    if n_rows > 2**16 * tiles.m:  # an entry of the schedule has 16 bits for its block
        message = f"metadata: expected at most {2**16 * tiles.m} rows in a slice, got more"
        torch._assert_async(slices.sizes.max() <= 2**16 * tiles.m, message)
    schedule = slices.schedule[BLOCK_SIZES.index(tiles.m)].contiguous()
    max_blocks = min(n_blocks(n_slices, n_rows, tiles.m), schedule.shape[0])
    half, interleaved = tiles.n // 2, gate is not None and gate.interleaved
    two_products = gate is not None and not interleaved

    x_tma = tiles.tma > 0 and gather is None and suits_tma(x)
    k_major = w.stride(2) != 1
    stored_w = w.mT if k_major else w
    # Along the dense dimension a tile must start on a 16-byte boundary too.
    w_tma = tiles.tma > 0 and suits_tma(stored_w) and (k_major or not two_products or n_out * w.element_size() % 16 == 0)
    out_tma = tiles.tma > 1 and suits_tma(out) and n_out >= half
    w_n = half if two_products else tiles.n
    w_block = [1, w_n, tiles.k] if k_major else [1, tiles.k, w_n]
    launch(
        matmul_kernel, (grid_size(max_blocks * cdiv(n_out, tiles.n if gate is None else half), tiles, w), 1),
        ragged_descriptor(out, tiles.m, half) if out_tma else out,
        ragged_descriptor(pre, tiles.m, half) if out_tma and pre is not None else pre,
        ragged_descriptor(x, tiles.m, tiles.k) if x_tma else x,
        TensorDescriptor.from_tensor(stored_w, w_block) if w_tma else w,
        bias, gather, slices.sizes, slices.offs, schedule, *x.stride(), *w.stride(), *strides(bias, 2),
        n_slices, n_matrices, max_blocks, n_rows, x.shape[0], n_in, n_out, *(gate[1:] if gate else (0.0, 0.0)),
        BM=tiles.m, BN=tiles.n, BK=tiles.k, GROUP=tiles.group, FLATTEN=tiles.flatten,
        GATE=gate.kind if gate else None, INTERLEAVED=interleaved, EVEN_K=n_in > 0 and n_in % tiles.k == 0,
        PRECISION=precision(x), X_TMA=x_tma, W_TMA=w_tma, OUT_TMA=out_tma, K_MAJOR=k_major,
        **overlap(x.device), num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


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
    _run(out, None, x, w, slices, bias, gather, None, tiles or choose_tiles("matmul", w, n_rows))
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
