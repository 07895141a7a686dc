"""`ClampedSwiGLU`'s options through each operator. tests/fuzz draws them for the kernels."""

import math

import pytest
import torch

from safe_ragged import ClampedSwiGLU, LoRA, moe_experts, sorted_experts
from tests.support.accuracy import outputs_and_gradients
from tests.support.layers import ACTIVATIONS, layer_inputs


class EveryOperator(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x, weights, w_up, w_down):
        ids, options = torch.arange(12).view(6, 2) % 4, {"activation": self.activation}
        return (
            moe_experts(x, ids, weights, w_up, w_down, **options)
            + moe_experts(x, ids, weights, w_up, w_down, **options, lora_down=LoRA(w_down[..., :2], w_down[:, :2]))
            + sorted_experts(x, torch.tensor([1, 0, 3, 2]), w_up, w_down, **options)
        )


@pytest.mark.parametrize("mode", ["eager", "compiled", "exported"])
@pytest.mark.parametrize("name", ["clamped_halves", "clamped_offset"])
def test_the_options_reach_both_passes(name, mode):
    inputs = tuple(layer_inputs("cpu", torch.float32, 6)[:4])
    fused, plain = map(EveryOperator, ACTIVATIONS[name])
    if mode == "compiled":
        fused = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    elif mode == "exported":
        fused = torch.export.export(fused, inputs).module()
    got, expected = (outputs_and_gradients(layer, inputs, inputs[0]) for layer in (fused, plain))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["clamped", "clamped_halves", "clamped_offset"])
def test_it_is_a_callable_too(name):
    (activation, plain), pre = ACTIVATIONS[name], 2 * torch.randn(5, 12)
    torch.testing.assert_close(activation(pre), plain(pre))


@pytest.mark.parametrize("offset", [math.nan, -math.inf])
def test_the_offset_is_finite(offset):
    with pytest.raises(ValueError, match="offset: expected a finite number"):
        ClampedSwiGLU(offset=offset)
