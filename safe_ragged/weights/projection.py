"""A projection: one matrix for each expert, with all that belongs to it."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .._core.checks import check_devices, check_size, check_tensor
from .._core.dispatch import PLAIN_TYPES
from .formats import DENSE, Format, format_for
from .low_rank import LowRank
from .quantized import QuantizedWeights


class Projection(NamedTuple):
    """Maps the rows of expert `e` to `rows @ matrix + bias[e]`. Only an operator takes it apart."""

    values: Tensor
    """In any strides: `[experts, in, out]` if dense, and else `[experts, out, in / format.per_value]`."""
    bias: Tensor | None = None
    """`[experts, out]`."""
    format: Format = DENSE
    scales: Tensor | None = None
    """`[experts, blocks of out, blocks of in]`, for every format but the dense one."""
    extra: Tensor | None = None
    """The third tensor, which `format.extra` names."""
    low_rank: LowRank | None = None
    """Only the fused layer takes it."""
    linear: Projection | None = None
    """As many outputs again, in tensors of their own, which `can_pair`. Only the layer's forward pass takes it."""

    @property
    def shape(self) -> tuple[int, ...]:
        """`(experts, in, out)`."""
        shape = self.values.shape if self.scales is None else self.format.shape(self.values)
        return shape if self.linear is None else (shape[0], shape[1], 2 * shape[2])

    @property
    def halves(self) -> tuple[Projection, ...]:
        """Of a pair. Any other projection is its only one."""
        return (self,) if self.linear is None else (self._replace(linear=None), self.linear)


def _are_alike(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is None and second is None
    return first.shape == second.shape and first.stride() == second.stride() and first.dtype == second.dtype


def can_pair(gating: Projection, linear: Projection) -> bool:
    """Whether they differ only in their addresses, and end with a block of scales and a word of zero points."""
    n_out = gating.shape[2]
    is_whole = gating.scales is None or (n_out % gating.format.block[0] == 0 and n_out % 8 == 0)
    return (
        is_whole
        and gating.format.scheme == linear.format.scheme
        and _are_alike(gating.values, linear.values)
        and _are_alike(gating.bias, linear.bias)
        and _are_alike(gating.scales, linear.scales)
        and _are_alike(gating.extra, linear.extra)
    )


def _frozen(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def check_projection(
    w_name: str, w: Tensor | QuantizedWeights, bias_name: str, bias: Tensor | None, x: Tensor
) -> Projection:
    """Require matrices, `[slices, in, out]`, and their bias, with the device of `x` and, unless packed, its dtype."""
    if isinstance(w, QuantizedWeights):
        extra = None if w.extra is None else _frozen(w.extra)
        projection = Projection(_frozen(w.values), bias, format_for(w.scheme), _frozen(w.scales), extra)
    else:
        check_tensor(w_name, w, ("slices", "in", "out"), (x.dtype,))
        projection = Projection(w, bias, DENSE)  # Dynamo in PyTorch 2.11 cannot fill in that default
    if bias is not None:
        check_tensor(bias_name, bias, ("slices", "out"), (x.dtype,))
        check_size(bias_name, bias, 0, w.shape[0], f"as in {w_name}")
        check_size(bias_name, bias, 1, w.shape[2], f"the output width of {w_name}")
    if bias is not None or projection.values.device != x.device:
        check_devices("x", x, **{w_name: projection.values, bias_name: bias})
    return projection


def flatten_packing(projection: Projection) -> tuple[Tensor | None, Tensor | None, str]:
    """What an operator takes after its other arguments, if any of its projections is packed.

    The second slot holds any format's third tensor. Schemas call it `zero_points`, a name that exported programs store.
    """
    return projection.scales, projection.extra, projection.format.scheme


_checked_layouts: set[tuple[object, ...]] = set()


def check_packing(projection: Projection) -> None:
    """Require the format's layout. The tensors may have been swapped since their constructor saw them."""
    values, _, format, scales, extra, _, _ = projection
    if format is DENSE:
        return
    if scales is None or type(values) not in PLAIN_TYPES:  # fake tensors may have symbolic sizes, which no set can hold
        return format.check("values", values, scales, extra)
    third = None if extra is None else (extra.shape, extra.dtype, extra.device)
    layout = format, values.shape, values.dtype, values.device, scales.shape, scales.dtype, scales.device, third
    if layout not in _checked_layouts:
        format.check("values", values, scales, extra)
        _checked_layouts.add(layout)


def rebuild(
    values: Tensor, bias: Tensor | None, scales: Tensor | None, extra: Tensor | None, scheme: str,
    low_rank: LowRank | None = None,
) -> Projection:  # fmt: skip
    """The projection in an operator's arguments."""
    if scheme == DENSE.scheme:
        return Projection(values, bias, DENSE, None, None, low_rank)
    projection = Projection(values, bias, format_for(scheme), scales, extra, low_rank)
    check_packing(projection)
    return projection
