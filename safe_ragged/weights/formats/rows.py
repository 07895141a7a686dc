"""`quantize_input`: rows rounded to e4m3 before they are multiplied."""

from torch import Tensor

from .base import Format
from .blocks import from_blocks, to_blocks
from .codes import round_to_e4m3


def round_rows(rows: Tensor, format: Format) -> Tensor:
    """`[rows, in]` in float32: what the rows stand for once they are rounded to e4m3."""
    codes, scales = round_to_e4m3(to_blocks(rows, (1, format.input_block)), format.input_power_of_two)
    return from_blocks(codes.float() * scales, rows)
