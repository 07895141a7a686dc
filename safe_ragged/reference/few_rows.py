"""A few rows times a packed matrix on a CPU, where the time goes to the passes over the unpacked weights.

So a run of outputs is unpacked at a time, which stays in the cache, and in the fewest passes: the weights stay in
float32, and what is common to all weights of an output multiplies its sum.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..weights import Projection
from ..weights.formats.blocks import scale_blocks_

_MOST_ROWS = 16
_WEIGHTS_IN_A_RUN = 3 * 2**19  # 6 MiB of float32. Shorter runs lose more to the calls than a smaller cache gains.
_PARTS = 16  # of a run. MKL shares a batch among threads, but on some CPUs not one product with a vector.


def takes(rows: Tensor, projection: Projection) -> bool:
    return projection.scales is not None and rows.is_cpu and len(rows) <= _MOST_ROWS and rows.dtype != torch.float64


def multiply(rows: Tensor, projection: Projection, expert: int) -> Tensor:
    """`[rows, out]` in float32, with the bias."""
    assert projection.scales is not None
    format, values, (_, n_in, n_out) = projection.format, projection.values[expert], projection.shape
    extra = None if projection.extra is None else projection.extra[expert]
    scales, zeros, factors = format.scaling(values, projection.scales[expert], extra)
    rows, height = rows.float(), _PARTS * max(_WEIGHTS_IN_A_RUN // (_PARTS * max(n_in, 1)), 1)
    matrix, out = rows.new_empty((min(height, n_out), n_in)), rows.new_empty((len(rows), n_out))
    for start in range(0, n_out, height):
        run = slice(start, start + height)
        matrix = matrix[: n_out - start].copy_(format.decode(values[run], None if zeros is None else zeros[run]))
        scale_blocks_(matrix, format.block[1], scales[run])
        parts = matrix.unflatten(0, (math.gcd(len(matrix), _PARTS), -1))
        sums = rows.new_empty((len(parts), len(rows), parts.shape[1]))  # autocast leaves a call with `out` alone
        out[:, run] = torch.bmm(rows.expand(len(parts), -1, -1), parts.mT, out=sums).transpose(0, 1).flatten(1)
    out /= format.unit
    if factors is not None:
        out *= factors
    return out if projection.bias is None else out.add_(projection.bias[expert])
