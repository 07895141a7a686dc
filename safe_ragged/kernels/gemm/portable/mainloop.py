"""One tile of rows times one expert's weights: the main loop of the matmuls."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import load_ragged

from ...formats import packing_of
from ...gates import gate_constants, gate_variant, pairing_of
from ...operands import multiply, precision
from ...stacks import column_pointers
from ..kernel import Tiles
from ..problem import Problem
from ..weights import copy_tile, kernel_weights, load_bias, load_tile, weight_columns, weight_descriptor


def product_arguments(x: Tensor, problem: Problem, tiles: Tiles) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For a kernel that calls `tile_product`: its arguments from `Matrices` to `limit`, and its constants."""
    projection, gate, n_in, pairing = problem.projection, problem.gate, problem.n_in, pairing_of(problem.gate)
    descriptor = weight_descriptor(projection, pairing == "halves", tiles)
    arguments = descriptor, kernel_weights(projection), *x.stride(), n_in, problem.n_out, *gate_constants(gate)
    constants = dict(
        BN=tiles.n, BK=tiles.k, GATE=gate_variant(gate), PAIRING=pairing,
        EVEN_K=n_in > 0 and n_in % tiles.k == 0, PRECISION=precision(x), K_MAJOR=projection.values.stride(2) != 1,
        PACKING=packing_of(projection, tiles.n if problem.transposed else tiles.k, problem.transposed),
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return arguments, constants


@triton.jit
def tile_product(
    X, Matrices, w, x_row_stride, x_k_stride, n_in, n_out, start, height, sources, is_row, expert, n,
    BN: tl.constexpr, BK: tl.constexpr, PAIRING: tl.constexpr, EVEN_K: tl.constexpr, PRECISION: tl.constexpr,
    K_MAJOR: tl.constexpr, PACKING: tl.constexpr, X_TMA: tl.constexpr,
):  # fmt: skip
    """`[rows, BN]` in float32, for the `weight_columns` of `n`.

    TMA takes `height` rows of `X` from `start` on. Otherwise they are `sources`, masked by `is_row`.
    """
    BM: tl.constexpr = sources.shape[0]
    # Only where the weights are dense along k can one copy bring both halves as one operand.
    TWO_PRODUCTS: tl.constexpr = PAIRING == "halves" and Matrices is not None and not K_MAJOR
    W_BN: tl.constexpr = BN // 2 if TWO_PRODUCTS else BN
    steps = tl.maximum(tl.cdiv(n_in, BK), 1)
    tl.assume(steps > 0)
    if not X_TMA:
        Rows = X + sources.to(tl.int64)[:, None] * x_row_stride
    if Matrices is None:
        columns, is_column = weight_columns(n, n_out, BN, PAIRING)
        Columns = column_pointers(w.matrices, expert, columns[None, :])

    total = tl.zeros([BM, W_BN], tl.float32)
    second = tl.zeros([BM, W_BN], tl.float32)
    for step in range(steps):
        k = step * BK
        ks = k + tl.arange(0, BK)
        is_k = (ks < n_in) | EVEN_K
        if X_TMA:
            x = load_ragged(X, start, height, [0, k])
        else:
            x = tl.load(Rows + ks.to(tl.int64)[None, :] * x_k_stride, is_row[:, None] & is_k[None, :], other=0)
        if Matrices is None:
            tile = load_tile(
                w, Columns, expert, k, ks, is_k, n, columns, is_column, n_in, n_out, x.dtype, EVEN_K, PACKING
            )
        else:
            tile = copy_tile(Matrices, expert, k, 2 * n if PAIRING == "interleaved" else n, K_MAJOR)
        if TWO_PRODUCTS:
            second_tile = copy_tile(Matrices, expert, k, n_out + n, K_MAJOR)
        total = multiply(x, tile, total, PRECISION)
        if TWO_PRODUCTS:
            second = multiply(x, second_tile, second, PRECISION)

    if TWO_PRODUCTS:
        total = tl.reshape(tl.permute(tl.join(total, second), [0, 2, 1]), [BM, BN])
    return total


@triton.jit
def add_bias(total, w, expert, n, n_out, PAIRING: tl.constexpr):
    """After every product, as in Hopper's kernels, so that both give the same bits."""
    if w.bias is not None:
        outputs, is_output = weight_columns(n, n_out, total.shape[1], PAIRING)
        total += load_bias(w, expert, outputs, is_output)[None, :]
    return total


@triton.jit
def add_update(
    total, update, start, height, expert, n, n_out, RANK: tl.constexpr, PAIRING: tl.constexpr, PRECISION: tl.constexpr
):
    """To a `tile_product`, as its last steps."""
    STEP: tl.constexpr = 16 if RANK <= 16 or PRECISION != "half" else 32
    width = n_out if PAIRING == "none" else 2 * n_out
    rows = tl.arange(0, total.shape[0])[:, None]
    columns, is_column = weight_columns(n, n_out, total.shape[1], PAIRING)
    Rows = update.rows + (start + rows).to(tl.int64) * RANK
    Columns = update.factor + expert.to(tl.int64) * RANK * width + columns[None, :]
    for first in tl.range(0, RANK, STEP, num_stages=2):
        ranks = first + tl.arange(0, STEP)
        left = tl.load(Rows + ranks[None, :], mask=(rows < height) & (ranks[None, :] < RANK), other=0)
        exists = is_column[None, :] & (ranks[:, None] < RANK)
        right = tl.load(Columns + ranks[:, None].to(tl.int64) * width, mask=exists, other=0)
        total = multiply(left, right.to(left.dtype), total, PRECISION)
    return total
