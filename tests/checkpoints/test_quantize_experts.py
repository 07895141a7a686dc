"""Quantising a dense checkpoint's experts while it loads."""

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

from safetensors.torch import load_file  # noqa: E402

from safe_ragged import quantize  # noqa: E402
from safe_ragged.transformers import QuantizeExperts, register  # noqa: E402
from safe_ragged.transformers.packed import packed_weights  # noqa: E402
from tests.support import published  # noqa: E402
from tests.support.checkpoints import load  # noqa: E402
from tests.support.models import assert_same, small_model, token_ids  # noqa: E402

register()

CASES = [
    ("qwen3_moe", "nvfp4", {}),
    ("qwen3_moe", "int8", {}),
    ("mixtral", "int4", {"group_size": 16, "zero_points": True}),
    ("mixtral", "fp8", {"block": (16, 32), "quantize_input": True}),
    ("granitemoe", "int8", {"group_size": 16, "zero_points": True}),
    ("granitemoe", "int4", {"quantize_input": "token"}),
    ("gpt_oss", "mxfp4", {}),
    ("gpt_oss", "nvfp4", {}),
    ("nemotron_h", "fp8", {}),
]


def write_dense(path, family, inner=32):
    width = "moe_intermediate_size" if family in ("qwen3_moe", "nemotron_h") else "intermediate_size"
    model = small_model(family, hidden_size=64, **{width: inner}).eval()
    model.save_pretrained(path)
    return model


@pytest.mark.parametrize(("family", "format", "options"), CASES)
@torch.no_grad()
def test_it_gives_what_quantize_does_and_saves_it(family, format, options, device, tmp_path):
    dense, ids = write_dense(tmp_path, family).to(device), token_ids().to(device)
    model = load(tmp_path, device, quantization_config=QuantizeExperts(format, **options))
    for key, w in dense.named_parameters():
        path, _, name = key.rpartition(".")
        if path.endswith(".experts") and name.endswith("proj"):
            w = w if family == "gpt_oss" else w.mT
            got, expected = packed_weights(model.get_submodule(path), name), quantize(w, format, **options)
            assert got.scheme == expected.scheme
            torch.testing.assert_close(got.dequantize(), expected.dequantize(), rtol=1e-6, atol=0)
            w.copy_(expected.dequantize())
    logits = model(ids).logits
    if "quantize_input" not in options:
        assert_same({"logits": logits}, {"logits": dense(ids).logits})
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved", device)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(again(ids).logits, logits)


@pytest.mark.parametrize(("format", "options"), [case[1:] for case in CASES[:7]])
def test_compressed_tensors_reads_what_is_saved(format, options, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    write_dense(tmp_path, "qwen3_moe")
    model = load(tmp_path, quantization_config=QuantizeExperts(format, **options))
    model.save_pretrained(tmp_path / "saved")
    config = QuantizationConfig.model_validate(model.config.quantization_config.to_dict())
    prefix = "model.layers.0.mlp.experts.1.down_proj."
    tensors = load_file(tmp_path / "saved/model.safetensors")
    tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    decoded = BaseCompressor.get_value_from_registry(config.format).decompress(tensors, config.config_groups["group_0"])
    expected = packed_weights(model.model.layers[0].mlp.experts, "down_proj").dequantize()[1].T
    torch.testing.assert_close(decoded["weight"].float(), expected, rtol=2**-7, atol=0)  # it decodes FP4 to bfloat16


def test_what_it_cannot_do_is_refused(tmp_path):
    with pytest.raises(ValueError, match="format: expected one of"):
        QuantizeExperts("nf4")
    write_dense(tmp_path, "qwen3_moe", inner=24)
    with pytest.raises(ValueError, match=r"experts\.down_proj, for QuantizeExperts: .* a multiple of 32"):
        load(tmp_path, quantization_config=QuantizeExperts("int4"))
    with pytest.raises(ValueError, match='experts_implementation: expected "safe_ragged" for QuantizeExperts'):
        load(tmp_path, experts="eager", quantization_config=QuantizeExperts("fp8"))
    published.write(tmp_path, published.packed_int())
    with pytest.raises(ValueError, match="QuantizeExperts: expected a dense checkpoint"):
        load(tmp_path, quantization_config=QuantizeExperts("fp8"))
