"""A projection: one matrix for each expert, with all that belongs to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..checks import check_devices, check_size, check_tensor


@dataclass(frozen=True, eq=False)
class Format:
    """How a projection's matrices are stored. There is one instance for each format."""

    name: str = "dense"


DENSE = Format()


class Projection(NamedTuple):
    """Maps the rows of expert `e` to `rows @ matrix + bias[e]`. Only an operator takes it apart."""

    values: Tensor
    """`[experts, in, out]`, in any strides."""
    bias: Tensor | None = None
    """`[experts, out]`."""
    format: Format = DENSE

    @property
    def shape(self) -> tuple[int, ...]:
        """`(experts, in, out)`."""
        return self.values.shape


def check_projection(w_name: str, w: Tensor, bias_name: str, bias: Tensor | None, x: Tensor) -> Projection:
    """Require matrices, `[slices, in, out]`, and their bias, with the dtype and device of `x`."""
    check_tensor(w_name, w, ("slices", "in", "out"), (x.dtype,))
    if bias is not None:
        check_tensor(bias_name, bias, ("slices", "out"), (x.dtype,))
        check_size(bias_name, bias, 0, w.shape[0], f"as in {w_name}")
        check_size(bias_name, bias, 1, w.shape[2], f"the output width of {w_name}")
    check_devices("x", x, **{w_name: w, bias_name: bias})
    return Projection(w, bias)
