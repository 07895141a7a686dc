"""How a projection's tensors stand for its matrices, once they have left the file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ..weights import QuantizedWeights
from .config import Rounding
from .headers import Header
from .names import Role


@dataclass(frozen=True)
class Packing:
    format: str
    shape: tuple[int, int, int]
    """`(experts, out, in)`."""
    block: tuple[int, int]
    rounding: Rounding
    headers: Mapping[Role, Header]
    """Of each tensor, with the experts first."""

    def weights(self, tensors: Mapping[Role, Tensor]) -> QuantizedWeights:
        """Rounding rows by a static scale is left to the caller."""
        values, scales = tensors["values"], tensors["scales"]
        rounding = False if self.rounding == "static" else self.rounding
        if self.format == "fp8":
            return QuantizedWeights.from_fp8(values, scales, block=self.block, quantize_input=rounding)
        if self.format == "mxfp4":
            return QuantizedWeights.from_mxfp4(values, scales, quantize_input=rounding)
        if self.format == "nvfp4":
            return QuantizedWeights.from_nvfp4(values, scales, tensors["factors"])
        zero_points = tensors.get("zero_points")
        if self.format == "int8":
            return QuantizedWeights.from_int8(values, scales, zero_points=zero_points)
        return QuantizedWeights.from_int4(values, scales, zero_points=zero_points, quantize_input=rounding)
