"""What every format has: its traits, the check of its layout, and its arithmetic in PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import check_devices, check_size, check_tensor
from .blocks import scale_blocks_

WHOLE_ROW = 2**31
"""The `input_block` of rows that have one scale each. No row is as wide."""


class Packed(NamedTuple):
    """The tensors of a packed matrix."""

    values: Tensor
    scales: Tensor
    extra: Tensor | None = None
    """The tensor that `Format.extra` names."""


class Scaling(NamedTuple):
    """What makes weights of a matrix's codes, with a row for each output."""

    scales: Tensor
    """`[out, blocks of in]`, in float32."""
    zeros: Tensor | None = None
    """`[out, blocks of in]`, as integers."""
    factors: Tensor | None = None
    """`[out]`, in float32."""


@dataclass(frozen=True, eq=False)
class Format:
    """How a projection's matrices are stored. `format_for` keeps one instance for each set of fields."""

    name: ClassVar[str] = "dense"
    bits: ClassVar[int]
    """Of one weight, without its share of a scale."""
    value_dtype: ClassVar[torch.dtype]
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]]
    per_value: ClassVar[int] = 1
    """The weights in one element of `values`."""
    unit: ClassVar[float] = 1.0
    """A power of two. What `decode` gives, times its scale and factor in `scaling`, is the weight times this."""
    extra: ClassVar[str | None] = None
    """The field of `QuantizedWeights` that holds the format's third tensor, if it can have one."""
    has_partial_blocks: ClassVar[bool] = False
    """Whether the inputs may end inside a block."""
    options: ClassVar[tuple[str, ...]] = ()
    """The options of `quantize` that apply."""
    default_block: ClassVar[tuple[int, int] | None] = None
    """The block that `quantize` takes unless it is told one, or None for all inputs of one output."""

    scheme: str = "dense"
    """The class and the other fields as text, which is how operators and stored programs carry them."""
    block: tuple[int, int] = (1, 1)
    """The outputs and the inputs that share a scale."""
    input_block: int = 0
    """The columns of a row that share a scale when it is rounded to e4m3, or 0 if it is not."""
    input_power_of_two: bool = False
    """Whether the scales of the rows are rounded up to a power of two."""

    @classmethod
    def input_block_for(cls, block: tuple[int, int]) -> int:
        """The `input_block` that `quantize_input=True` stands for beside such blocks of weights."""
        return 128

    def is_valid(self) -> bool:
        """Whether the format has such blocks."""
        return True

    def shape(self, values: Tensor) -> torch.Size:
        """`(experts, in, out)` of packed values."""
        return torch.Size((values.shape[0], values.shape[2] * self.per_value, values.shape[1]))

    def check(self, name: str, values: Tensor, scales: Tensor | None, extra: Tensor | None) -> None:
        """Require the layout that the kernels read. `name` is what the caller knows `values` by."""
        check_tensor(name, values, ("experts", "out", "packed in"), (self.value_dtype,))
        check_tensor("scales", scales, ("experts", "blocks of out", "blocks of in"), self.scale_dtypes)
        assert scales is not None
        n_experts, n_in, n_out = self.shape(values)
        if not self.has_partial_blocks and n_in % self.block[1] != 0:
            raise ValueError(f"{name}: expected an input width that is a multiple of {self.block[1]}, got {n_in}")
        check_size("scales", scales, 0, n_experts, f"the experts of {name}")
        check_size("scales", scales, 1, (n_out + self.block[0] - 1) // self.block[0], "one for each block of outputs")
        check_size("scales", scales, 2, (n_in + self.block[1] - 1) // self.block[1], "one for each block of inputs")
        check_devices(name, values, scales=scales)
        self.check_extra(values, scales, extra)
        if self.extra is not None and extra is not None:
            check_size(self.extra, extra, 0, n_experts, f"the experts of {name}")
            check_devices(name, values, **{self.extra: extra})

    def check_extra(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> None:
        """Require the dtype of the third tensor, and its shape after the experts."""
        if extra is not None:
            raise ValueError(f"scheme: expected only values and scales for {self.scheme!r}, got a third tensor")

    def extra_outputs(self, values: Tensor, extra: Tensor | None) -> int:
        """The outputs that share an entry of the third tensor, where that varies with its shape, and otherwise 0."""
        return 0

    def decode(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        """The codes of some outputs, less their zero points: `[outputs, in]`, in the dtype that is quickest."""
        raise NotImplementedError

    def scaling(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> Scaling:
        """Of one expert's matrix."""
        raise NotImplementedError

    def unpack(self, values: Tensor, scales: Tensor, extra: Tensor | None) -> Tensor:
        """One expert's matrix: `[out, in]`, in float32."""
        scaling = self.scaling(values, scales, extra)
        matrix = self.decode(values, scaling.zeros).float()
        if self.unit != 1:
            matrix /= self.unit
        scale_blocks_(matrix, self.block[1], scaling.scales)
        return matrix if scaling.factors is None else matrix.mul_(scaling.factors[:, None])

    def pack(self, matrix: Tensor, with_zero_points: bool) -> Packed:
        """Round one expert's matrix, `[out, in]`, to nearest. A NaN or an infinity makes its block NaN."""
        raise NotImplementedError
