"""int8: signed bytes, which stand for `(value - zero point) * scale`. Without zero points, each is 0."""

import torch
from torch import Tensor

from ..._core.checks import FLOATS, check_size, check_tensor
from .base import Format, Packed, Scaling
from .blocks import from_blocks, to_blocks
from .codes import round_to_integers


class Int8(Format):
    name = "int8"
    bits = 8
    value_dtype = torch.int8
    scale_dtypes = FLOATS
    extra = "zero_points"
    options = ("group_size", "zero_points")

    def is_valid(self) -> bool:
        return self.block[0] == 1

    def check_extra(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> None:
        if extra is not None:
            check_tensor("zero_points", extra, ("experts", "out", "groups"), (torch.int8,))
            check_size("zero_points", extra, 1, values.shape[1], "one for each output")
            check_size("zero_points", extra, 2, scales.shape[2], "the groups of scales")

    def decode(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        if zeros is None:
            return values
        return values.short().view(*zeros.shape, self.block[1]).sub_(zeros.unsqueeze(2)).flatten(1)

    def scaling(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> Scaling:
        return Scaling(scales.float(), None if extra is None else extra.short())

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        codes, scales, zeros = round_to_integers(to_blocks(matrix, self.block), 8, with_zero_points, matrix.dtype)
        zero_points = (zeros[:, 0, :, 0] - 128).to(torch.int8) if with_zero_points else None
        return Packed((from_blocks(codes, matrix) - 128).to(torch.int8), scales[:, 0, :, 0], zero_points)
