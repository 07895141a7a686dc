"""Upstream's `matmul`, `reduce` and `swiglu`: themselves in eager mode, and inside an opaque operator when traced."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import upstream
from .results import MX_BLOCK_SIZE


def _given(**options: Any) -> dict[str, Any]:
    """Leave out what the caller left out, so that a release which lacks that parameter takes the call."""
    return {name: value for name, value in options.items() if value is not None}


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
    options = _given(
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
    return upstream.found.serve("matmul", (a, b, bias), options)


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
    options = _given(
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
    return upstream.found.serve("reduce", (x, dim), options)


def swiglu(a: Tensor, alpha: float, precision_config: Any, routing_data: Any = None) -> Tensor:
    """`triton_kernels.swiglu.swiglu`. When traced, a tensor that requires a gradient is an error."""
    return upstream.found.serve("swiglu", (a, alpha, precision_config, routing_data), {})
