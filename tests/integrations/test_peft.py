"""Patched adapters on dense experts, against PEFT's own path on transformers' eager experts."""

import copy
import pickle
import runpy
import warnings

import pytest
import torch

peft = pytest.importorskip("peft", minversion="0.22")

from accelerate.hooks import ModelHook, add_hook_to_module  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from safe_ragged.peft import patch, unpatch  # noqa: E402
from tests.support.adapters import MATRICES, adapted, logits, lora_config  # noqa: E402
from tests.support.manual import ROOT  # noqa: E402
from tests.support.models import OperatorLog, assert_same, output_and_gradients, small_model, token_ids  # noqa: E402

both_layouts = pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])


def results(model, forward=None):
    return output_and_gradients(model, token_ids().to(model.device), forward)


def is_unmerged(model):
    """Whether our operators get the experts' own memory, and not a sum that PEFT made."""
    with OperatorLog() as log:
        logits(model)
    arguments = [argument for calls in log.calls.values() for call in calls for argument in call]
    given = {argument.data_ptr() for argument in arguments if isinstance(argument, torch.Tensor)}
    own = {p.data_ptr() for name, p in model.named_parameters() if name.endswith(("up_proj", "down_proj"))}
    return bool(own) and own <= given


@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("qwen3_moe", MATRICES, {"modules": ["q_proj"]}),
        ("gpt_oss", MATRICES, {"modules": ["q_proj"]}),
        ("qwen3_moe", MATRICES[:1], {"r": 1}),
        ("gpt_oss", MATRICES[1:], {"use_rslora": True}),
        ("granitemoe", MATRICES, {"rank_pattern": {"down_proj": 5}, "alpha_pattern": {"gate_up_proj": 1}}),
        ("nemotron_h", ["experts.up_proj", "experts.down_proj"], {}),
        ("muse_spark", MATRICES, {}),
    ],
)
def test_logits_and_gradients_are_those_of_peft(device, family, targets, options):
    model = adapted(family, targets, **options).to(device)
    expected = results(model)
    assert sum(".experts." in name and bool(g.any()) for name, g in expected.items()) == 2 * len(targets)
    assert_same(results(patch(model)), expected)
    assert_same(logits(model), {"output": expected["output"]})
    assert is_unmerged(model)


@pytest.mark.parametrize("autocast_adapter_dtype", [True, False])
def test_bfloat16_experts_with_either_dtype_of_factors(device, autocast_adapter_dtype):
    """On one layer, whose routing no rounding can change."""
    model = small_model("qwen3_moe").to(device, torch.bfloat16)
    model = peft.get_peft_model(model, lora_config(), autocast_adapter_dtype=autocast_adapter_dtype)
    x, weights = (torch.rand(16, width, device=device).bfloat16() for width in (32, 2))
    ids = torch.rand(16, 8, device=device).topk(2).indices

    def run(model, dtype):
        experts = model.get_base_model().model.layers[0].mlp.experts
        out, factors = experts(x.to(dtype), ids, weights.to(dtype)), [p for p in model.parameters() if p.requires_grad]
        return out, *torch.autograd.grad(out, factors, x.to(dtype))

    exact, theirs = run(copy.deepcopy(model).double(), torch.float64), run(model, torch.bfloat16)
    for got, their, right in zip(run(patch(model), torch.bfloat16), theirs, exact, strict=True):
        assert got.dtype == their.dtype and (got - right).norm() <= 2 * (their - right).norm()


def tiny_experts(n_experts, targets, rank, **values):
    """Patched experts of width 1 in and out, with a scale of 1. All but `values` is zero."""
    settings = {"hidden_size": 1, "head_dim": 2, "moe_intermediate_size": 1, "num_experts": n_experts}
    model = patch(adapted(small_model("qwen3_moe", **settings), targets, r=rank, lora_alpha=rank))
    experts = model.get_base_model().model.layers[0].mlp.experts.requires_grad_(False)
    for name, parameter in experts.named_parameters():
        value = next((value for key, value in values.items() if key in name), [0] * parameter.numel())
        parameter.copy_(torch.tensor(value).view(parameter.shape))
    return lambda ids: experts(torch.ones(len(ids), 1), torch.tensor(ids)[:, None], torch.ones(len(ids), 1)).flatten()


def test_the_flat_factors_order_experts_and_ranks_differently():
    """SwiGLU gives 32 / 32 here, so the output is the delta."""
    experts = tiny_experts(2, MATRICES[1:], 2, gate_up=[32, 1 / 32] * 2, lora_A=[1, 2, 3, 4], lora_B=[1, 10, 100, 1000])
    assert experts([0, 1]).tolist() == [201, 4030]


def test_the_gate_and_the_linear_half_each_get_their_own_delta():
    experts = tiny_experts(1, MATRICES[:1], 2, down_proj=[1], lora_A=[1, 3], lora_B=[1, 0, 0, 1])
    assert experts([0]).item() == pytest.approx(2.1932, abs=1e-4)


@both_layouts
def test_files_are_the_same_and_load_in_both_directions(family, tmp_path):
    model = adapted(family)
    expected = logits(model)
    model.save_pretrained(tmp_path / "theirs")
    ours = peft.PeftModel.from_pretrained(patch(small_model(family)), tmp_path / "theirs")
    assert_same(logits(ours), expected)
    assert is_unmerged(ours)
    ours.save_pretrained(tmp_path / "ours")
    files = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    plain = peft.PeftModel.from_pretrained(small_model(family), tmp_path / "ours")
    assert torch.equal(logits(plain)["output"], expected["output"]) and not is_unmerged(plain)


def test_the_adapter_methods_of_transformers(tmp_path):
    model = adapted("gpt_oss")
    model.save_pretrained(tmp_path)
    ours = patch(small_model("gpt_oss"))
    ours.load_adapter(str(tmp_path))
    assert_same(logits(ours), logits(model))
    assert is_unmerged(ours)


@both_layouts
def test_disabling_switching_and_merging(family):
    def story(model):
        yield results(model)
        with model.disable_adapter():
            yield logits(model)
        torch.manual_seed(1)
        model.add_adapter("other", lora_config(r=2, lora_alpha=7))
        model.add_adapter("attention", lora_config([], ["q_proj"]))
        for active in ("other", "attention", ["default", "other"]):
            model.base_model.set_adapter(active)
            yield results(model)
        model.set_adapter("default")
        model.merge_adapter()
        yield logits(model)
        with model.disable_adapter():  # this unmerges
            yield logits(model)
        model.delete_adapter("other")
        yield results(model)
        yield logits(model.merge_and_unload())

    ours = patch(adapted(family))
    got = [(outcome, is_unmerged(ours)) for outcome in story(ours)]
    for (outcome, unmerged), expected in zip(got, story(adapted(family)), strict=True):
        assert_same(outcome, expected)
        assert unmerged
    assert len({round(outcome["output"].sum().item(), 3) for outcome, _ in got}) == 5


def test_unpatch_restores_the_classes_the_implementation_and_the_bits():
    model = adapted(small_model("qwen3_moe", num_hidden_layers=2))
    classes, expected = [type(module) for module in model.modules()], results(model)
    assert is_unmerged(pickle.loads(pickle.dumps(patch(patch(model)))))
    unpatch(unpatch(model))
    assert [type(module) for module in model.modules()] == classes and model.config._experts_implementation == "eager"
    torch.testing.assert_close(results(model), expected, rtol=0, atol=0)
    model.add_adapter("later", lora_config())
    assert not any(type(module).__module__.startswith("safe_ragged") for module in model.modules())


@pytest.mark.parametrize(
    ("target", "name"),
    [("router.weight", "GptOssTopKRouter.weight"), ("down_proj_bias", "GptOssExperts.down_proj_bias")],
)
def test_other_parameters_keep_pefts_path_and_say_so(target, name):
    model = adapted("gpt_oss", [*MATRICES, target])
    expected = results(model)
    with pytest.warns(RuntimeWarning, match=f"PEFT still merges the adapter of {name} on each call") as caught:
        patch(model)
    assert len(caught) == 1 and is_unmerged(model)
    assert_same(results(model), expected)


def test_a_hooked_wrapper_keeps_pefts_path_and_says_so():
    model = adapted("qwen3_moe")
    expected = results(model)
    add_hook_to_module(model.get_base_model().model.layers[0].mlp.experts, ModelHook())
    with pytest.warns(RuntimeWarning, match=r"adapter of Qwen3MoeExperts\.down_proj .* forward has been replaced"):
        patch(model)
    assert_same(results(model), expected)


def test_another_experts_implementation_keeps_pefts_path_and_says_so():
    model = adapted("qwen3_moe")
    expected = results(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        results(patch(model))
    model.set_experts_implementation("eager")
    with pytest.warns(RuntimeWarning, match='PEFT merges the adapters on each call, since .* is "eager"'):
        assert_same(results(model), expected)


def test_what_cannot_be_patched_or_run():
    with pytest.raises(TypeError, match=r"model: expected a torch\.nn\.Module, got str"):
        patch("a model's name")
    with pytest.warns(RuntimeWarning, match="Linear has no experts"):
        patch(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="does not support mixed adapter batches"):
        patch(adapted("qwen3_moe")).eval()(token_ids(), adapter_names=["default", "__base__"])


@both_layouts
def test_one_graph(family, device):
    model = adapted(family, modules=["q_proj"], task_type="CAUSAL_LM").to(device)
    expected = results(model)
    compiled = torch.compile(patch(model), fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_same(results(model, compiled), expected)


def test_a_compiled_model_follows_the_adapters_state():
    model = patch(adapted("qwen3_moe"))
    model.add_adapter("other", lora_config(r=2))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(logits(compiled), logits(model))
    model.set_adapter("other")
    assert_same(logits(compiled), logits(model))
    with model.disable_adapter():
        assert_same(logits(compiled), logits(model))


@pytest.mark.parametrize(("family", "use_reentrant"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_gradient_checkpointing(device, family, use_reentrant):
    model = adapted(family).to(device).train()
    expected = results(model)
    patch(model).gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    calls = []
    model.get_base_model().model.layers[0].mlp.experts.register_forward_pre_hook(lambda *_: calls.append(None))
    assert_same(results(model), expected)
    assert len(calls) == 2


def trainer_losses(example, load, text, folder, steps):
    """Those of the example's training with the patch, and without."""
    losses = []
    for prepare in (patch, lambda model: model):
        torch.manual_seed(0)
        model = example["add_adapter"](prepare(load()), rank=8)
        assert is_unmerged(model) == (prepare is patch)
        losses.append(example["train"](model, text, folder, steps, batch=2, length=32, learning_rate=1e-3))
    print(f"\npatched: {losses[0]}\nplain:   {losses[1]}")
    return losses


@pytest.fixture
def example():
    return runpy.run_path(str(ROOT / "examples" / "finetune" / "lora.py"))


def test_the_trainer_follows_the_losses_of_peft(example, tmp_path):
    ours, theirs = trainer_losses(example, lambda: small_model("granitemoe"), token_ids(1, 64)[0], tmp_path, 4)
    assert ours == pytest.approx(theirs, rel=1e-4) and len(ours) == 4 and ours[-1] < ours[0]


@pytest.mark.slow
def test_the_trainer_follows_the_losses_of_peft_on_granite(example, tmp_path):
    """Every step has the same two sequences, so the loss must fall."""
    name = example["MODEL"]
    text = AutoTokenizer.from_pretrained(name)(example["topics"]["specialnames"], return_tensors="pt").input_ids[0, :64]

    def load():
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="grouped_mm")

    ours, theirs = trainer_losses(example, load, text, tmp_path, 4)
    assert ours == pytest.approx(theirs, rel=1e-3) and ours[-1] < 0.8 * ours[0]
