"""Upstream's `matmul`, `reduce` and `swiglu`: themselves in eager mode, and inside an opaque operator when traced."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safe_ragged.dispatch import is_plain_eager, needs_grad

from . import opaque, upstream
from .results import MX_BLOCK_SIZE, matmul_shape, pack_factor
from .upstream import data_of

# Upstream's backward pass leaves the other options out of its result, or refuses them.
_DIFFERENTIABLE_REDUCE = ("x", "dim", "mask", "scale", "y_dtype", "unpadded_batch_size")


def _given(**options: Any) -> dict[str, Any]:
    """Leave out what the caller left out, so that upstream's own defaults hold."""
    return {name: value for name, value in options.items() if value is not None}


def _complete_config(config: Any, epilogue: Any) -> None:
    """Set the fields that upstream's matmul sets. Inside the operator it meets only a copy of the object."""
    packed = pack_factor(config, epilogue)
    if getattr(config, "c_value_pack_factor", 1) != packed:
        config.c_value_pack_factor = packed
    if config.c_mx_scale is not None and config.c_microblock_size is None:
        config.c_microblock_size = config.a_microblock_size or config.b_microblock_size or MX_BLOCK_SIZE


def matmul(
    a: Any,
    b: Any,
    bias: Tensor | None,
    a_ragged_metadata: Any = None,
    b_ragged_metadata: Any = None,
    gather_indx: Tensor | None = None,
    scatter_indx: Tensor | None = None,
    precision_config: Any = None,
    betas: Tensor | None = None,
    gammas: Tensor | None = None,
    out_alpha: float | None = None,
    c: Tensor | None = None,
    fused_comm: Any = None,
    fused_activation: Any = None,
    epilogue: Any = None,
    c_acc_in: Tensor | None = None,
) -> Tensor:
    """`triton_kernels.matmul.matmul`. When traced, `fused_comm` and a tensor that requires a gradient are errors."""
    upstream.require("matmul")
    arguments = {"a": a, "b": b, "bias": bias} | _given(
        a_ragged_metadata=a_ragged_metadata,
        b_ragged_metadata=b_ragged_metadata,
        gather_indx=gather_indx,
        scatter_indx=scatter_indx,
        precision_config=precision_config,
        betas=betas,
        gammas=gammas,
        out_alpha=out_alpha,
        c=c,
        fused_comm=fused_comm,
        fused_activation=fused_activation,
        epilogue=epilogue,
        c_acc_in=c_acc_in,
    )
    if is_plain_eager(data_of(a)):
        return upstream.found.functions["matmul"](**arguments)
    if fused_comm is not None:
        raise NotImplementedError(
            "fused_comm: writes to other ranks cannot be part of a compiled graph; "
            "make this call in a function under torch.compiler.disable"
        )
    if precision_config is not None:
        _complete_config(precision_config, epilogue)
    results = opaque.call("matmul", arguments)
    if precision_config is not None and not isinstance(precision_config.c_mx_scale, (Tensor, type(None))):
        precision_config.c_mx_scale = data_of(precision_config.c_mx_scale)
    return results[0] if c is None else c.view(matmul_shape(arguments))


class _SumGradient(torch.autograd.Function):
    """Give `y`, which upstream has computed, the gradient of a masked and scaled sum of `x` over `dim`."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, dim: int, mask: Tensor | None, scale: Tensor | None, n_rows: Tensor | None
    ) -> Tensor:
        ctx.dim, ctx.shape, ctx.dtype = dim, x.shape, x.dtype
        ctx.save_for_backward(mask, scale, n_rows)
        return y.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mask, scale, n_rows = ctx.saved_tensors
        if n_rows is not None:
            grad = torch.where(torch.arange(grad.shape[0], device=grad.device)[:, None] < n_rows.reshape(()), grad, 0)
        grad = grad.float().unsqueeze(ctx.dim).expand(ctx.shape)
        if scale is not None:
            grad = grad * scale.float()
        if mask is not None:
            grad = torch.where(mask != 0, grad, 0)
        return None, grad.to(ctx.dtype), None, None, None, None


def reduce(
    x: Tensor,
    dim: int,
    mask: Tensor | None = None,
    scale: Tensor | None = None,
    x_mxscale: Tensor | None = None,
    x_flex: Any = None,
    x_global_scale: Tensor | None = None,
    y: Tensor | None = None,
    y_dtype: torch.dtype | None = None,
    y_flex: Any = None,
    y_flex_saturate_inf: bool = False,
    y_has_mx: bool | None = None,
    y_mx_scale_dtype: torch.dtype | None = None,
    y_microblock_size: int = MX_BLOCK_SIZE,
    y_value_pack_factor: int = 1,
    postprocess_fn1: Any = None,
    postprocess_fn2: Any = None,
    unpadded_batch_size: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`triton_kernels.reduce.reduce`. When traced, only `x` has a gradient, and only in a masked and scaled sum."""
    upstream.require("reduce")
    arguments = {"x": x, "dim": dim} | _given(
        mask=mask,
        scale=scale,
        x_mxscale=x_mxscale,
        x_flex=x_flex,
        x_global_scale=x_global_scale,
        y=y,
        y_dtype=y_dtype,
        y_flex=y_flex,
        y_flex_saturate_inf=y_flex_saturate_inf or None,
        y_has_mx=y_has_mx,
        y_mx_scale_dtype=y_mx_scale_dtype,
        y_microblock_size=None if y_microblock_size == MX_BLOCK_SIZE else y_microblock_size,
        y_value_pack_factor=None if y_value_pack_factor == 1 else y_value_pack_factor,
        postprocess_fn1=postprocess_fn1,
        postprocess_fn2=postprocess_fn2,
        unpadded_batch_size=unpadded_batch_size,
    )
    if is_plain_eager(x):
        return upstream.found.functions["reduce"](**arguments)
    if x.dim() != 3:
        raise ValueError(f"x: expected 3 dimensions, got {list(x.shape)}")
    if not -3 <= dim < 3:
        raise ValueError(f"dim: expected a value from -3 to 2, got {dim}")
    if needs_grad(x):
        for name in arguments:
            if name not in _DIFFERENTIABLE_REDUCE:
                raise NotImplementedError(f"{name}: x requires a gradient, and reduce has none with this option")
        (total,) = opaque.call("reduce", arguments | {"x": x.detach()})
        return _SumGradient.apply(total, x, dim % 3, mask, scale, unpadded_batch_size), None
    results = ([] if y is None else [y]) + opaque.call("reduce", arguments)
    return results[0], results[1] if len(results) == 2 else None


def swiglu(a: Tensor, alpha: float, precision_config: Any, routing_data: Any = None) -> Tensor:
    """`triton_kernels.swiglu.swiglu`. When traced, a tensor that requires a gradient is an error."""
    upstream.require("swiglu")
    a = a.contiguous()  # the kernel does not look at strides
    arguments = {"a": a, "alpha": alpha, "precision_config": precision_config} | _given(routing_data=routing_data)
    if is_plain_eager(a):
        return upstream.found.functions["swiglu"](**arguments)
    return opaque.call("swiglu", arguments)[0]
