"""FP8: e4m3 values, and a float or E8M0 factor for each block. The last blocks may be partial."""

import torch
from torch import Tensor

from ...checks import FLOATS
from .base import Format, Packed
from .blocks import from_blocks, to_blocks
from .codes import round_to_e4m3, scale_value


class FP8(Format):
    name = "fp8"
    bits = 8
    value_dtype = torch.float8_e4m3fn
    scale_dtypes = (*FLOATS, torch.uint8)
    has_partial_blocks = True
    options = ("block", "quantize_input")
    default_block = (128, 128)

    @classmethod
    def input_block_for(cls, block: tuple[int, int]) -> int:
        return block[1]

    def unpack(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> Tensor:
        return from_blocks(to_blocks(values, self.block) * scale_value(scales)[:, None, :, None], values)

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        codes, scales = round_to_e4m3(to_blocks(matrix, self.block), power_of_two=False)
        return Packed(from_blocks(codes, matrix), scales[:, 0, :, 0])
