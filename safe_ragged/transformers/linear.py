"""A checkpoint's other quantised layers, as ragged matmuls: they stay packed too, and need no kernel from the Hub."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..checks import check_count
from ..formats import MAX_SLICE_ROWS
from ..matmul import ragged_matmul
from ..metadata import make_ragged_tensor_metadata
from ..weights import QuantizedWeights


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


class Int4Linear(nn.Linear):
    """Takes over the parameters of a linear layer that compressed-tensors has prepared for a packed checkpoint."""

    weight_packed: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor | None

    def __init__(self, source: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = source.in_features, source.out_features
        for name in ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "bias"):
            self.register_parameter(name, getattr(source, name, None))
        self._is_hf_initialized = True  # there is no `weight` to draw

    def forward(self, input: Tensor) -> Tensor:
        zero_points = None if self.weight_zero_point is None else self.weight_zero_point[None]
        w = QuantizedWeights.from_int4(self.weight_packed[None], self.weight_scale[None], zero_points=zero_points)
        return add_bias(grouped_linear(input.unsqueeze(-2), w), self.bias).squeeze(-2)
