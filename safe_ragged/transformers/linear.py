"""A checkpoint's other quantised layers, as ragged matmuls: they stay packed too, and need no kernel from the Hub."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .._core.checks import check_count
from .._core.limits import MAX_SLICE_ROWS
from ..matmul import ragged_matmul
from ..metadata import make_ragged_tensor_metadata
from ..weights import QuantizedWeights
from .packed import packed_weights, packings, static_scales, tensors_of
from .static import scaled_product


def grouped_linear(x: Tensor, w: QuantizedWeights) -> Tensor:
    """`[..., groups, in]` to `[..., groups, out]`, each group through its own matrix of `w`."""
    n_groups, n_in, n_out = w.shape
    rows = x.movedim(-2, 0).reshape(-1, n_in)
    n_tokens = check_count("the token count", rows.shape[0] // n_groups, 0, MAX_SLICE_ROWS)
    sizes = torch.full((n_groups,), n_tokens, dtype=torch.int32, device=x.device)
    out = ragged_matmul(rows, w, make_ragged_tensor_metadata(sizes, rows.shape[0]))
    return out.view(n_groups, *x.shape[:-2], n_out).movedim(0, -2)


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out + bias.to(out.dtype).view(out.shape[-2:])


class _Unpacked(Tensor):
    """A packed layer's `weight`. Most models that ask for it want its dtype, so it has no values until read."""

    layer: PackedLinear
    _is_hf_initialized = True  # or else transformers would draw it

    @staticmethod
    def __new__(cls, layer: PackedLinear) -> _Unpacked:
        shape, device = (layer.out_features, layer.in_features), layer.weight_packed.device
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.compute_dtype, device=device)
        weight.layer = layer
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ or (func is Tensor.__setitem__ and isinstance(args[0], cls)):  # type: ignore[attr-defined]
            raise _cannot_write()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].layer)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise _cannot_write()
        args, kwargs = pytree.tree_map_only(cls, lambda weight: weight.layer.unpack(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _cannot_write() -> ValueError:
    return ValueError("weight: expected a dense matrix to write to, got a packed one. Call model.dequantize() first.")


class PackedLinear(nn.Linear):
    """A linear layer whose matrix stays packed. One with `n_groups` maps each group of inputs by its own outputs."""

    weight_packed: Tensor
    compute_dtype: torch.dtype
    """That of the matrix which it stands for. PEFT gives it to an adapter."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if (parameter := self._parameters.get("weight")) is not None:
            return parameter
        return self.unpack() if torch.compiler.is_compiling() else _Unpacked(self)

    def unpack(self) -> Tensor:
        """`[out, in]`."""
        return packed_weights(self, "weight").dequantize(self.compute_dtype)[0].T

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> PackedLinear:
        self.compute_dtype = fn(self.weight_packed.new_empty(0, dtype=self.compute_dtype)).dtype
        return super()._apply(fn, recurse)

    def forward(self, input: Tensor) -> Tensor:
        tensors, n_groups = tensors_of(self, "weight"), getattr(self, "n_groups", None)
        if n_groups is not None:
            tensors = {
                role: tensor.expand(n_groups, 1) if role == "factors" else tensor[0].unflatten(0, (n_groups, -1))
                for role, tensor in tensors.items()
            }
        w, scales = packings(self)["weight"].weights(tensors), static_scales(self, "weight")
        x = input.unsqueeze(-2) if n_groups is None else input
        out = grouped_linear(x, w) if scales is None else scaled_product(x, scales, lambda x: grouped_linear(x, w))
        out = add_bias(out, self.bias)
        return out.squeeze(-2) if n_groups is None else out

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={packings(self)['weight'].format}"


class Int4Linear(nn.Linear):
    """What older pickles hold in the place of a `PackedLinear`."""

    weight_packed: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        zero_points = None if self.weight_zero_point is None else self.weight_zero_point[None]
        w = QuantizedWeights.from_int4(self.weight_packed[None], self.weight_scale[None], zero_points=zero_points)
        return add_bias(grouped_linear(input.unsqueeze(-2), w), self.bias).squeeze(-2)
