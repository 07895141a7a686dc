"""The formats that are timed, and random matrices in them."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

from safe_ragged import quantize

from .layers import random_weights

N_DISTINCT = 7
"""Expert `e` has the values of expert `e % 7`, in memory of its own. So a layer is quick to make and to check."""


class Format(NamedTuple):
    kind: str | None
    """As `quantize` names it."""
    bits: float
    """Of a weight, with its share of a scale."""
    unit: int
    """Both of a layer's widths are multiples of this."""
    rows: bool | str = False
    """`quantize_input`."""
    block: tuple[int, int] | None = None
    """For FP8 and int4: the outputs and the inputs that share a scale, with 0 for all."""
    scale_dtype: torch.dtype | None = None
    """That of published checkpoints, where `quantize` gives another."""

    def options(self, n_in, n_out):
        """For `quantize`."""
        if self.kind == "fp8":
            return {"block": (self.block[0] or n_out, self.block[1] or n_in), "quantize_input": self.rows}
        return {"group_size": self.block and self.block[1], "quantize_input": self.rows}


_MXFP4 = Format("mxfp4", 4 + 8 / 32, 32)
_INT4 = Format("int4", 4 + 16 / 128, 128, block=(1, 128))
_FP8 = Format("fp8", 8 + 32 / 128**2, 128, block=(128, 128))
_CHANNEL = Format("fp8", 8, 32, block=(1, 0), scale_dtype=torch.bfloat16)
FORMATS = {
    "bf16": Format(None, 16, 32),
    "nvfp4": Format("nvfp4", 4 + 8 / 16, 32),
    "mxfp4": _MXFP4,
    "mxfp4-token": _MXFP4._replace(rows="token"),
    "mxfp4-128": _MXFP4._replace(rows=True),
    "mxfp4-e8m0": _MXFP4._replace(rows="e8m0"),
    "int4": _INT4,
    "int4-token": _INT4._replace(rows="token"),
    "int4-128": _INT4._replace(rows=True),
    "fp8": _FP8._replace(rows=True),
    "fp8-unrounded": _FP8,
    "fp8-channel": _CHANNEL._replace(rows="token"),
    "fp8-channel-unrounded": _CHANNEL,
    "fp8-tensor": Format("fp8", 8, 32, "token", (0, 0)),
    "mxfp8": Format("fp8", 8 + 8 / 32, 32, block=(1, 32), scale_dtype=torch.uint8),
    "int8": Format("int8", 8, 32),
}


def fits(name, layer):
    return math.gcd(layer.hidden, layer.inner) % FORMATS[name].unit == 0


def random_matrices(name, n_in, n_out, dtype=torch.bfloat16):
    """`[N_DISTINCT, in, out]`, dense or packed."""
    format, w = FORMATS[name], random_weights(N_DISTINCT, n_in, n_out).to(dtype)
    if format.kind is None:
        return w
    w = quantize(w, format.kind, **format.options(n_in, n_out))
    scales = w.scales.log2().round() + 127 if format.scale_dtype == torch.uint8 else w.scales
    return dataclasses.replace(w, scales=scales.to(format.scale_dtype or scales.dtype))


def repeated(tensors, n_experts):
    """The distinct experts' tensors for that many experts, in the same layouts."""

    def repeat(tensor):
        if tensor.dim() == 3 and not tensor.is_contiguous():
            return repeat(tensor.mT.contiguous()).mT
        return torch.stack([tensor[expert % len(tensor)] for expert in range(n_experts)])

    return pytree.tree_map_only(torch.Tensor, repeat, tensors)
