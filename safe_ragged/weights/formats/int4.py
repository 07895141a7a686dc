"""int4: eight codes in an int32, which stand for `(code - zero point) * scale`. Without zero points, each is 8."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import FLOATS, check_size, check_tensor
from .base import Format, Packed, Scaling
from .blocks import from_blocks, to_blocks
from .codes import join_nibbles, round_to_integers, split_nibbles


class Int4(Format):
    name = "int4"
    bits = 4
    value_dtype = torch.int32
    scale_dtypes = FLOATS
    per_value = 8
    extra = "zero_points"
    options = ("group_size", "zero_points", "quantize_input")
    default_block = (1, 32)

    def is_valid(self) -> bool:
        return self.block[0] == 1 and self.block[1] % 8 == 0

    def check_extra(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> None:
        if extra is not None:
            check_tensor("zero_points", extra, ("experts", "out / 8", "groups"), (torch.int32,))
            check_size("zero_points", extra, 1, (values.shape[1] + 7) // 8, "one for every 8 outputs")
            check_size("zero_points", extra, 2, scales.shape[2], "the groups of scales")

    def decode(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        codes = split_nibbles(values)
        if zeros is None:
            return codes.sub_(8)
        return codes.view(*zeros.shape, self.block[1]).sub_(zeros.unsqueeze(2)).flatten(1)

    def scaling(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> Scaling:
        return Scaling(
            scales.float(), None if extra is None else split_nibbles(extra.T).T[: values.shape[0]].contiguous()
        )

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        codes, scales, zeros = round_to_integers(to_blocks(matrix, self.block), 4, with_zero_points, matrix.dtype)
        zero_points = join_nibbles(pad(zeros[:, 0, :, 0].T, (0, -matrix.shape[0] % 8)), torch.int32).T
        values = join_nibbles(from_blocks(codes, matrix), torch.int32)
        return Packed(values, scales[:, 0, :, 0], zero_points if with_zero_points else None)
