"""Adapter files with factors for each expert's own matrices, against adding each product to its matrix by hand."""

import pytest
import torch

peft = pytest.importorskip("peft", minversion="0.22")

from hypothesis import given, settings  # noqa: E402
from hypothesis import strategies as st  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

from safe_ragged.transformers import register  # noqa: E402
from tests.support.adapters import adapted, logits, packed_and_dense  # noqa: E402
from tests.support.models import assert_same, small_model  # noqa: E402

register()

FILE = "adapter_model.safetensors"
NAMES = {"mixtral": ("block_sparse_moe", "w1", "w3", "w2")}


def write_and_apply(folder, model, *, down=True, ranks=(4, 4, 4), alphas=(8, 8, 8), use_rslora=True, skipped=()):
    """Write an adapter as PEFT did for experts that are linear layers, and add it to the matrices of a dense model."""
    block, *names = NAMES.get(model.config.model_type, ("mlp", "gate_proj", "up_proj", "down_proj"))
    names, tensors = names[: 2 + down], {}
    for i, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        stacks = *experts.gate_up_proj.data.chunk(2, 1), experts.down_proj.data
        for name, stack, rank, alpha in zip(names, stacks, ranks, alphas, strict=False):
            for e, w in enumerate(stack):
                if (i, e) not in skipped:
                    a, b = 0.2 * torch.randn(rank, w.shape[1]), 0.2 * torch.randn(w.shape[0], rank)
                    w += alpha / (rank**0.5 if use_rslora else rank) * b @ a
                    key = f"base_model.model.model.layers.{i}.{block}.experts.{e}.{name}"
                    tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    patterns = {
        "rank_pattern": {name: rank for name, rank in zip(names, ranks, strict=False) if rank != 4},
        "alpha_pattern": {name: alpha for name, alpha in zip(names, alphas, strict=False) if alpha != 8},
    }
    peft.LoraConfig(r=4, lora_alpha=8, target_modules=names, use_rslora=use_rslora, **patterns).save_pretrained(folder)
    save_file(tensors, folder / FILE)
    return model


def ours(family, **settings):
    model = small_model(family, **settings)
    model.set_experts_implementation("safe_ragged")
    return model


def through_peft(model, folder):
    return peft.PeftModel.from_pretrained(model, folder)


def through_transformers(model, folder):
    model.load_adapter(str(folder))
    return model


both_loaders = pytest.mark.parametrize("load", [through_peft, through_transformers])


@both_loaders
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_rslora_of_rank_4_and_alpha_8_has_scale_4(format, load, tmp_path):
    packed, dense = packed_and_dense(format, tmp_path / "base")
    expected = logits(write_and_apply(tmp_path, dense()))
    model = load(packed(), tmp_path)
    assert_same(logits(model), expected)
    assert {module.scaling["default"] for module in model.modules() if hasattr(module, "lora_A")} == {4}


@pytest.mark.filterwarnings("ignore")  # PEFT's, on patterns that match no stacked matrix and on shared experts
@settings(max_examples=20)
@given(
    family=st.sampled_from(["qwen3_moe", "mixtral", "deepseek_v3"]),
    load=st.sampled_from([through_peft, through_transformers]),
    options=st.fixed_dictionaries(
        {
            "down": st.booleans(),
            "ranks": st.tuples(*[st.sampled_from([4, 1, 7])] * 3),
            "alphas": st.tuples(*[st.sampled_from([8, 3, 12])] * 3),
            "use_rslora": st.booleans(),
            "skipped": st.sampled_from([[], [(0, 1), (1, 3)], [(1, e) for e in range(8)]]),
        }
    ),
)
def test_each_matrix_keeps_its_rank_and_scale_also_when_saved_again(tmp_path_factory, family, load, options):
    folder = tmp_path_factory.mktemp("adapter")
    expected = logits(write_and_apply(folder, small_model(family, num_hidden_layers=2), **options))
    model = load(ours(family, num_hidden_layers=2), folder)
    assert_same(logits(model), expected)
    model.save_pretrained(folder / "again")
    for base in (small_model, ours):
        assert_same(logits(through_peft(base(family, num_hidden_layers=2), folder / "again")), expected)


def test_a_stacked_file_keeps_the_scale_that_it_was_trained_with(tmp_path):
    plain = adapted("deepseek_v3", [], ["gate_proj", "up_proj"], use_rslora=True)
    plain.save_pretrained(tmp_path)
    assert_same(logits(through_peft(ours("deepseek_v3"), tmp_path)), logits(plain))


def test_a_swapped_adapter_brings_its_own_scale(tmp_path):
    adapted("qwen3_moe", modules=["q_proj"]).save_pretrained(tmp_path / "old")
    new = adapted("qwen3_moe", modules=["q_proj"], lora_alpha=2, use_rslora=True, alpha_pattern={"down_proj": 7})
    new.save_pretrained(tmp_path / "new")
    model = through_transformers(ours("qwen3_moe"), tmp_path / "old")
    model.load_adapter(str(tmp_path / "new"), "default", hotswap=True)
    assert_same(logits(model), logits(new))


def without(part):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if part not in key}


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()}


@both_loaders
@pytest.mark.parametrize(
    ("stacked", "change", "message"),
    [
        (False, without("3.up_proj.lora_B"), r"experts\.3\.up_proj\.lora_B\.weight: expected in the adapter"),
        (False, renamed("experts.3.", "experts.8."), r"experts\.8\.\w+: expected factors .* one of 8 experts"),
        (False, renamed("down_proj", "fc2"), r"experts\.0\.fc2\.lora_.\.weight: expected a layer of the model"),
        (False, renamed("layers.0", "layers.5"), r"layers\.5\.mlp\.experts.*: expected a layer of the model"),
        (True, renamed("mlp.experts", "mlp.input_linear"), r"input_linear.*: expected a layer of the model"),
        (True, renamed("q_proj", "k_proj"), r"k_proj.*: expected a layer of the model"),
        (True, without("q_proj.lora_A"), r"q_proj\.lora_A.*: expected in the adapter"),
        (True, without("base_layer"), r"experts\.base_layer\.lora_A.*: expected in the adapter"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(load, stacked, change, message, tmp_path):
    if stacked:
        adapted("qwen3_moe", modules=["q_proj"]).save_pretrained(tmp_path)
    else:
        write_and_apply(tmp_path, small_model("qwen3_moe"))
    save_file({key: t.clone() for key, t in change(load_file(tmp_path / FILE)).items()}, tmp_path / FILE)
    with pytest.raises(ValueError, match=message):
        load(ours("qwen3_moe"), tmp_path)
