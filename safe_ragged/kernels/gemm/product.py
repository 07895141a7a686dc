"""One tile of rows times one expert's weights: the main loop of the matmuls."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gates import weight_columns
from .operands import multiply, suits_tma
from .tiles import Tiles


def weight_descriptor(w: Tensor, in_halves: bool, tiles: Tiles) -> TensorDescriptor | None:
    """A descriptor of the weights as they are stored, or None if the copy engine cannot read their tiles."""
    half, k_major = tiles.n // 2, w.stride(2) != 1
    stored = w.mT if k_major else w
    if not tiles.tma or not suits_tma(stored):
        return None
    if k_major and in_halves:
        return TensorDescriptor.from_tensor(stored.unflatten(1, (2, -1)), [1, 2, half, tiles.k])
    if k_major:
        return TensorDescriptor.from_tensor(stored, [1, tiles.n, tiles.k])
    if in_halves and (tiles.flatten or w.shape[2] // 2 * w.element_size() % 16):
        # The second half must start on a 16-byte boundary. In a flattened loop two products would not overlap.
        return None
    return TensorDescriptor.from_tensor(stored, [1, tiles.k, half if in_halves else tiles.n])


@triton.jit
def _copy_w(W, expert, k, n, K_MAJOR: tl.constexpr):
    """`[BK, BN]` of the weights, through the copy engine."""
    if len(W.block_shape) == 4:
        tile = tl.reshape(W.load([expert, 0, n, k]), [2 * W.block_shape[2], W.block_shape[3]]).T
    elif K_MAJOR:
        tile = tl.reshape(W.load([expert, n, k]), [W.block_shape[1], W.block_shape[2]]).T
    else:
        tile = tl.reshape(W.load([expert, k, n]), [W.block_shape[1], W.block_shape[2]])
    return tile


@triton.jit
def _add_bias(tile, Bias, stride, n, n_out, PAIRING: tl.constexpr):
    columns, exists = weight_columns(n, n_out, tile.shape[1], PAIRING)
    return tile + tl.load(Bias + columns * stride, mask=exists, other=0).to(tl.float32)[None, :]


@triton.jit
def tile_product(
    X, W, Bias, start, height, sources, is_row, expert, n,
    x_row_stride, x_k_stride, w_expert_stride, w_k_stride, w_n_stride, bias_expert_stride, bias_n_stride, n_in, n_out,
    BN: tl.constexpr, BK: tl.constexpr, PAIRING: tl.constexpr, EVEN_K: tl.constexpr, PRECISION: tl.constexpr,
    X_TMA: tl.constexpr, W_TMA: tl.constexpr, K_MAJOR: tl.constexpr,
):  # fmt: skip
    """`[rows, BN]` in float32, with the bias, for the `weight_columns` of `n`.

    The copy engine takes `height` rows of `X` from `start` on. Otherwise they are `sources`, masked by `is_row`.
    """
    BM: tl.constexpr = sources.shape[0]
    # Only where the weights are dense along k can one copy bring both halves as one operand.
    TWO_PRODUCTS: tl.constexpr = PAIRING == "halves" and W_TMA and not K_MAJOR
    W_BN: tl.constexpr = BN // 2 if TWO_PRODUCTS else BN
    steps = tl.maximum(tl.cdiv(n_in, BK), 1)
    tl.assume(steps > 0)
    if not X_TMA:
        Rows = X + sources.to(tl.int64)[:, None] * x_row_stride
    if not W_TMA:
        columns, is_column = weight_columns(n, n_out, BN, PAIRING)
        Columns = W + expert.to(tl.int64) * w_expert_stride + columns[None, :] * w_n_stride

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
        if W_TMA:
            w = _copy_w(W, expert, k, 2 * n if PAIRING == "interleaved" else n, K_MAJOR)
        else:
            w = tl.load(Columns + ks.to(tl.int64)[:, None] * w_k_stride, is_k[:, None] & is_column[None, :], other=0)
        if TWO_PRODUCTS:
            w_second = _copy_w(W, expert, k, n_out + n, K_MAJOR)
        total = multiply(x, w, total, PRECISION)
        if TWO_PRODUCTS:
            second = multiply(x, w_second, second, PRECISION)

    if TWO_PRODUCTS:
        total = tl.reshape(tl.permute(tl.join(total, second), [0, 2, 1]), [BM, BN])
    if Bias is not None:
        total = _add_bias(total, Bias + expert.to(tl.int64) * bias_expert_stride, bias_n_stride, n, n_out, PAIRING)
    return total
