"""What the two matmul kernels share: the product of two tiles, and the order of tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def precision(x: Tensor, other: Tensor | None = None) -> str:
    """How `multiply` treats `x`, following PyTorch's TF32 setting.

    Beside float16, the `other` operand may be float32 for the sake of its range. TF32 has as many digits as float16.
    """
    if x.dtype != torch.float32 and (other is None or other.dtype == x.dtype):
        return "half"
    is_nvidia = x.device.type == "cuda" and not torch.version.hip
    if x.dtype != torch.float32:
        return "tf32" if is_nvidia else "ieee"
    return "tf32" if is_nvidia and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


@triton.jit
def _round_to_tf32(x):
    """Tensor cores would cut the low bits off, which doubles the error and biases it."""
    rounded = ((x.to(tl.uint32, bitcast=True) + 0x1000) & 0xFFFFE000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@triton.jit
def multiply(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b` in float32."""
    if PRECISION == "half":
        total = tl.dot(a, b, total)
    elif PRECISION == "tf32":
        total = tl.dot(_round_to_tf32(a), _round_to_tf32(b), total, input_precision="tf32")
    else:
        # A sum of the tiles' sums has less error than one long chain. Triton would fold a plain `+` into the chain.
        total = tl.fma(tl.dot(a, b, input_precision="ieee"), tl.full(total.shape, 1, tl.float32), total)
    return total


@triton.jit
def locate(tile, tiles_m, tiles_n, group):
    """The row and column of a tile. `group` rows go through the columns together, so both operands stay in L2."""
    first = tile // (group * tiles_n) * group
    height = tl.minimum(tiles_m - first, group)
    within = tile - first * tiles_n
    return first + within % height, within // height


@triton.jit
def halves(tile):
    """The left and right half of a tile. Storing them in turn leaves shared memory for one more stage."""
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))
