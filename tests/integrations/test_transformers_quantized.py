"""Quantised checkpoints through `from_pretrained`."""

from types import SimpleNamespace

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

from safetensors.torch import load_file  # noqa: E402
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8GroupedLinear  # noqa: E402

from safe_ragged import ClampedSwiGLU, quantize  # noqa: E402
from safe_ragged.fuzz.check import rounded_rows  # noqa: E402
from safe_ragged.transformers import fp8, register  # noqa: E402
from tests.support import checkpoints, oracle  # noqa: E402
from tests.support.checkpoints import load  # noqa: E402
from tests.support.models import OperatorLog, assert_same, output_and_gradients, small_model, token_ids  # noqa: E402

register()

DEEPSEEK = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
WIDE = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
# What writes each checkpoint, and the scheme of its experts.
CHECKPOINTS = {
    "gpt_oss": (checkpoints.mxfp4, {}, "mxfp4 1x32"),
    "qwen3_fp8": (checkpoints.fp8, {"block": (128, 128), **WIDE}, "fp8 128x128 e4m3 128"),
    "deepseek_fp8": (checkpoints.fp8, {"family": "deepseek_v3", **DEEPSEEK}, "fp8 16x32 e4m3 32"),
    "fp4": (checkpoints.fp8, {"fp4": True}, "mxfp4 1x32 e4m3 128 e8m0"),
    "qwen3_int4": (checkpoints.int4, {}, "int4 1x16"),
    "mixtral_zero_points": (checkpoints.int4, {"family": "mixtral", "symmetric": False}, "int4 1x16"),
    "int4_by_channel": (checkpoints.int4, {"group_size": None}, "int4 1x64"),
    "int4_but_one_layer": (checkpoints.int4, {"num_hidden_layers": 2, "ignored": "layers.0."}, "int4 1x16"),
}


def round_as_fp8_does(model, power_of_two, experts_width):
    """Make a dense model round the rows of each quantised matmul."""

    def rounded(width):
        return lambda rows: rounded_rows(rows, width, power_of_two).to(rows.dtype)

    def round_input(module, width):
        module.register_forward_pre_hook(lambda _, inputs: (rounded(width)(inputs[0]), *inputs[1:]))

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            round_input(module, experts_width)
            module._apply_gate = lambda pre: rounded(experts_width)(oracle.swiglu(pre))
        elif isinstance(module, torch.nn.Linear) and name != "lm_head":
            round_input(module, 32 if power_of_two else experts_width)
    return model


@pytest.fixture(scope="module", params=CHECKPOINTS)
def checkpoint(request, tmp_path_factory):
    """Its `path`, its experts' `scheme`, and `dequantized(device)`, the dense model that it stands for."""
    write, options, scheme = CHECKPOINTS[request.param]
    path = write(tmp_path_factory.mktemp(request.param), **options)
    if write is checkpoints.int4:  # transformers would round the products to the scales' dtype, and lose zero points
        return SimpleNamespace(path=path[0], scheme=scheme, dequantized=lambda device: load(path[1], device, "eager"))

    def dequantized(device):
        kind = transformers.Mxfp4Config if write is checkpoints.mxfp4 else transformers.FineGrainedFP8Config
        model = load(path, "cpu", "batched_mm", quantization_config=kind(dequantize=True)).to(device, torch.float32)
        return round_as_fp8_does(model, "e8m0" in scheme, int(scheme.split()[3])) if "e4m3" in scheme else model

    return SimpleNamespace(path=path, scheme=scheme, dequantized=dequantized)


def test_the_experts_stay_packed_and_fused_and_give_the_dequantised_model(checkpoint, device):
    model, ids = load(checkpoint.path, device), token_ids().to(device)
    with OperatorLog() as log:
        got = output_and_gradients(model, ids)
    assert log.calls["experts"][-1][14] == log.calls["experts"][-1][17] == checkpoint.scheme
    assert log.calls["experts"][-1][2].data_ptr() in {parameter.data_ptr() for parameter in model.parameters()}
    assert got.keys() == {"output"} | {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    expected = output_and_gradients(checkpoint.dequantized(device), ids)
    if "e4m3" not in checkpoint.scheme:
        assert_same(got, {name: expected[name] for name in got})
        return
    # One value that rounds to the next e4m3 changes its token and those after it, so most tokens must agree.
    errors = (got["output"] - expected["output"]).norm(dim=-1) / expected["output"].norm(dim=-1)
    assert errors.quantile(0.3) < 1e-4 and errors.max() < 0.1
    name = "model.embed_tokens.weight"
    assert (got[name] - expected[name]).norm() < 0.1 * expected[name].norm()


@pytest.mark.parametrize("checkpoint", ["gpt_oss", "qwen3_fp8", "mixtral_zero_points"], indirect=True)
@torch.no_grad()
def test_the_model_is_one_graph(checkpoint, device):
    """SDPA would take another kernel in the graph."""
    model, ids = (
        load(checkpoint.path, device, dtype=torch.bfloat16, attn_implementation="eager"),
        token_ids().to(device),
    )
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(ids, use_cache=False).logits, model(ids, use_cache=False).logits)


@torch.no_grad()
def test_generate_and_save(checkpoint, device, tmp_path):
    model, ids = load(checkpoint.path, device, dtype=torch.bfloat16), token_ids().to(device)
    logits = model(ids, logits_to_keep=1).logits
    generated = model.generate(ids, min_new_tokens=3, max_new_tokens=3, do_sample=False, eos_token_id=None)
    assert generated.shape == (2, 12) and torch.equal(generated[:, 9], logits[:, -1].argmax(-1))

    model.save_pretrained(tmp_path)
    saved, original = (load_file(path / "model.safetensors") for path in (tmp_path, checkpoint.path))
    assert saved.keys() == original.keys()
    for key, tensor in original.items():
        if ".mlp.gate." not in key:  # transformers keeps DeepSeek's router in float32
            assert (saved[key].dtype, saved[key].shape) == (tensor.dtype, tensor.shape), key
            assert torch.equal(saved[key].view(torch.uint8), tensor.view(torch.uint8)), key
    assert torch.equal(load(tmp_path, device, dtype=torch.bfloat16)(ids, logits_to_keep=1).logits, logits)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoint", ["gpt_oss", "qwen3_fp8"], indirect=True)
def test_generate_replays_a_cuda_graph(checkpoint):
    model, ids = load(checkpoint.path, "cuda"), token_ids().cuda()
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    replayed = model.generate(ids, **options, compile_config=transformers.CompileConfig(fullgraph=True))
    assert hasattr(model, "_compiled_call")
    expected = model.generate(ids, **options, disable_compile=True)
    # A fused kernel's last bit may round a row to another e4m3, which can tip a random model's choice.
    assert (replayed == expected)[:, 9:].float().mean() >= (0.5 if "e4m3" in checkpoint.scheme else 1)


@pytest.mark.parametrize("checkpoint", ["gpt_oss", "qwen3_fp8"], indirect=True)
def test_the_trainer_trains_around_the_packed_experts(checkpoint, tmp_path):
    model, ids = load(checkpoint.path), token_ids()
    before = model(ids, labels=ids).loss
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, save_strategy="no", report_to=[], use_cpu=True)
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train()
    assert model(ids, labels=ids).loss < before


def test_other_loads_are_left_to_transformers(tmp_path):
    path = checkpoints.mxfp4(tmp_path)
    config = transformers.AutoConfig.from_pretrained(path)
    quantizer = transformers.modeling_utils.get_hf_quantizer(config, None, None, True, {})[0]
    assert type(quantizer).__module__.startswith("transformers.")
    model = load(path)
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match=r'experts_implementation: expected "safe_ragged", .* got "eager"'):
        model(token_ids())


@pytest.mark.parametrize("num_bits", [4, 8])
def test_int4_and_int8_give_what_transformers_expands(tmp_path, num_bits):
    path = checkpoints.int4(tmp_path, num_bits=num_bits)[0]
    ours, theirs = (load(path, experts=experts, dtype=torch.bfloat16) for experts in ("safe_ragged", "eager"))
    assert hasattr(theirs.model.layers[0].mlp.experts, "down_proj")
    assert not hasattr(ours.model.layers[0].mlp.experts, "down_proj")
    got, expected = ours(token_ids()).logits.float(), theirs(token_ids()).logits.float()
    assert (got - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_other_libraries_run_as_in_transformers_or_are_refused(tmp_path, monkeypatch, library):
    """Through transformers, both leave the experts dense unless they are told otherwise."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # bitsandbytes would look for a kernel
    pytest.importorskip(library)
    small_model("qwen3_moe", **WIDE).save_pretrained(tmp_path)
    if library == "bitsandbytes":
        from bitsandbytes.nn.parametrize import replace_parameter_4bit

        model = load(tmp_path, quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True))
        replace_parameter_4bit(model.model.layers[0].mlp.experts, "down_proj")
    else:
        from torchao.quantization import Float8WeightOnlyConfig, FqnToConfig

        config = transformers.TorchAoConfig(FqnToConfig({r"re:.*experts\.down_proj": Float8WeightOnlyConfig()}))
        with pytest.raises(TypeError, match=r"down_proj: .* got a Float8Tensor\. .* another experts_implementation"):
            load(tmp_path, quantization_config=config)(token_ids())
        model = load(tmp_path, quantization_config=transformers.TorchAoConfig(Float8WeightOnlyConfig()))
    with OperatorLog() as log:
        got = model(token_ids()).logits
    assert "experts" in log.calls
    model.set_experts_implementation("eager")
    assert_same({"out": got}, {"out": model(token_ids()).logits})


def statically_rounded(rows, scale):
    return (rows.detach() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale + (rows - rows.detach())


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_fp8_experts_with_a_clamped_gate_and_a_scale_for_each_matrix(device, scheme):
    config = SimpleNamespace(hidden_size=32, num_experts=3, intermediate_size=16, hidden_act="silu", swiglu_limit=1.0)
    config._experts_implementation = "safe_ragged"
    experts = FP8Experts(config, activation_scheme=scheme).to(device).requires_grad_(False)
    matrices = []
    for name, shape, block in (("gate_up_proj", (3, 32, 32), (16, 32)), ("down_proj", (3, 16, 32), (32, 16))):
        w = quantize(torch.randn(shape, device=device) / 4, "fp8", block=block)
        getattr(experts, name).copy_(w.values), getattr(experts, f"{name}_scale_inv").copy_(w.scales)
        matrices.append(w.dequantize())
        if scheme == "static":
            getattr(experts, f"{name}_activation_scale").copy_(torch.tensor([0.001, 0.013, 0.3]))

    def rounded(rows, name, expert):
        if scheme == "static":
            return statically_rounded(rows, getattr(experts, f"{name}_activation_scale")[expert])
        return rounded_rows(rows, 32).float()

    x, weights = torch.randn(6, 32, device=device, requires_grad=True), torch.rand(6, 2, device=device)
    ids, expected = torch.tensor([[0, 1], [2, 3], [1, 2]] * 2, device=device), 0
    for e in range(3):
        hidden = experts._apply_gate(rounded(x, "gate_up_proj", e) @ matrices[0][e])
        expected += rounded(hidden, "down_proj", e) @ matrices[1][e] * (weights * (ids == e)).sum(1, keepdim=True)
    got = fp8.fp8_forward(experts, x, ids, weights)
    assert_same(*[{"out": out, "x": torch.autograd.grad(out.square().sum(), x)[0]} for out in (got, expected)])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ClampedSwiGLU(1.0, 2.0, offset=0.0, interleaved=False)),
        ({"swiglu_alpha": 1.3}, ClampedSwiGLU(1.3, 2.0, interleaved=False)),
        ({"act_fn": torch.nn.GELU()}, None),
        ({"limit_after_act": True}, None),
        ({"gate_softcap": 3.0}, None),
    ],
)
def test_which_clamps_of_fp8_experts_are_fused(options, expected):
    config = SimpleNamespace(hidden_size=32, num_experts=3, intermediate_size=16, hidden_act="silu", swiglu_limit=2.0)
    experts = FP8Experts(config)
    for name, value in options.items():
        setattr(experts, name, value)
    assert fp8._activation(experts) == (expected or experts._apply_gate)


@pytest.mark.parametrize(("scheme", "block"), [("dynamic", (8, 16)), ("static", None)])
def test_a_grouped_fp8_linear_layer(device, scheme, block):
    layer = FP8GroupedLinear(32, 48, 3, block, scheme, has_bias=True).to(device).requires_grad_(False)
    layer.__class__ = fp8.LINEARS[FP8GroupedLinear]
    w, x = quantize(torch.randn(1, 32, 48), "fp8", block=block or (48, 32)), torch.randn(2, 5, 3, 32, device=device)
    layer.weight.copy_(w.values[0]), layer.weight_scale_inv.copy_(w.scales.squeeze()), layer.bias.normal_()
    rows = rounded_rows(x, 16).float() if block else statically_rounded(x, layer.activation_scale.fill_(0.004))
    expected = torch.einsum("...gi,igo->...go", rows, w.to(device).dequantize()[0].view(32, 3, 16))
    assert_same({"out": layer(x)}, {"out": expected + layer.bias.view(3, 16)})
