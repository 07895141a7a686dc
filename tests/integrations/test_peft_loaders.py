"""A model with our experts takes an adapter through every loader, as it is loaded. Nothing here calls `patch`."""

import os
import subprocess
import sys

import pytest
import torch

peft = pytest.importorskip("peft", minversion="0.22")

from peft.tuners import lora  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers import AutoModelForCausalLM, FineGrainedFP8Config  # noqa: E402

from safe_ragged.transformers import register  # noqa: E402
from tests.support import checkpoints  # noqa: E402
from tests.support.adapters import (  # noqa: E402
    MATRICES,
    adapted,
    logits,
    lora_config,
    packed_and_dense,
    with_tokenizer,
    without_rounding,
)
from tests.support.manual import ROOT  # noqa: E402
from tests.support.models import assert_same, small_model  # noqa: E402

register()

OURS = {"experts_implementation": "safe_ragged", "dtype": torch.float32}


def set_from_file(model, adapter):
    peft.set_peft_model_state_dict(model, load_file(adapter / "adapter_model.safetensors"))
    return model


def loaded_in_every_way(base, adapter):
    def config():
        return peft.LoraConfig.from_pretrained(adapter)

    def after(method, *arguments, **options):
        getattr(model := base(), method)(*arguments, **options)
        return model

    yield peft.PeftModel.from_pretrained(base(), adapter)
    yield peft.PeftModel.from_pretrained(base(), adapter, adapter_name="other", low_cpu_mem_usage=True)
    yield peft.AutoPeftModelForCausalLM.from_pretrained(adapter, **OURS)
    yield AutoModelForCausalLM.from_pretrained(adapter, **OURS)
    yield after("load_adapter", str(adapter), "other")
    yield after(
        "load_adapter", peft_config=config(), adapter_state_dict=load_file(adapter / "adapter_model.safetensors")
    )
    yield set_from_file(after("add_adapter", config()), adapter)
    yield set_from_file(peft.inject_adapter_in_model(config(), base()), adapter)
    yield set_from_file(peft.get_peft_model(base(), config()), adapter)


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "int4"])
def test_every_loader_gives_the_tuned_model(format, tmp_path):
    packed, dense = packed_and_dense(format, tmp_path / "base")
    plain = adapted(dense(), modules=["q_proj"], task_type="CAUSAL_LM")
    plain.peft_config["default"].base_model_name_or_path = packed().name_or_path
    plain.save_pretrained(tmp_path / "adapter")
    expected = logits(plain)
    with plain.disable_adapter():
        assert (logits(plain)["output"] - expected["output"]).norm() > 0.1 * expected["output"].norm()
    for model in loaded_in_every_way(packed, tmp_path / "adapter"):
        assert_same(logits(without_rounding(model)), expected)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_all_linear_reaches_the_experts_and_is_saved_by_transformers(format, tmp_path):
    packed, dense = packed_and_dense(format, tmp_path / "base")
    model = packed()
    model.add_adapter(peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    assert sum(".experts." in name and p.requires_grad for name, p in model.named_parameters()) == 4
    model.save_pretrained(tmp_path / "adapter")
    assert_same(logits(model), logits(peft.PeftModel.from_pretrained(dense(), tmp_path / "adapter")))


def test_what_an_adapter_saves_beside_its_factors_is_loaded(tmp_path):
    options = {"modules_to_save": ["lm_head"], "trainable_token_indices": [3, 4], "bias": "all"}
    plain = adapted("gpt_oss", modules=["q_proj"], **options)
    for parameter in plain.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    plain.save_pretrained(tmp_path, save_embedding_layers=True)
    model = small_model("gpt_oss")
    model.set_experts_implementation("safe_ragged")
    assert_same(logits(peft.PeftModel.from_pretrained(model, tmp_path)), logits(plain))


def test_a_model_that_names_other_experts_is_left_to_peft():
    model = adapted("qwen3_moe")
    assert {type(module) for module in model.modules() if isinstance(module, lora.LoraLayer)} == {lora.ParamWrapper}
    assert peft.set_peft_model_state_dict(model, {"stray.lora_A.weight": torch.ones(1)}).unexpected_keys


def test_other_kinds_of_adapter_on_packed_layers_are_right_or_refused(tmp_path):
    packed, dense = packed_and_dense("fp8", tmp_path)
    model = packed()
    expected = logits(model)
    for config, message in [
        (lora_config(["q_proj.weight"]), r"target_parameters: expected .* got .*q_proj\.weight, which is packed"),
        (peft.HRAConfig(target_modules=["q_proj"]), r"peft_config: expected LoRA or IA3 for .*q_proj, which is packed"),
    ]:
        with pytest.raises(ValueError, match=message):
            peft.get_peft_model(model, config)
        assert_same(logits(model), expected)

    def with_ia3(model):
        torch.manual_seed(0)
        config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False)
        return peft.get_peft_model(model, config)

    assert_same(logits(model := with_ia3(packed())), logits(with_ia3(dense())))
    with pytest.raises(ValueError, match="expected dense matrices to merge an adapter into"):
        model.merge_and_unload()


def test_peft_is_imported_only_by_its_users_and_may_come_last(tmp_path):
    adapted(small_model("gpt_oss", hidden_size=64, intermediate_size=96)).save_pretrained(tmp_path / "adapter")
    code = """
import sys, transformers, safe_ragged.transformers
safe_ragged.transformers.register()
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], experts_implementation="safe_ragged")
print("peft" in sys.modules)
model.load_adapter(sys.argv[2])
print(type(model.model.layers[0].mlp.experts).__module__)
"""
    command = [sys.executable, "-c", code, checkpoints.mxfp4(tmp_path / "base"), tmp_path / "adapter"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ, capture_output=True, text=True, check=False)
    assert result.stdout.split() == ["False", "safe_ragged.peft.wrapper"], result.stderr


def test_without_a_recent_peft_only_packed_models_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safe_ragged.peft.hooks", None)
    with pytest.raises(ImportError):
        adapted(checkpoints.load(checkpoints.mxfp4(tmp_path)))
    model = small_model("qwen3_moe")
    model.set_experts_implementation("safe_ragged")
    assert_same(logits(adapted(model)), logits(adapted("qwen3_moe")))


@pytest.fixture(autouse=True)
def _no_usage_statistics(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def sft_trainer(path, folder, peft_config, **loading):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    options = {"max_steps": 2, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    arguments = trl.SFTConfig(folder, model_init_kwargs={"experts_implementation": "safe_ragged"} | loading, **options)
    texts = datasets.Dataset.from_dict({"text": ["w3 w4 w5 w6 w7", "w9 w8 w7"]})
    return trl.SFTTrainer(str(with_tokenizer(path)), arguments, train_dataset=texts, peft_config=peft_config)


def is_packed(model):
    return any(".experts." in name and p.element_size() == 1 for name, p in model.named_parameters())


@pytest.mark.parametrize("write", [checkpoints.mxfp4, checkpoints.fp8])
def test_trl_trains_the_adapters_of_experts_that_stay_packed(write, tmp_path):
    config = lora_config(MATRICES, ["q_proj"], init_lora_weights=True, task_type="CAUSAL_LM")
    trainer = sft_trainer(write(tmp_path / "base"), tmp_path, config)
    trainer.train()
    trained = [name for name, p in trainer.model.named_parameters() if "lora_B" in name and p.any()]
    assert len(trained) == 3 and is_packed(trainer.model)


def test_trl_dequantises_for_training_without_an_adapter_or_when_its_user_asks(tmp_path):
    path, asked = checkpoints.fp8(tmp_path / "base"), FineGrainedFP8Config(dequantize=True)
    assert not is_packed(sft_trainer(path, tmp_path, None).model)
    assert not is_packed(sft_trainer(path, tmp_path, lora_config(), quantization_config=asked).model)


def test_a_trainer_that_merges_for_vllm_gets_dense_matrices_or_a_refusal(tmp_path, monkeypatch):
    """The trainers that have this option need a server, so it is lent to one that does not."""
    monkeypatch.setattr(pytest.importorskip("trl").SFTConfig, "use_vllm", True, raising=False)
    assert not is_packed(sft_trainer(checkpoints.fp8(tmp_path / "fp8"), tmp_path, lora_config()).model)
    with pytest.raises(ValueError, match=r"use_vllm: expected dense matrices, .*experts, which is packed"):
        sft_trainer(checkpoints.int4(tmp_path)[0], tmp_path, lora_config())
