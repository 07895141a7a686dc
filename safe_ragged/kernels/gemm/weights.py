"""How a kernel gets a projection, and the only functions that read it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...weights import Projection
from ..formats import decoder
from ..runtime import Descriptor, is_aligned, suits_tma, whole_descriptor
from ..stacks import PairedStack, Stack, load_stack
from .kernel import Tiles


class Weights(NamedTuple):
    """A projection as one argument of a kernel. Its format is in a `Packing`."""

    matrices: Stack
    bias: Stack | None
    scales: Stack | None = None
    zero_points: Stack | None = None
    factors: Stack | None = None
    addends: Stack | None = None
    """`Problem.addends`, which have a slot in the place of an expert."""
    end: None = None
    """Triton 3.6 loses a stride of 1 in a stack that comes after the last None."""


def _stack(stored: Tensor) -> Stack:
    """Of `[experts, out, in]` or `[experts, out]`."""
    if len(stored.shape) == 2:
        return Stack(stored, stored.stride(0), 0, stored.stride(1))
    if stored.dtype == torch.float8_e4m3fn:  # before compute capability 8.9, Triton refuses even a pointer to it
        stored = stored.view(torch.uint8)
    return Stack(stored, stored.stride(0), stored.stride(2), stored.stride(1))


def _stacks(projection: Projection) -> dict[str, Any]:
    values, format = projection.values, projection.format
    others = {"bias": projection.bias, "scales": projection.scales, format.extra or "": projection.extra}
    matrices = Stack(values, *values.stride()) if projection.scales is None else _stack(values)
    return {"matrices": matrices} | {name: _stack(its) for name, its in others.items() if its is not None}


def kernel_weights(projection: Projection, addends: Tensor | None = None) -> Weights:
    stacks = _stacks(projection)
    for name, (second, *_) in _stacks(projection.linear).items() if projection.linear else ():
        half = second.shape[2 if name == "matrices" and projection.scales is None else 1]
        misaligned = 0 if is_aligned(stacks[name].start) and is_aligned(second) else 1
        stacks[name] = PairedStack._make((*stacks[name], second, half, misaligned))
    stacks.setdefault("bias", None)
    return Weights(**stacks, addends=None if addends is None else _stack(addends))


def weight_descriptor(projection: Projection, in_halves: bool, tiles: Tiles) -> Descriptor | None:
    """A descriptor of the matrices as they are stored, or None if TMA cannot read their tiles."""
    w, half = projection.values, tiles.n // 2
    (n_experts, n_in, width), k_major = w.shape, w.stride(2) != 1
    stored: Any = w.mT if k_major else w
    if not tiles.tma or projection.scales is not None or projection.linear or not suits_tma(stored):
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
def load_tile(
    w, Columns, expert, k, ks, is_k, n, columns, is_column, n_in, n_out, DTYPE: tl.constexpr, EVEN_K: tl.constexpr,
    PACKING: tl.constexpr,
):  # fmt: skip
    """`[BK, BN]` of the matrices: the steps `ks`, which start at `k`, of the `weight_columns` of `n`.

    `Columns` are their `column_pointers`, from before the loop. Otherwise a flattened loop would load single elements.
    """
    if PACKING is None:
        exists = is_k[:, None] & is_column[None, :]
        tile = tl.load(Columns + ks.to(tl.int64)[:, None] * w.matrices.k_stride, mask=exists, other=0)
    else:
        DECODE: tl.constexpr = decoder(PACKING.format)
        if PACKING.transposed:
            outs = ks.to(tl.int64)[:, None]
            tile = DECODE(w, expert, outs, is_k[:, None], n, n_out, columns.shape[0], PACKING).to(DTYPE)
        else:
            outs, is_out = columns[:, None], is_column[:, None]
            tile = DECODE(w, expert, outs, is_out, k, None if EVEN_K else n_in, ks.shape[0], PACKING).to(DTYPE).T
        if not EVEN_K:  # the rows are zero there, but a block's scale could make the product NaN
            tile = tl.where(is_k[:, None], tile, tl.zeros_like(tile))
    return tile


@triton.jit
def load_bias(w, expert, columns, mask):
    """In float32."""
    return load_stack(w.bias, expert, tl.cast(0, tl.int32), columns, mask).to(tl.float32)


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
