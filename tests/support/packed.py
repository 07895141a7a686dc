"""Quantised matrices for tests, and what they stand for by the formats' definitions, element by element."""

import math

import torch

from safe_ragged import quantize

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]

SCHEMES = {
    "mxfp4": ("mxfp4", {}),
    "fp8": ("fp8", {"block": (48, 64)}),
    "int4": ("int4", {"group_size": 16}),
    "int4_zero_points": ("int4", {"zero_points": True}),
    "nvfp4": ("nvfp4", {}),
    "int8_zero_points": ("int8", {"group_size": 32, "zero_points": True}),
}
ROUNDING_SCHEMES = {
    "fp8_rounded": ("fp8", {"block": (32, 64), "quantize_input": True}),
    "mxfp4_rounded": ("mxfp4", {"quantize_input": "e8m0"}),
    "int4_by_token": ("int4", {"quantize_input": "token"}),
}


def packed(w, name):
    """`w` in one of the schemes above, or as it is for "dense"."""
    if name == "dense":
        return w
    format, options = (SCHEMES | ROUNDING_SCHEMES)[name]
    return quantize(w, format, **options)


def random_bytes(*shape, dtype=torch.uint8):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def around(layer, w_up, w_down):
    """`layer` as a function of `x`, `weights` and the biases."""
    return lambda x, weights, *biases: layer(x, weights, w_up, w_down, *biases)


def dequantized(layer, w_up, w_down):
    return lambda x, *others: around(layer, w_up.dequantize(x.dtype), w_down.dequantize(x.dtype))(x, *others)


def by_definition(w, block):
    """`[experts, in, out]` in float64."""
    values = (w.values.double() if w.format == "fp8" else w.values).tolist()
    scales, zero_points = w.scales.double().tolist(), None if w.zero_points is None else w.zero_points.tolist()

    def weight(expert, i, o):
        scale = scales[expert][o // block[0]][i // block[1]]
        if w.scales.dtype == torch.uint8:
            scale = math.nan if scale == 255 else 2.0 ** (scale - 127)
        if w.format == "fp8":
            return values[expert][o][i] * scale
        if w.format == "int8":
            return (
                values[expert][o][i] - (0 if zero_points is None else zero_points[expert][o][i // block[1]])
            ) * scale
        if w.format == "nvfp4":
            scale *= w.factors[expert, o * w.factors.shape[1] // w.shape[2]].item()
        if w.format in ("mxfp4", "nvfp4"):
            code = values[expert][o][i // 2] >> 4 * (i % 2) & 15
            return (-1) ** (code // 8) * E2M1[code % 8] * scale
        zero = 8 if zero_points is None else zero_points[expert][o // 8][i // block[1]] >> 4 * (o % 8) & 15
        return ((values[expert][o][i // 8] >> 4 * (i % 8) & 15) - zero) * scale

    n_experts, n_in, n_out = w.shape
    matrices = [[[weight(e, i, o) for o in range(n_out)] for i in range(n_in)] for e in range(n_experts)]
    return torch.tensor(matrices, dtype=torch.float64)
