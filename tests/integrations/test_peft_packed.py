"""Adapters on packed experts, against plain PEFT on the dequantised model. `-s` shows the memory figures."""

import gc
from types import SimpleNamespace

import pytest
import torch

peft = pytest.importorskip("peft", minversion="0.22")

import transformers  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers.integrations.finegrained_fp8 import FP8Experts, replace_with_fp8_linear  # noqa: E402

from safe_ragged import LoRA  # noqa: E402
from safe_ragged.peft import patch, unpatch  # noqa: E402
from safe_ragged.transformers import fp8, register  # noqa: E402
from tests.support import checkpoints, oracle  # noqa: E402
from tests.support.adapters import adapted, lora_config, packed_and_dense  # noqa: E402
from tests.support.checkpoints import load, random_gpt_oss  # noqa: E402
from tests.support.models import assert_same, output_and_gradients, small_model, token_ids  # noqa: E402

register()


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "fp4", "int4"])
def test_an_adapter_goes_to_the_dequantised_model_and_back(format, device, tmp_path):
    (packed, dense), ids = packed_and_dense(format, tmp_path, device), token_ids().to(device)
    model = packed()
    before = {name: (p.shape, p.dtype) for name, p in model.named_parameters()}
    model = adapted(model, modules=["q_proj"])
    own = {name.replace(".base_layer", ""): p for name, p in model.get_base_model().named_parameters()}
    assert {name: (p.shape, p.dtype) for name, p in own.items() if not p.requires_grad} == before
    got = output_and_gradients(model, ids)
    assert len(got) == 7 and all(tensor.any() for tensor in got.values())
    model.save_pretrained(tmp_path / "ours")

    plain = peft.PeftModel.from_pretrained(dense(), tmp_path / "ours", is_trainable=True)
    assert_same(got, output_and_gradients(plain, ids))
    plain.save_pretrained(tmp_path / "theirs")
    files = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    back = peft.PeftModel.from_pretrained(packed(), tmp_path / "theirs", low_cpu_mem_usage=True)
    assert_same({"output": back(ids).logits}, {"output": got["output"]})
    back = packed()
    back.save_pretrained(tmp_path / "base")  # this turns the config's dtype into a string
    back.load_adapter(str(tmp_path / "theirs"))
    assert_same({"output": back(ids).logits}, {"output": got["output"]})


def test_one_graph_checkpointing_and_a_second_adapter(device, tmp_path):
    model, ids = load(checkpoints.mxfp4(tmp_path), device), token_ids().to(device)
    base = model(ids).logits.detach()
    model = adapted(patch(model)).train()
    expected = output_and_gradients(model, ids)
    assert_same(output_and_gradients(model, ids, torch.compile(model, fullgraph=True, backend="aot_eager")), expected)
    model.gradient_checkpointing_enable()
    assert_same(output_and_gradients(model, ids), expected)
    with model.disable_adapter():
        assert_same({"output": model(ids).logits}, {"output": base})
    model.add_adapter("new", lora_config(init_lora_weights=True))
    model.set_adapter("new")
    assert_same({"output": model(ids).logits}, {"output": base})


@pytest.mark.parametrize("write", [checkpoints.mxfp4, checkpoints.fp8])
def test_what_would_touch_the_codes_is_refused(write, tmp_path):
    model, ids = adapted(patch(load(write(tmp_path))), modules=["q_proj"]), token_ids()
    expected = model(ids).logits
    for merge in (model.merge_adapter, model.merge_and_unload):
        with pytest.raises(ValueError, match="expected dense matrices to merge an adapter into, got packed ones"):
            merge()
    with pytest.raises(ValueError, match=r"which PEFT cannot run\. Call unload\(\) first"):
        unpatch(model)
    assert torch.equal(patch(model)(ids).logits, expected) and len(peft.get_peft_model_state_dict(model)) == 6
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match='expected "safe_ragged" for adapters on packed experts, got "eager"'):
        model(ids)
    assert torch.equal(unpatch(model.unload())(ids).logits, load(tmp_path)(ids).logits)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_options_that_need_the_values_of_packed_matrices_are_refused(format, tmp_path):
    packed = packed_and_dense(format, tmp_path)[0]
    for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}, {"modules_to_save": ["mlp"]}):
        with pytest.raises(ValueError, match="peft_config: expected options that leave packed matrices alone"):
            adapted(packed(), [], ["q_proj"], inference_mode=True, **options)
    with pytest.raises(ValueError, match="expected dense matrices to merge an adapter into"):
        adapted(packed(), [], ["q_proj"]).merge_adapter()


def test_an_adapter_on_the_dense_layers_of_a_packed_model_merges(tmp_path):
    model = adapted(load(checkpoints.mxfp4(tmp_path)), [], ["q_proj"], use_dora=True)
    expected = model(token_ids()).logits
    assert_same({"output": model.merge_and_unload()(token_ids()).logits}, {"output": expected})


def test_an_adapter_that_peft_made_for_fp8_codes_is_refused():
    """transformers' own quantizer leaves them packed only on a GPU, so the test puts in its modules."""
    model = replace_with_fp8_linear(small_model("qwen3_moe"), None, transformers.FineGrainedFP8Config())
    model.to_empty(device="cpu")
    with pytest.raises(ValueError, match='Load the model with experts_implementation="safe_ragged"'):
        patch(adapted(model))


def test_fp8_experts_with_static_scales(device):
    """Their matrices are zero, and the adapters get the rows unrounded."""
    config = SimpleNamespace(hidden_size=32, num_experts=3, intermediate_size=16, hidden_act="silu")
    config._experts_implementation = "safe_ragged"
    experts = FP8Experts(config, activation_scheme="static").to(device).requires_grad_(False)
    for name, parameter in experts.named_parameters():
        parameter.fill_("scale" in name)
    shapes = (6, 32), (3, 32, 2), (3, 2, 32), (3, 16, 2), (3, 2, 32)
    x, a_up, b_up, a_down, b_down = leaves = [torch.randn(s, device=device, requires_grad=True) for s in shapes]
    routed = x, torch.tensor([[0, 1], [2, 3], [1, 2]] * 2, device=device), torch.rand(6, 2, device=device)
    got = fp8.fp8_forward(experts, *routed, LoRA(a_up, b_up, 0.5), LoRA(a_down, b_down, 3.0))
    expected = oracle.experts(*routed, 0.5 * a_up @ b_up, 3 * a_down @ b_down)
    assert_same(*[dict(enumerate([out, *torch.autograd.grad(out.square().sum(), leaves)])) for out in (got, expected)])


def peak_gib_of_a_step(model, n_tokens):
    """All that the process holds on the GPU, during a checkpointed forward and backward pass."""
    model.train().gradient_checkpointing_enable()
    model.zero_grad()
    ids = torch.randint(1000, (1, n_tokens), device=model.device)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    model(ids, labels=ids, use_cache=False).loss.backward()
    peak = torch.cuda.max_memory_allocated() / 2**30
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert len(gradients) == 4 * model.config.num_hidden_layers
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert all(gradient.any() for name, gradient in gradients.items() if "lora_B" in name)
    return peak


def peaks_of_gpt_oss(device, n_tokens, **settings):
    options = {"r": 8, "init_lora_weights": True}
    model = random_gpt_oss(device, **settings)[0]
    for name, parameter in model.named_parameters():  # they come with equal rows, and so with one routing
        if parameter.is_floating_point():
            parameter.data.normal_(1 if "norm" in name else 0, 0.02)
    packed = peak_gib_of_a_step(adapted(model, **options), n_tokens)
    print(f"\npeak in MXFP4, patched: {packed:.2f} GiB", flush=True)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.GptOssConfig(**settings), dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
    model = patch(adapted(model, **options))
    print(f"peak in bfloat16, patched: {(dense := peak_gib_of_a_step(model, n_tokens)):.2f} GiB", flush=True)
    print(f"peak in bfloat16, plain PEFT on grouped_mm: {peak_gib_of_a_step(unpatch(model), n_tokens):.2f} GiB")
    return packed, dense


@pytest.mark.gpu
@pytest.mark.slow
def test_gpt_oss_20b_takes_a_training_step_in_16_gib():
    packed, dense = peaks_of_gpt_oss("cuda", 1024, num_hidden_layers=24, num_local_experts=32)
    assert packed <= 16 < dense
