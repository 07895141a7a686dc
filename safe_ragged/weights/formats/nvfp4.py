"""NVFP4: two E2M1 codes in a byte, an e4m3 scale for every 16 inputs, and a float32 factor for each run of outputs.

A code times its scale is exact, even in 16 bits. The factor comes last, in float32: alone it may lie far below
float16's range.
"""

import torch
from torch import Tensor

from ..._core.checks import check_tensor
from .base import Format, Packed, Scaling
from .blocks import from_blocks, largest_in_blocks, to_blocks
from .codes import (
    E2M1_MAX,
    E2M1_UNIT,
    E4M3_MAX,
    E4M3_UNIT,
    SMALLEST_SCALE,
    e2m1_halves,
    e4m3_halves,
    join_nibbles,
    round_to_e2m1,
)

_SMALLEST_E4M3 = 2.0**-9


class NVFP4(Format):
    name = "nvfp4"
    bits = 4
    value_dtype = torch.uint8
    scale_dtypes = (torch.float8_e4m3fn,)
    per_value = 2
    unit = E2M1_UNIT * E4M3_UNIT
    extra = "factors"
    default_block = (1, 16)

    def is_valid(self) -> bool:
        return self.block == self.default_block

    def check_extra(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> None:
        check_tensor("factors", extra, ("experts", "parts"), (torch.float32,))
        assert extra is not None
        n_out, n_parts = values.shape[1], extra.shape[1]
        if n_parts == 0 or n_out % n_parts != 0:
            raise ValueError(f"factors: expected one for each equal run of the {n_out} outputs, got {n_parts}")

    def extra_outputs(self, values: Tensor, extra: Tensor | None) -> int:
        assert extra is not None
        return values.shape[1] // int(extra.shape[1])

    def decode(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        return e2m1_halves(values)

    def scaling(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> Scaling:
        assert extra is not None
        factors = extra.repeat_interleave(values.shape[0] // extra.shape[0])
        return Scaling(e4m3_halves(scales).float(), factors=factors)

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        blocks = to_blocks(matrix, self.block)
        largest = largest_in_blocks(blocks)
        # The largest finite weight gets the largest code and scale.
        factor = (largest.nan_to_num(0).amax() / (E2M1_MAX * E4M3_MAX)).clamp(min=SMALLEST_SCALE)
        scales = (largest / factor / E2M1_MAX).clamp(_SMALLEST_E4M3, E4M3_MAX).to(torch.float8_e4m3fn)
        codes = round_to_e2m1(blocks / factor / scales.float())
        return Packed(join_nibbles(from_blocks(codes, matrix), torch.uint8), scales[:, 0, :, 0], factor[None])
