"""MXFP4: two E2M1 codes in a byte, and a power of two (E8M0) for every 32 inputs."""

import torch
from torch import Tensor

from .base import Format, Packed, Scaling
from .blocks import from_blocks, largest_in_blocks, to_blocks
from .codes import (
    E2M1_MAX,
    E2M1_UNIT,
    e2m1_halves,
    exponent_above,
    join_nibbles,
    round_to_e2m1,
    scale_value,
)


class MXFP4(Format):
    name = "mxfp4"
    bits = 4
    value_dtype = torch.uint8
    scale_dtypes = (torch.uint8,)
    per_value = 2
    unit = E2M1_UNIT
    options = ("quantize_input",)
    default_block = (1, 32)

    def is_valid(self) -> bool:
        return self.block == self.default_block

    def decode(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        return e2m1_halves(values)

    def scaling(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> Scaling:
        return Scaling(scale_value(scales))

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        blocks = to_blocks(matrix, self.block)
        largest = largest_in_blocks(blocks)
        # Rounded up, so that nothing is clipped.
        scales = torch.where(largest.isnan(), 255, exponent_above(largest / E2M1_MAX).clamp(min=1)).to(torch.uint8)
        codes = round_to_e2m1(blocks / scale_value(scales))
        return Packed(join_nibbles(from_blocks(codes, matrix), torch.uint8), scales[:, 0, :, 0])
