"""How a kernel gets a projection, and the only functions that read it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...weights import Projection
from ..runtime import Descriptor, suits_tma, whole_descriptor
from .tiles import Tiles


class Stack(NamedTuple):
    """One array for each expert, indexed by a column of the output, `n`, and a step of the sum, `k`."""

    start: Tensor
    expert_stride: int
    k_stride: int
    n_stride: int


class Weights(NamedTuple):
    """A projection as one argument of a kernel."""

    matrices: Stack
    bias: Stack | None


def kernel_weights(projection: Projection) -> Weights:
    values, bias = projection.values, projection.bias
    biases = None if bias is None else Stack(bias, bias.stride(0), 0, bias.stride(1))
    return Weights(Stack(values, *values.stride()), biases)


def weight_descriptor(projection: Projection, in_halves: bool, tiles: Tiles) -> Descriptor | None:
    """A descriptor of the matrices as they are stored, or None if TMA cannot read their tiles."""
    w, half = projection.values, tiles.n // 2
    (n_experts, n_in, width), k_major = w.shape, w.stride(2) != 1
    stored: Any = w.mT if k_major else w
    if not tiles.tma or not suits_tma(stored):
        return None
    if k_major and in_halves:
        strides = w.stride(0), width // 2 * w.stride(2), w.stride(2), 1
        return Descriptor(stored, (n_experts, 2, width // 2, n_in), strides, [1, 2, half, tiles.k])
    if k_major:
        return whole_descriptor(stored, [1, tiles.n, tiles.k])
    if in_halves and (tiles.flatten or width // 2 * w.element_size() % 16):
        # The second half must start on a 16-byte boundary. In a flattened loop two products would not overlap.
        return None
    return whole_descriptor(stored, [1, tiles.k, half if in_halves else tiles.n])


@triton.jit
def weight_columns(n, n_out, BN: tl.constexpr, PAIRING: tl.constexpr):
    """The columns of the matrices that give the outputs from `n` on, and which of them exist."""
    lanes = tl.arange(0, BN)
    if PAIRING == "halves":  # the tile's left half is the gate, and its right half lies `n_out` further on
        columns = n + lanes % (BN // 2)
        exists = columns < n_out
        columns += lanes // (BN // 2) * n_out
    elif PAIRING == "interleaved":
        columns = 2 * n + lanes
        exists = columns < 2 * n_out
    else:
        columns = n + lanes
        exists = columns < n_out
    return columns.to(tl.int64), exists


@triton.jit
def load_stack(stack, expert, ks, columns, mask):
    """The elements at indices that broadcast together, and 0 where `mask` is false. `columns` is 64-bit."""
    Columns = stack.start + expert.to(tl.int64) * stack.expert_stride + columns * stack.n_stride
    return tl.load(Columns + ks.to(tl.int64) * stack.k_stride, mask=mask, other=0)


@triton.jit
def load_bias(w, expert, columns, mask):
    """In float32."""
    return load_stack(w.bias, expert, tl.zeros([], tl.int32), columns, mask).to(tl.float32)


@triton.jit
def copy_tile(Matrices, expert, k, n, K_MAJOR: tl.constexpr):
    """`[BK, BN]` of the matrices, through their `weight_descriptor`."""
    if len(Matrices.block_shape) == 4:
        tile = tl.reshape(Matrices.load([expert, 0, n, k]), [2 * Matrices.block_shape[2], Matrices.block_shape[3]]).T
    elif K_MAJOR:
        tile = tl.reshape(Matrices.load([expert, n, k]), [Matrices.block_shape[1], Matrices.block_shape[2]]).T
    else:
        tile = tl.reshape(Matrices.load([expert, k, n]), [Matrices.block_shape[1], Matrices.block_shape[2]])
    return tile
