"""Quantised matrices in a checkpoint's own layout."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .._core.checks import FLOATS, check_size, check_tensor
from .formats import FORMATS, format_for
from .formats.fp8 import FP8
from .schemes import InputRounding, check_block, constant_size, grouped_scheme, scheme_for

FormatName = Literal["mxfp4", "nvfp4", "fp8", "int4", "int8"]


def _as_bytes(tensor: Tensor, *dtypes: torch.dtype) -> Tensor:
    return tensor.view(torch.uint8) if isinstance(tensor, Tensor) and tensor.dtype in dtypes else tensor


def _checked(name: str, values: Tensor, scales: Tensor, extra: Tensor | None, scheme: str) -> QuantizedWeights:
    format_for(scheme).check(name, values, scales, extra)
    return _unflatten([values, scales] if extra is None else [values, scales, extra], scheme)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeights:
    """Stands for frozen matrices, `[experts, in, out]`, in `moe_experts`, `ragged_matmul` and `MoE`.

    Make one with a `from_` method or with `quantize`. It shares the memory of its tensors, which may have any strides.

    >>> w = QuantizedWeights.from_int4(torch.tensor([[[0x76543210]]], dtype=torch.int32), torch.tensor([[[0.5]]]))
    >>> tuple(w.shape), w.dequantize().flatten().tolist()
    ((1, 8, 1), [-4.0, -3.5, -3.0, -2.5, -2.0, -1.5, -1.0, -0.5])
    """

    values: Tensor
    scales: Tensor
    zero_points: Tensor | None
    scheme: str
    """The format, its block, and how rows are rounded, as text."""
    # With a plain default, the class would have an attribute that hides a module's buffer of this name.
    factors: Tensor | None = field(default_factory=lambda: None)

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update({"factors": None, **state})  # older pickles have none

    @staticmethod
    def from_mxfp4(blocks: Tensor, scales: Tensor, *, quantize_input: InputRounding = False) -> QuantizedWeights:
        """Take MXFP4, as gpt-oss ships it.

        Args:
            blocks: uint8 `[experts, out, in / 32, 16]` or `[experts, out, in / 2]`, low nibble first. The first
                is copied if its last two dimensions cannot be viewed as one.
            scales: E8M0 `[experts, out, in / 32]`, as uint8 or float8_e8m0fnu.
            quantize_input: As in `from_fp8`, with a scale for every 128 columns.
        """
        blocks = _as_bytes(blocks, torch.int8, torch.float4_e2m1fn_x2)
        if isinstance(blocks, Tensor) and blocks.dim() == 4:
            check_size("blocks", blocks, 3, 16, "the bytes of 32 weights")
            blocks = blocks.flatten(2)
        scheme = scheme_for("mxfp4", (1, 32), quantize_input)
        return _checked("blocks", blocks, _as_bytes(scales, torch.float8_e8m0fnu), None, scheme)

    @staticmethod
    def from_nvfp4(codes: Tensor, scales: Tensor, factors: Tensor) -> QuantizedWeights:
        """Take NVFP4. A weight is `code * scale * factor`.

        Args:
            codes: uint8 `[experts, out, in / 2]`, low nibble first.
            scales: float8_e4m3fn `[experts, out, in / 16]`.
            factors: float32 `[experts]`, or `[experts, parts]` for equal runs of outputs, such as the gate and the
                linear half. That is ModelOpt's `weight_scale_2`, and one over compressed-tensors' global scale.
        """
        codes = _as_bytes(codes, torch.int8, torch.float4_e2m1fn_x2)
        factors = factors[:, None] if isinstance(factors, Tensor) and factors.dim() == 1 else factors
        return _checked("codes", codes, scales, factors, scheme_for("nvfp4", (1, 16), False))

    @staticmethod
    def from_fp8(
        values: Tensor,
        scales: Tensor,
        *,
        block: tuple[int, int] = (128, 128),
        parts: int = 1,
        quantize_input: InputRounding = False,
    ) -> QuantizedWeights:
        """Take block FP8, as Qwen3 and DeepSeek ship it.

        Args:
            values: float8_e4m3fn `[experts, out, in]`.
            scales: `[experts, ceil(out / block[0]), ceil(in / block[1])]`: factors, as floats or E8M0.
            block: The outputs and the inputs that share a scale.
            parts: The equal runs of outputs that were quantised apart, such as the gate and the linear half. Each has
                its own blocks, so `scales` has `parts * ceil(out / parts / block[0])` rows, and may be copied.
            quantize_input: Round the rows to e4m3, with a scale for every `block[1]` columns. With "e8m0", those
                scales are rounded up to a power of two. With "token", a row has one scale. The backward pass goes
                straight through the rounding.
        """
        scales, block = _as_bytes(scales, torch.float8_e8m0fnu), check_block(block)
        if (parts := constant_size("parts", parts)) > 1:
            scales, block = FP8.join_parts(values, scales, block, parts)
        return _checked("values", values, scales, None, scheme_for("fp8", block, quantize_input))

    @staticmethod
    def from_int4(
        packed: Tensor, scales: Tensor, *, zero_points: Tensor | None = None, quantize_input: InputRounding = False
    ) -> QuantizedWeights:
        """Take int4, as compressed-tensors packs it.

        Args:
            packed: int32 `[experts, out, in / 8]`, low nibble first, each stored plus 8.
            scales: `[experts, out, groups]`, for equal groups of a multiple of 8 inputs.
            zero_points: int32 `[experts, ceil(out / 8), groups]`, packed in the same way along the outputs.
            quantize_input: As in `from_fp8`, with a scale for every 128 columns.
        """
        scheme = grouped_scheme("int4", "packed", packed, scales, quantize_input)
        return _checked("packed", packed, scales, zero_points, scheme)

    @staticmethod
    def from_int8(values: Tensor, scales: Tensor, *, zero_points: Tensor | None = None) -> QuantizedWeights:
        """Take int8. A weight is `(value - zero point) * scale`.

        Args:
            values: int8 `[experts, out, in]`.
            scales: `[experts, out, groups]`, for equal groups of inputs.
            zero_points: int8 `[experts, out, groups]`.
        """
        return _checked("values", values, scales, zero_points, grouped_scheme("int8", "values", values, scales, False))

    @property
    def format(self) -> str:
        """Its name, as `quantize` takes it."""
        return format_for(self.scheme).name

    @property
    def extra(self) -> Tensor | None:
        """The third tensor, whichever the format has."""
        return self.zero_points if self.factors is None else self.factors

    @property
    def shape(self) -> torch.Size:
        """`(experts, in, out)`."""
        return format_for(self.scheme).shape(self.values)

    @property
    def device(self) -> torch.device:
        return self.values.device

    def check(self) -> None:
        """Require the layout of the scheme, for tensors that no constructor has seen."""
        format = format_for(self.scheme)
        for name, tensor in (("zero_points", self.zero_points), ("factors", self.factors)):
            if tensor is not None and name != format.extra:
                raise ValueError(f"{name}: expected None for {format.name}, got a tensor")
        format.check("values", self.values, self.scales, self.extra)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> QuantizedWeights:
        """The same weights on `device`."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device: expected a device, got {device!r}. For another dtype, call dequantize(dtype)")
        return pytree.tree_map(lambda tensor: tensor.to(device, non_blocking=non_blocking), self)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The matrices that these stand for, `[experts, in, out]`: each a product in float32, rounded to `dtype`."""
        if dtype not in (*FLOATS, torch.float64):
            raise TypeError(f"dtype: expected a floating-point dtype of at least 16 bits, got {dtype}")
        format, (n_experts, n_in, n_out) = format_for(self.scheme), self.shape
        matrices = self.values.new_empty((n_experts, n_out, n_in), dtype=dtype)
        for expert in range(n_experts):
            extra = None if self.extra is None else self.extra[expert].detach()
            matrices[expert] = format.unpack(self.values[expert].detach(), self.scales[expert].detach(), extra)
        return matrices.mT

    def __repr__(self) -> str:
        return f"QuantizedWeights({self.scheme!r}, shape={list(self.shape)}, device='{self.device}')"


def _flatten_with_keys(w: QuantizedWeights) -> tuple[list[tuple[pytree.KeyEntry, Tensor]], str]:
    names = [name for name in ("values", "scales", "zero_points", "factors") if getattr(w, name) is not None]
    return [(pytree.GetAttrKey(name), getattr(w, name)) for name in names], w.scheme


def _flatten(w: QuantizedWeights) -> tuple[list[Tensor], str]:
    return [w.values, w.scales] if w.extra is None else [w.values, w.scales, w.extra], w.scheme


def _unflatten(tensors: Iterable[Tensor], scheme: str) -> QuantizedWeights:
    values, scales, *rest = tensors
    named = {format_for(scheme).extra: rest[0]} if rest else {}
    return QuantizedWeights(values, scales, named.get("zero_points"), scheme, named.get("factors"))


pytree.register_pytree_node(
    QuantizedWeights,
    _flatten,
    _unflatten,
    serialized_type_name="safe_ragged.QuantizedWeights",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([QuantizedWeights])


def quantize(
    w: Tensor,
    format: FormatName,
    *,
    block: tuple[int, int] | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    quantize_input: InputRounding = False,
) -> QuantizedWeights:
    """Round matrices to nearest, one expert at a time. A NaN or an infinity makes its block NaN.

    Args:
        w: `[experts, in, out]`. `in` is a multiple of 32 for "mxfp4", 16 for "nvfp4", and the group for integers.
        format: "mxfp4", "nvfp4", "fp8", "int4" or "int8".
        block: For "fp8": the outputs and the inputs that share a scale, by default (128, 128).
        group_size: The inputs that share a scale. For "int4" a multiple of 8, by default 32. For "int8" by default all.
        zero_points: For "int4" and "int8": give each group a zero point.
        quantize_input: For "fp8", "mxfp4" and "int4": as in `QuantizedWeights.from_fp8`.

    >>> quantize(torch.randn(4, 64, 16), "mxfp4")
    QuantizedWeights('mxfp4 1x32', shape=[4, 64, 16], device='cpu')
    """
    check_tensor("w", w, ("experts", "in", "out"), (*FLOATS, torch.float64))
    if format not in FORMATS:
        raise ValueError(f"format: expected one of {', '.join(map(repr, FORMATS))}, got {format!r}")
    kind = FORMATS[format]
    for name, value, default in (
        ("block", block, None),
        ("group_size", group_size, None),
        ("zero_points", zero_points, False),
        ("quantize_input", quantize_input, False),
    ):
        if value is not default and name not in kind.options:
            raise ValueError(f"{name}: expected {default} for {format!r}, got {value!r}")
    if w.numel() == 0:
        raise ValueError(f"w: expected at least one weight, got {list(w.shape)}")
    if group_size is not None:
        block = 1, constant_size("group_size", group_size)
        if block[1] % kind.per_value:
            raise ValueError(f"group_size: expected a multiple of {kind.per_value}, got {block[1]}")
    elif block is None:
        block = kind.default_block or (1, w.shape[1])
    scheme = scheme_for(format, block, quantize_input)
    if not kind.has_partial_blocks and w.shape[1] % block[1]:
        raise ValueError(f"w: expected an input width that is a multiple of {block[1]}, got {list(w.shape)}")

    experts = [format_for(scheme).pack(matrix.T, zero_points) for matrix in w.detach()]
    parts = zip(*experts, strict=True)
    return _unflatten([torch.stack(part).contiguous() for part in parts if part[0] is not None], scheme)
