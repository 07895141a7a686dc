"""`quantize_input`: rows rounded to e4m3, with a scale for each block of columns or for the whole row."""

import triton
import triton.language as tl
from torch import Tensor

from ..weights import Format
from .runtime import cdiv, empty, launch, power_of_two
from .runtime.dependent import await_inputs

# A program keeps a block of up to so many columns in registers, and reads a wider one twice.
_MOST_COLUMNS = 8192


@triton.jit
def magnitudes(values):
    """Of float32. As integers, they keep their order, and NaN lies above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scales_for(largest, POWER_OF_TWO: tl.constexpr):
    """From the largest of each block's `magnitudes`."""
    scales = tl.maximum(largest.to(tl.float32, bitcast=True) * (1 / 448), 2.0**-126)
    if POWER_OF_TWO:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(largest < 0x7F800000, scales, float("nan"))


@triton.jit
def scale_for_e4m3(blocks, POWER_OF_TWO: tl.constexpr):
    """Return the values to round, `[rows, block]`, and their scales, `[rows, 1]`, both in float32.

    A NaN or an infinity makes its block's scale NaN.
    """
    blocks = blocks.to(tl.float32)
    scales = scales_for(tl.max(magnitudes(blocks), 1, keep_dims=True), POWER_OF_TWO)
    return blocks * tl.div_rn(1.0, scales), scales


@triton.jit
def _round_to_e4m3(scaled):
    """In float32, and without the FP8 instructions that older GPUs lack."""
    # Beside a number 2^20 times as large, float32 keeps three bits of the fraction. Below 2^-6 the step is fixed.
    sizes = tl.minimum(tl.abs(scaled), 448.0)
    exponents = tl.maximum(sizes, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    large = (exponents + (20 << 23)).to(tl.float32, bitcast=True)
    signs = scaled.to(tl.int32, bitcast=True) & -(2**31)
    return ((sizes + large - large).to(tl.int32, bitcast=True) | signs).to(tl.float32, bitcast=True)


@triton.jit
def rounded_values(scaled, scales, DTYPE: tl.constexpr, POWER_OF_TWO: tl.constexpr):
    """From the results of `scale_for_e4m3` to what the rounded rows stand for."""
    rounded = _round_to_e4m3(scaled) * scales
    if POWER_OF_TWO and tl.float16 == DTYPE:  # its largest numbers round up to 2^16, which it lacks
        rounded = tl.where(tl.abs(rounded) > 65504.0, rounded * (65504 / 65536), rounded)
    return rounded.to(DTYPE)


@triton.jit
def _store_rounded(Out, scaled, scales, exists, POWER_OF_TWO: tl.constexpr):
    tl.store(Out, rounded_values(scaled, scales, Out.dtype.element_ty, POWER_OF_TWO), mask=exists)


@triton.jit(do_not_specialize=["n_rows"])
def round_rows_kernel(
    Out, X, row_stride, column_stride, n_rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr, PADDED: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    n_blocks, lanes = tl.cdiv(width, BLOCK), tl.arange(0, PADDED)[None, :]
    rows = (tl.program_id(0) // n_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % n_blocks * BLOCK + lanes
    if BLOCK <= PADDED:
        exists = (rows < n_rows) & (lanes < BLOCK) & (columns < width)
        blocks = tl.load(X + rows * row_stride + columns.to(tl.int64) * column_stride, mask=exists, other=0)
        values, scales = scale_for_e4m3(blocks, POWER_OF_TWO)
        _store_rounded(Out + rows * width + columns, values, scales, exists, POWER_OF_TWO)
    else:
        largest = tl.zeros([ROWS, 1], tl.int32)
        for first in range(0, BLOCK, PADDED):
            exists = (rows < n_rows) & (first + lanes < BLOCK) & (first + columns < width)
            part = tl.load(X + rows * row_stride + (first + columns).to(tl.int64) * column_stride, mask=exists, other=0)
            largest = tl.maximum(largest, tl.max(magnitudes(part.to(tl.float32)), 1, keep_dims=True))
        scales = scales_for(largest, POWER_OF_TWO)
        for first in range(0, BLOCK, PADDED):
            exists = (rows < n_rows) & (first + lanes < BLOCK) & (first + columns < width)
            part = tl.load(X + rows * row_stride + (first + columns).to(tl.int64) * column_stride, mask=exists, other=0)
            values = part.to(tl.float32) * tl.div_rn(1.0, scales)
            _store_rounded(Out + rows * width + first + columns, values, scales, exists, POWER_OF_TWO)


def round_rows(x: Tensor, format: Format) -> Tensor:
    """`x`, `[rows, in]`, as weights of this format take it, in its own dtype."""
    n_rows, width = x.shape
    if not format.input_block or width == 0:
        return x
    block = min(format.input_block, int(width))
    out, padded = empty(x, x.shape), power_of_two(min(block, _MOST_COLUMNS))
    height = cdiv(2048, padded)
    launch(
        round_rows_kernel, (cdiv(n_rows, height) * cdiv(width, block), 1), out, x, *x.stride(), n_rows, width,
        ROWS=height, BLOCK=block, PADDED=padded, POWER_OF_TWO=format.input_power_of_two, num_warps=4,
    )  # fmt: skip
    return out
