"""The small number types that formats are made of: nibbles, integers, E2M1, e4m3 and E8M0."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.checks import FLOATS
from ..._core.dispatch import PLAIN_TYPES
from .blocks import largest_in_blocks

E2M1_MAX = 6.0
E4M3_MAX = 448.0
SMALLEST_SCALE = 2.0**-126
# With its exponent at the low end of float16's, a number's bits stand for this share of it. So do a subnormal's.
E2M1_UNIT = 2.0**-14
E4M3_UNIT = 2.0**-8
_SIGN = -0x8000


class Rounded(NamedTuple):
    """Blocks as integer codes, with a scale and a zero point for each block."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor


def _split(words: Tensor, dtype: torch.dtype) -> Tensor:
    """Each word as several of a narrower dtype, low bits first. `view` alone refuses some strides of a size of 1."""
    return words.contiguous().unsqueeze(-1).view(dtype).flatten(-2)


def split_nibbles(words: Tensor) -> Tensor:
    """`[..., n]` of uint8 or int32 to int8 `[..., 2 * n]` or `[..., 8 * n]`, low nibble first."""
    pairs = _split(words, torch.uint8).short()
    # 15 more of the high nibble move it to the high byte.
    return _split(pairs.add_(pairs & 0xF0, alpha=15), torch.int8)


def join_nibbles(codes: Tensor, dtype: torch.dtype) -> Tensor:
    shifts = torch.arange(0, 8 * dtype.itemsize, 4, device=codes.device, dtype=dtype)
    return (codes.to(dtype).unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).to(dtype)


def scale_value(scales: Tensor) -> Tensor:
    """From scales as they are stored, where uint8 means E8M0, to float32."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def exponent_above(scales: Tensor) -> Tensor:
    """The biased exponent of the first power of two that is not below a finite float32."""
    return (scales.view(torch.int32) + 0x7FFFFF) >> 23


def e2m1_halves(pairs: Tensor) -> Tensor:
    """From uint8 `[..., n]` to float16 `[..., 2 * n]`: each number times `E2M1_UNIT`."""
    # The product puts each nibble at the top of its own 16 bits. The shift leaves a copy of the sign there.
    tops = pairs.int().mul_(2**12 + 2**24)
    return _split(tops, torch.int16).bitwise_right_shift_(3).bitwise_and_(_SIGN | 0x0E00).view(torch.float16)


def e4m3_halves(codes: Tensor) -> Tensor:
    """From e4m3 to float16: each number times `E4M3_UNIT`."""
    signed = codes.view(torch.int8)
    # On a CPU, moving the bits is several times as fast as PyTorch's conversion. But it would make a number of NaN.
    can_read = not torch.compiler.is_compiling() and type(codes) in PLAIN_TYPES and codes.is_cpu and codes.numel()
    if can_read and signed.max().item() < 0x7F and codes.view(torch.uint8).max().item() < 0xFF:
        return signed.short().mul_(2**7).bitwise_and_(_SIGN | 0x3F80).view(torch.float16)
    return codes.half().mul_(E4M3_UNIT)


def round_to_e2m1(scaled: Tensor) -> Tensor:
    """The nearest codes, and of two the even one. NaN becomes 0."""
    sizes = scaled.abs().nan_to_num(0).clamp(max=E2M1_MAX)
    # The steps are 0.5 up to 2, then 1 up to 4, then 2.
    codes = torch.where(sizes < 2, 2 * sizes, torch.where(sizes < 4, sizes, sizes / 2)).round()
    return codes + 2 * (sizes >= 2) + 2 * (sizes >= 4) + 8 * (scaled < 0)


def round_to_e4m3(blocks: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """Return the values, and a float32 scale for each block."""
    scales = (largest_in_blocks(blocks) * (1 / E4M3_MAX)).clamp(min=SMALLEST_SCALE)
    if power_of_two:
        scales = torch.where(scales.isnan(), scales, (exponent_above(scales) << 23).view(torch.float32))
    return (blocks * scales.reciprocal()).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scales


def round_to_integers(blocks: Tensor, bits: int, with_zero_points: bool, dtype: torch.dtype) -> Rounded:
    """For blocks of one row. Codes and zero points count from 0, and the scales have `dtype`, or at most 32 bits."""
    top, high = 2**bits - 1, largest_in_blocks(blocks)
    low = -high
    if with_zero_points:  # `minimum` keeps the NaN
        high, low = blocks.amax(3, True).clamp(min=0).minimum(high), blocks.amin(3, True).clamp(max=0)
    dtype = dtype if dtype in FLOATS else torch.float32
    exact, tiny = high / top - low / top, torch.finfo(dtype).tiny
    # A subnormal scale has few digits. Rounded down, it would clip the ends of its block by several steps.
    step = tiny * torch.finfo(dtype).eps
    scales = exact.to(dtype)
    scales = torch.where((scales < exact) & (scales < tiny), scales + step, scales).clamp(min=step)
    middle = torch.full_like(low, 2 ** (bits - 1))
    zeros = (-low / scales).nan_to_num(0).round().clamp(0, top) if with_zero_points else middle
    return Rounded(((blocks / scales).nan_to_num(0).round() + zeros).clamp(0, top), scales, zeros)
