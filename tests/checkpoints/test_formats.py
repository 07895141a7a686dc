"""Each published layout loads packed, gives the model that it stands for, and is saved as it came."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

from safetensors.torch import load_file  # noqa: E402

from safe_ragged.transformers import register  # noqa: E402
from safe_ragged.transformers.packed import is_packed, packed_weights, packings  # noqa: E402
from tests.support import published as p  # noqa: E402
from tests.support.checkpoints import load  # noqa: E402
from tests.support.models import assert_same, token_ids  # noqa: E402

register()

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCKS = p.fp8((16, 32), config=FP8 | {"weight_block_size": [16, 32]}, scale="weight_scale_inv")
STATIC = p.fp8((0, 0), "static", FP8 | {"activation_scheme": "static"}, "weight_scale_inv", "activation_scale")
DEEPSEEK = {"family": "deepseek_v3", "n_routed_experts": 4, "kv_lora_rank": 32, "q_lora_rank": 32}
OSS, GRANITE, MIXTRAL = ({"family": family, "renamed": True} for family in ("gpt_oss", "granitemoe", "mixtral"))
# The formats, the model, and the schemes of the last layer's experts, up and down.
CASES = {
    "int4": (p.packed_int(), {}, "int4 1x16"),
    "int4, FP8 rows": (p.int_in_bytes(4, 32, symmetric=False, rows="token"), {}, "int4 1x32 e4m3"),
    "int4 with zero points, gpt-oss": (p.packed_int(symmetric=False), OSS, "int4 1x16"),
    "int4 without a gate": (
        p.packed_int(),
        {"family": "nemotron_h", "moe_shared_expert_intermediate_size": 32},
        "int4",
    ),
    "int8 with zero points": (p.packed_int(8, 32, symmetric=False), GRANITE, "int8 1x32"),
    "int8 by channel": (p.int_in_bytes(), MIXTRAL, ("int8 1x64", "int8 1x32")),
    "mxfp4 in typed tensors": (p.mxfp4(typed=True), GRANITE, "mxfp4 1x32"),
    "nvfp4": (p.nvfp4(), {"family": "mixtral"}, "nvfp4 1x16"),
    "nvfp4, gpt-oss": (p.nvfp4(), OSS, "nvfp4 1x16"),
    "nvfp4, Gemma 4": (p.nvfp4(), {"family": "gemma4", "renamed": True}, "nvfp4 1x16"),
    "nvfp4, a grouped linear layer": ({r"\.w(\d|o_.)$": p.nvfp4()}, {"family": "deepseek_v4"}, "nvfp4 1x16"),
    "nvfp4 of ModelOpt": (p.nvfp4(modelopt=True), {}, "nvfp4 1x16"),
    "mxfp8": (p.fp8((1, 32), "group"), {}, "fp8 1x32 e4m3 32 e8m0"),
    "fp8 by block, gpt-oss": (p.fp8((16, 32)), OSS, ("fp8 1x32", "fp8 16x32")),
    "fp8 by channel": (p.fp8((1, 0), "token"), MIXTRAL, ("fp8 1x64 e4m3", "fp8 1x32 e4m3")),
    "fp8 by tensor": (p.fp8((0, 0)), {}, ("fp8 32x64", "fp8 64x32")),
    "fp8 with static rows, gpt-oss": (p.fp8((0, 0), "static"), OSS, ("fp8 1x64", "fp8 64x32")),
    "fp8 with scalars": (p.fp8((0, 0), config=FP8, scale="weight_scale_inv"), {}, "fp8"),
    "fp8 with an activation_scale": (STATIC, {}, "fp8"),
    "fp8 with partial blocks": (BLOCKS, {"moe_intermediate_size": 24}, ("fp8 8x32 e4m3 32", "fp8 16x32 e4m3 32")),
    "fp8 with unlisted dense layers": ({"shared|q_b": None, p.LINEAR: BLOCKS}, DEEPSEEK, "fp8 16x32"),
    "gptq": (p.gptq(), {}, "int4 1x16"),
    "gptq, symmetric, partial groups": (p.gptq(size=32, symmetric=True), {"moe_intermediate_size": 48}, "int4"),
    "gptq by GPTQModel": (p.gptq(meta={"quantizer": ["gptqmodel:4.0"]}), {}, "int4 1x16"),
    "gptq_v2 in 8 bits": (p.gptq(8, 0, version="gptq_v2"), {"family": "mixtral"}, "int8"),
    "awq": (p.awq(), {}, "int4 1x16"),
    "layers differ": (
        {r"layers\.0\..*proj$": p.packed_int(8, 16), p.LINEAR: p.packed_int(4, 32)},
        {"num_hidden_layers": 2},
        "int4 1x32",
    ),
    "up and down differ": ({"down_proj": p.nvfp4(), p.LINEAR: p.packed_int()}, {}, ("int4", "nvfp4")),
    "patterns in the model's names": (
        {r"experts\.\d+\.w.": p.packed_int(symmetric=False), p.LINEAR: p.packed_int()},
        {"family": "mixtral"},
        "int4",
    ),
    "down is dense, gpt-oss": ({"down_proj": None, p.LINEAR: p.packed_int()}, OSS, ("int4", None)),
    "the experts are dense": ({"self_attn.*proj$": p.packed_int()}, GRANITE, None),
    "router, head and embedding": ({p.LINEAR + "|gate$|lm_head|embed_tokens": p.packed_int()}, {}, "int4"),
}


def last_experts(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")][-1]


def errors(got, expected):
    return (got - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_layout(case, tmp_path):
    formats, settings, schemes = CASES[case]
    dense, ids = p.write(tmp_path, formats, **settings), token_ids()
    model = load(tmp_path)
    experts, schemes = last_experts(model), schemes if isinstance(schemes, tuple) else (schemes, schemes)
    for name, scheme in zip(("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"), schemes, strict=True):
        assert packed_weights(experts, name).scheme.startswith(scheme) if scheme else not is_packed(experts, name)
    assert all(
        is_packed(module) for name, module in model.named_modules() if name.endswith(("attn.o_proj", "o_a_proj"))
    )
    logits, expected = model(ids).logits, dense(ids).logits
    if any(packing.rounding for module in model.modules() for packing in packings(module).values()):
        assert 1e-3 < errors(logits, expected).median() < 0.1
    else:
        assert_same({"logits": logits}, {"logits": expected})

    model.save_pretrained(tmp_path / "saved")
    p.assert_same_files(tmp_path / "saved", tmp_path)
    packed = {key: t.clone() for key, t in model.state_dict().items() if not t.is_floating_point()}
    cast = copy.deepcopy(model).half().to(torch.bfloat16).float().state_dict()
    assert all(cast[key].dtype == t.dtype and torch.equal(cast[key], t) for key, t in packed.items())
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, logits)

    asked = load(tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    for expanded in (asked, model.dequantize()):
        assert_same(dict(expanded.state_dict()), dict(dense.state_dict()))
        assert list(last_experts(expanded).state_dict()) == list(last_experts(dense).state_dict())
        assert not hasattr(expanded.config, "quantization_config")
        assert_same({"logits": expanded(ids).logits}, {"logits": expected})


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_packed_models_own_state_dict_is_a_checkpoint(case, tmp_path):
    formats, settings, _ = CASES[case]
    dense, ids = p.write(tmp_path, formats, **settings), token_ids()
    model = load(tmp_path)
    again = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())
    again.save_pretrained(tmp_path / "saved")
    for each in (again, load(tmp_path / "saved")):
        assert torch.equal(each(ids).logits, model(ids).logits)
    expanded = load(tmp_path / "saved", quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert_same(dict(expanded.state_dict()), dict(dense.state_dict()))


def test_a_state_dict_whose_bytes_fit_two_schemes_is_refused(tmp_path):
    """Groups of 16 with 16-bit scales take as many bytes as groups of 32 with 32-bit ones."""
    p.write(tmp_path, {"self_attn.*proj$": p.packed_int(4, 32), p.LINEAR: p.packed_int(4, 16)})
    model = load(tmp_path)
    with pytest.raises(ValueError, match=r"experts\.\w+_scale: expected bytes that fit one scheme"):
        type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_repacks_a_layout_as_the_cpu_does(case, tmp_path):
    formats, settings, _ = CASES[case]
    p.write(tmp_path, formats, **settings)
    model = load(tmp_path, "cuda")
    assert all(parameter.is_cuda for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), load(tmp_path).state_dict(), rtol=0, atol=0, check_device=False)
    model.save_pretrained(tmp_path / "saved")
    p.assert_same_files(tmp_path / "saved", tmp_path)


PUBLISHED = sorted(path for path in (Path(__file__).parents[1] / "data/published").iterdir() if path.is_dir())


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.name)
@torch.no_grad()
def test_what_the_makers_own_tools_wrote(path, tmp_path):
    expected = load_file(path / "expected.safetensors")
    model = load(path, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    p.assert_same_files(tmp_path, path)
    assert is_packed(last_experts(model), "gate_up_proj")
    has_fp8_rows = "fp8" in path.name.lower()
    assert errors(model.float()(expected["tokens"]).logits, expected["logits"]).median() < (
        0.1 if has_fp8_rows else 0.012
    )
    if has_fp8_rows:
        assert errors(model.dequantize(torch.float32)(expected["tokens"]).logits, expected["logits"]).median() < 0.012


@torch.no_grad()
def test_a_format_that_no_kernel_reads_is_expanded(tmp_path, caplog):
    dense, ids = p.write(tmp_path, p.packed_int(2, symmetric=False)), token_ids()
    model = load(tmp_path)
    assert "load dense" in caplog.text
    model.save_pretrained(tmp_path / "saved")
    for each in (model, load(tmp_path / "saved")):
        assert_same({"logits": each(ids).logits}, {"logits": dense(ids).logits})
