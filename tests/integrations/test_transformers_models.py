"""Whole models with `experts_implementation="safe_ragged"`, against transformers' eager experts."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, CompileConfig

from safe_ragged.transformers import register
from safe_ragged.transformers.experts import OPTIONS
from tests.support.manual import run_examples
from tests.support.models import FAMILIES, OperatorLog, assert_same, output_and_gradients, small_model, token_ids

FUSED = ["mixtral", "qwen3_moe", "gpt_oss", "granitemoe", "deepseek_v3", "nemotron_h", "openai_privacy_filter"]

register()


def switched(family, device, **settings):
    """The model with our experts, some tokens, and what the eager experts made of them."""
    model, ids = small_model(family, **settings).to(device), token_ids().to(device)
    expected = output_and_gradients(model, ids)
    assert all(gradient.any() for name, gradient in expected.items() if ".experts." in name)
    model.set_experts_implementation("safe_ragged")
    return model, ids, expected


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, device):
    model, ids, expected = switched(family, device)
    assert_same(output_and_gradients(model, ids), expected)
    with torch.no_grad():
        assert_same({"output": model(ids, use_cache=False)[0]}, {"output": expected["output"]})


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_in_one_graph(family, device):
    model, ids, expected = switched(family, device)
    backend = "inductor" if device == "cuda" or family == "granitemoe" else "aot_eager"
    assert_same(output_and_gradients(model, ids, torch.compile(model, fullgraph=True, backend=backend)), expected)


def test_batch_invariance_follows_register_in_a_compiled_model(monkeypatch):
    monkeypatch.setitem(OPTIONS, "batch_invariant", False)
    model = small_model("mixtral")
    model.set_experts_implementation("safe_ragged")
    experts = torch.compile(model.model.layers[0].mlp.experts, fullgraph=True, backend="eager")
    inputs = torch.randn(40, model.config.hidden_size), torch.randint(4, (40, 2)), torch.rand(40, 2)
    experts(*inputs)
    register(batch_invariant=True)
    register()
    alone = [experts(*(tensor[i : i + 1].clone() for tensor in inputs)) for i in range(8)]
    assert torch.equal(experts(*inputs)[:8], torch.cat(alone))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_operators_get_the_models_own_weights(family):
    model, ids, _ = switched(family, "cpu")
    with OperatorLog() as log:
        model(ids, use_cache=False)
    if family in FUSED:
        assert list(log.calls) == ["experts"]
        given = log.calls["experts"][0][2:4]
    else:
        given = [arguments[1] for arguments in log.calls["ragged_matmul"]]
    own = [p for name, p in model.named_parameters() if ".experts." in name and name.endswith("_proj")]
    assert [w.data_ptr() for w in given] == [p.data_ptr() for p in own]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_one_graph_serves_every_length(family):
    model, _, _ = switched(family, "cpu")
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    with torch.no_grad():
        for length in (5, 7, 40):
            ids = token_ids(3, length)
            assert_same(compiled(ids, use_cache=False), model(ids, use_cache=False))
            if length == 5:
                first = counter.frame_count
    assert counter.frame_count == first


def test_export():
    model, ids, expected = switched("mixtral", "cpu")
    program = torch.export.export(model.eval(), (ids,), {"use_cache": False})
    assert torch.ops.safe_ragged.experts.default in [node.target for node in program.graph.nodes]
    assert_same({"output": program.module()(ids, use_cache=False).logits}, {"output": expected["output"]})


def test_gradient_checkpointing(device):
    model, ids, expected = switched("gpt_oss", device)
    model.gradient_checkpointing_enable()
    assert_same(output_and_gradients(model.train(), ids), expected)


def test_a_checkpoint_is_the_same_file_and_loads_with_the_option(tmp_path):
    model, ids = small_model("mixtral"), token_ids()
    expected = output_and_gradients(model, ids)
    model.save_pretrained(tmp_path / "eager")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "eager", experts_implementation="safe_ragged")
    with OperatorLog() as log:
        assert_same(output_and_gradients(loaded, ids), expected)
    assert list(log.calls) == ["experts", "experts_backward"]
    loaded.save_pretrained(tmp_path / "ours")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("eager", "ours")}) == 1
    assert "safe_ragged" not in (tmp_path / "ours" / "config.json").read_text()


def assert_cuda_graphs_ran():
    from torch._inductor.cudagraph_trees import get_manager

    assert counters["inductor"]["cudagraph_skips"] == 0
    assert list(get_manager(torch.cuda.current_device(), create_if_none_exists=False).get_roots())


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_generate_with_a_static_cache_in_one_graph(family, device):
    """On a GPU the decode steps are replays of a CUDA graph."""
    model = small_model(family).to(device).eval()
    options = {"do_sample": False, "min_new_tokens": 8, "max_new_tokens": 8}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    prompts = [token_ids(seed=seed).to(device) for seed in (0, 1)]
    expected = [model.generate(ids, **options) for ids in prompts]

    model.set_experts_implementation("safe_ragged")
    if device == "cuda":
        config = CompileConfig(fullgraph=True, mode="reduce-overhead")
    else:
        config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    counters.clear()
    for ids, eager in zip(prompts, expected, strict=True):
        got = model.generate(ids, cache_implementation="static", compile_config=config, **options)
        assert torch.equal(got.sequences, eager.sequences)
        assert_same(dict(enumerate(got.logits)), dict(enumerate(eager.logits)))
    assert counters["stats"]["unique_graphs"] == 1
    if device == "cuda":
        assert_cuda_graphs_ran()


@pytest.mark.gpu
def test_the_manual_decodes_with_cuda_graphs(tmp_path):
    counters.clear()
    assert run_examples("docs/transformers.md", tmp_path, "", "gpu").generated.shape == (2, 20)
    assert_cuda_graphs_ran()


@pytest.mark.slow
def test_a_trained_model_writes_the_same_text(tmp_path):
    example = run_examples("docs/transformers.md", tmp_path, "download")
    model, inputs, ours = example.model, example.inputs, example.tokens
    assert (model.dtype, model.device.type) == (torch.float32, "cpu")
    with OperatorLog() as log, torch.no_grad():
        model(**inputs)
    assert len(log.calls["experts"]) == model.config.num_hidden_layers
    model.set_experts_implementation("eager")
    assert torch.equal(ours, model.generate(**inputs, max_new_tokens=40, do_sample=False))
    assert "Paris" in example.tokenizer.decode(ours[0])
