"""What the quantised layers share. Each peer's `build(layer, format)` returns a `Contender` with random weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from safe_ragged import quantize

from ..layers import randn

ROUNDED_ROWS = 0.07  # rounding both projections' rows to e4m3 costs about 0.047


def _swiglu(pre):
    gate, linear = pre.chunk(2, -1)
    return torch.nn.functional.silu(gate) * linear


class Contender(NamedTuple):
    forward: Callable
    """Takes bfloat16 `x` `[tokens, hidden]`, int32 ids `[tokens, k]` and their float32 weights."""
    hidden: int
    dense: Callable
    """Returns the matrices up and down that the packed ones stand for, each `[experts, out, in]`."""
    tolerance: float = 0.01
    activation: Callable = _swiglu

    def check(self, x, ids, weights):
        """Compare with plain PyTorch in float32."""
        w_up, w_down = self.dense()
        expected = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            rows = self.activation(x[tokens].float() @ w_up[expert].float().T) @ w_down[expert].float().T
            expected.index_add_(0, tokens, rows * weights[tokens, slots, None])
        error = float((self.forward(x, ids, weights) - expected).norm() / expected.norm())
        assert error < self.tolerance, f"wrong result: the relative error is {error:.4f}, not under {self.tolerance}"


def dense_weights(layer):
    """The matrices up and down, each `[experts, out, in]`."""
    shapes = (2 * layer.inner, layer.hidden), (layer.hidden, layer.inner)
    return [randn(layer.n_experts, n_out, n_in, scale=n_in**-0.5) for n_out, n_in in shapes]


def fp8_weights(layer):
    """Values and float32 scales for blocks of 128 x 128, up and down, and a `Contender.dense` for them."""
    packed = [quantize(w.mT, "fp8") for w in dense_weights(layer)]
    return *((w.values, w.scales) for w in packed), lambda: [w.dequantize(torch.bfloat16).mT for w in packed]


def padded(layer):
    """With widths that are multiples of 128, as vLLM pads them."""
    return layer._replace(hidden=layer.hidden + -layer.hidden % 128, inner=layer.inner + -layer.inner % 128)
