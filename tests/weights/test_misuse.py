"""Schemes that no constructor writes, and a quantised layer that gets what it cannot take."""

import pytest
import torch

from safe_ragged import MoE


@pytest.mark.parametrize(
    "scheme",
    [
        "mxfp4 1x64",
        "int4 2x32",
        "int4 1x4",
        "int8 1x32 e4m3 32",
        "nvfp4 1x32",
        "fp8 tokenx32",
        "fp8 0x32",
        "fp8 1x32 e5m2",
        "nf4 1x32",
        " ",
    ],
)
def test_a_state_dict_with_an_unknown_scheme(scheme):
    layer = MoE(64, 32, 2, 2).quantize("mxfp4")
    state = layer.state_dict() | {"w_up._extra_state": torch.tensor(list(scheme.encode()), dtype=torch.uint8)}
    with pytest.raises(ValueError, match=f"scheme: expected .* got {scheme!r}"):
        layer.load_state_dict(state)


def test_errors_name_the_argument():
    layer, x = MoE(32, 32, 2, 2).quantize("fp8"), torch.ones(1, 32)
    with pytest.raises(ValueError, match="w_up: expected a parameter, got QuantizedWeights"):
        layer.quantize("int4")
    assert layer(x.half()).dtype == torch.float16  # a float32 router serves it
    with pytest.raises(TypeError, match=r"x: expected torch\.float16"):
        layer.half()(x)
    with pytest.raises(TypeError, match=r"x: expected torch\.float32"):
        MoE(32, 32, 2, 2, shared_inner=4).quantize("fp8")(x.half())
