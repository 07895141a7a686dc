"""The ways to store matrices, one class for each: its layout, and its arithmetic in PyTorch."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..checks import FLOATS, check_devices, check_size, check_tensor

E4M3_MAX = 448.0
_SMALLEST_SCALE = 2.0**-126

Packed = tuple[Tensor, Tensor, Tensor | None]
"""Values, scales and zero points."""


@dataclass(frozen=True, eq=False)
class Format:
    """How a projection's matrices are stored. `format_for` keeps one instance for each set of fields."""

    name: ClassVar[str] = "dense"
    value_dtype: ClassVar[torch.dtype]
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]]
    per_value: ClassVar[int] = 1
    """The weights in one element of `values`."""

    scheme: str = "dense"
    """The class and the other fields as text, which is how operators and stored programs carry them."""
    block: tuple[int, int] = (1, 1)
    """The outputs and the inputs that share a scale."""
    input_block: int = 0
    """The columns of a row that share a scale when it is rounded to e4m3, or 0 if it is not."""
    input_power_of_two: bool = False
    """Whether the scales of the rows are rounded up to a power of two."""

    def is_valid(self) -> bool:
        """Whether the format has such blocks."""
        return True

    def shape(self, values: Tensor) -> torch.Size:
        """`(experts, in, out)` of packed values."""
        return torch.Size((values.shape[0], values.shape[2] * self.per_value, values.shape[1]))

    def check(self, name: str, values: Tensor, scales: Tensor, zero_points: Tensor | None) -> None:
        """Require the layout that the kernels read. `name` is what the caller knows `values` by."""
        check_tensor(name, values, ("experts", "out", "packed in"), (self.value_dtype,))
        check_tensor("scales", scales, ("experts", "blocks of out", "blocks of in"), self.scale_dtypes)
        n_experts, n_in, n_out = self.shape(values)
        if self.per_value > 1 and n_in % self.block[1] != 0:
            raise ValueError(f"{name}: expected an input width that is a multiple of {self.block[1]}, got {n_in}")
        check_size("scales", scales, 0, n_experts, f"the experts of {name}")
        check_size("scales", scales, 1, (n_out + self.block[0] - 1) // self.block[0], "one for each block of outputs")
        check_size("scales", scales, 2, (n_in + self.block[1] - 1) // self.block[1], "one for each block of inputs")
        if zero_points is not None:
            if self.name != "int4":
                raise ValueError(f"zero_points: expected None for {self.name}, got a tensor")
            check_tensor("zero_points", zero_points, ("experts", "out / 8", "groups"), (torch.int32,))
            check_size("zero_points", zero_points, 0, n_experts, f"the experts of {name}")
            check_size("zero_points", zero_points, 1, (n_out + 7) // 8, "one for every 8 outputs")
            check_size("zero_points", zero_points, 2, scales.shape[2], "the groups of scales")
        check_devices(name, values, scales=scales, zero_points=zero_points)

    def unpack(self, values: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
        """One expert's matrix: `[out, in]`, in float32."""
        raise NotImplementedError

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        """Round one expert's matrix, `[out, in]`, to nearest. A NaN or an infinity makes its block NaN."""
        raise NotImplementedError


def _as_float(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _split_nibbles(words: Tensor) -> Tensor:
    """`[..., n]` of uint8 or int32 to `[..., 2 * n]` or `[..., 8 * n]`, low nibble first."""
    return torch.stack([words >> shift & 15 for shift in range(0, 8 * words.element_size(), 4)], -1).flatten(-2)


def _join_nibbles(codes: Tensor, dtype: torch.dtype) -> Tensor:
    shifts = torch.arange(0, 8 * dtype.itemsize, 4, device=codes.device, dtype=dtype)
    return (codes.to(dtype).unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).to(dtype)


def _blocks(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """`[blocks of rows, rows, blocks of columns, columns]` in float32, filled up with zeros."""
    height, width = (max(min(size, whole), 1) for size, whole in zip(block, matrix.shape, strict=True))
    padded = pad(matrix.float(), (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height))
    return padded.reshape(padded.shape[0] // height, height, padded.shape[1] // width, width)


def _from_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: like.shape[0], : like.shape[1]]


def _largest(blocks: Tensor) -> Tensor:
    """The largest magnitude in each block, and NaN for an infinity."""
    return blocks.abs().amax((1, 3), keepdim=True).nan_to_num(torch.nan, torch.nan)


def _exponent_above(scales: Tensor) -> Tensor:
    """The biased exponent of the first power of two that is not below a finite float32."""
    return (scales.view(torch.int32) + 0x7FFFFF) >> 23


def _round_to_e4m3(blocks: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    scales = (_largest(blocks) * (1 / E4M3_MAX)).clamp(min=_SMALLEST_SCALE)
    if power_of_two:
        scales = torch.where(scales.isnan(), scales, (_exponent_above(scales) << 23).view(torch.float32))
    return (blocks * scales.reciprocal()).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scales


def round_rows(rows: Tensor, format: Format) -> Tensor:
    """`[rows, in]` in float32: what the rows stand for once they are rounded to e4m3."""
    codes, scales = _round_to_e4m3(_blocks(rows, (1, format.input_block)), format.input_power_of_two)
    return _from_blocks(codes.float() * scales, rows)


@dataclass(frozen=True, eq=False)
class MXFP4(Format):
    """Two e2m1 codes in a byte, and a power of two (E8M0) for every 32 inputs."""

    name, value_dtype, scale_dtypes, per_value = "mxfp4", torch.uint8, (torch.uint8,), 2

    def is_valid(self) -> bool:
        return self.block == (1, 32)

    def unpack(self, values: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
        codes = _split_nibbles(values).short()
        # At the low end of float16's exponent, the same bits are 2^-14 of the value, the subnormal 0.5 too.
        matrix = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float().mul_(2.0**14)
        return matrix.unflatten(1, (scales.shape[1], 32)).mul_(_as_float(scales)[..., None]).flatten(1)

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        blocks = _blocks(matrix, self.block)
        largest = _largest(blocks)
        # Rounded up, so that nothing is clipped.
        scales = torch.where(largest.isnan(), 255, _exponent_above(largest / 6).clamp(min=1)).to(torch.uint8)
        sizes = (blocks.abs() / _as_float(scales)).nan_to_num(0)
        # The steps are 0.5 up to 2, then 1 up to 4, then 2.
        codes = torch.where(sizes < 2, 2 * sizes, torch.where(sizes < 4, sizes, sizes / 2)).round()
        codes += 2 * (sizes >= 2) + 2 * (sizes >= 4) + 8 * (blocks < 0)
        return _join_nibbles(_from_blocks(codes, matrix), torch.uint8), scales[:, 0, :, 0], None


@dataclass(frozen=True, eq=False)
class FP8(Format):
    """e4m3 values, and a float or E8M0 factor for each block. The last blocks may be partial."""

    name, value_dtype, scale_dtypes = "fp8", torch.float8_e4m3fn, (*FLOATS, torch.uint8)

    def unpack(self, values: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
        return _from_blocks(_blocks(values, self.block) * _as_float(scales)[:, None, :, None], values)

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        codes, scales = _round_to_e4m3(_blocks(matrix, self.block), power_of_two=False)
        return _from_blocks(codes, matrix), scales[:, 0, :, 0], None


@dataclass(frozen=True, eq=False)
class Int4(Format):
    """Eight codes in an int32, which stand for `(code - zero point) * scale`. Without zero points, each is 8."""

    name, value_dtype, scale_dtypes, per_value = "int4", torch.int32, FLOATS, 8

    def is_valid(self) -> bool:
        return self.block[0] == 1 and self.block[1] % 8 == 0 and not self.input_block

    def unpack(self, values: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
        codes = _split_nibbles(values).unflatten(1, (scales.shape[1], self.block[1]))
        zeros = 8 if zero_points is None else _split_nibbles(zero_points.T).T[: values.shape[0], :, None]
        return codes.sub_(zeros).float().mul_(scales[..., None]).flatten(1)

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        blocks = _blocks(matrix, self.block)
        high = _largest(blocks)
        low = -high
        if with_zero_points:  # `minimum` keeps the NaN
            high, low = blocks.amax(3, True).clamp(min=0).minimum(high), blocks.amin(3, True).clamp(max=0)
        dtype = matrix.dtype if matrix.dtype in FLOATS else torch.float32
        scales = (high / 15 - low / 15).to(dtype).clamp(min=torch.finfo(dtype).tiny * torch.finfo(dtype).eps)
        zeros = (-low / scales).nan_to_num(0).round().clamp(0, 15) if with_zero_points else torch.full_like(low, 8)
        codes = ((blocks / scales).nan_to_num(0).round() + zeros).clamp(0, 15)
        zero_points = _join_nibbles(pad(zeros[:, 0, :, 0].T, (0, -matrix.shape[0] % 8)), torch.int32).T
        values = _join_nibbles(_from_blocks(codes, matrix), torch.int32)
        return values, scales[:, 0, :, 0], zero_points if with_zero_points else None


DENSE = Format()
FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (MXFP4, FP8, Int4)}


def write_scheme(name: str, block: tuple[int, int], input_block: int = 0, input_power_of_two: bool = False) -> str:
    """Such as "fp8 128x128", or with rounded rows "fp8 128x128 e4m3 128" and "fp8 128x128 e4m3 128 e8m0"."""
    rows = f" e4m3 {input_block}" + (" e8m0" if input_power_of_two else "") if input_block else ""
    return f"{name} {block[0]}x{block[1]}{rows}"


def _read_scheme(scheme: str) -> Format:
    """A scheme may come from a file, and a kernel that relies on its format's block would read past the scales."""
    name, _, rest = scheme.partition(" ")
    sizes = [int(word) for word in rest.replace("x", " ").split(" ") if word.isdecimal()]
    if name in FORMATS and len(sizes) >= 2 and min(sizes) > 0:
        format = FORMATS[name](scheme, (sizes[0], sizes[1]), sizes[2] if sizes[2:] else 0, scheme.endswith("e8m0"))
        if format.is_valid() and scheme == write_scheme(
            name, format.block, format.input_block, scheme.endswith("e8m0")
        ):
            return format
    raise ValueError(f"scheme: expected one that from_mxfp4, from_fp8 or from_int4 writes, got {scheme!r}")


_read_scheme_once = functools.cache(_read_scheme)


def format_for(scheme: str) -> Format:
    """The packed format of that scheme. Dynamo warns of a cache, and an operator looks its format up again."""
    return _read_scheme(scheme) if torch.compiler.is_dynamo_compiling() else _read_scheme_once(scheme)
