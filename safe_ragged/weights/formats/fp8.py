"""FP8: e4m3 values, and a float or E8M0 factor for each block. The last blocks may be partial."""

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..._core.checks import FLOATS, check_size, check_tensor
from .base import Format, Packed, Scaling
from .blocks import from_blocks, to_blocks
from .codes import E4M3_UNIT, e4m3_halves, round_to_e4m3, scale_value


class FP8(Format):
    name = "fp8"
    bits = 8
    value_dtype = torch.float8_e4m3fn
    scale_dtypes = (*FLOATS, torch.uint8)
    unit = E4M3_UNIT
    has_partial_blocks = True
    options = ("block", "quantize_input")
    default_block = (128, 128)

    @classmethod
    def input_block_for(cls, block: tuple[int, int]) -> int:
        return block[1]

    @classmethod
    def join_parts(
        cls, values: Tensor, scales: Tensor, block: tuple[int, int], parts: int
    ) -> tuple[Tensor, tuple[int, int]]:
        """From blocks that start anew in each part of the outputs to the scales and block of one grid through all."""
        check_tensor("values", values, ("experts", "out", "in"), (cls.value_dtype,))
        check_tensor("scales", scales, ("experts", "blocks of out", "blocks of in"), cls.scale_dtypes)
        n_out = int(guard_scalar(values.shape[1]))
        if n_out == 0 or n_out % parts != 0:
            raise ValueError(f"parts: expected equal runs of the {n_out} outputs, got {parts}")
        length = n_out // parts
        height = min(block[0], length)
        n_blocks, common = (length + height - 1) // height, math.gcd(length, height)
        check_size("scales", scales, 1, parts * n_blocks, "one for each block of outputs in each part")
        if common != height:
            outputs = torch.arange(0, n_out, common, device=scales.device)
            scales = scales.index_select(1, outputs // length * n_blocks + outputs % length // height)
        return scales, (common, block[1])

    def decode(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        return e4m3_halves(values)

    def scaling(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> Scaling:
        block_of_output = torch.arange(values.shape[0], device=values.device) // self.block[0]
        return Scaling(scale_value(scales).index_select(0, block_of_output))

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        codes, scales = round_to_e4m3(to_blocks(matrix, self.block), power_of_two=False)
        return Packed(from_blocks(codes, matrix), scales[:, 0, :, 0])
