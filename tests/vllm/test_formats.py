"""Each format in a real engine gives the model that it stands for, before and after a reload, in its own memory."""

import copy
import dataclasses

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytest.importorskip("transformers", minversion="5.17")

from safetensors.torch import load_file

from tests.support.vllm_checkpoints import CASES
from tests.support.vllm_engine import assert_near, engine, experts_of, generate, our_log

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("plugins")]


def memory_of(layer):
    """Its parameters' sizes in bytes, by address."""
    return {it.untyped_storage().data_ptr(): it.untyped_storage().nbytes() for it in layer.parameters()}


def makes_biases(layer):
    """Whether its method would, for a model that has some."""
    method, other, moe = copy.copy(layer.quant_method), torch.nn.Module(), layer.moe_config
    method.moe = other.moe_config = dataclasses.replace(moe, has_bias=True)
    sizes = {"hidden_size": moe.hidden_dim, "intermediate_size_per_partition": moe.intermediate_size_per_partition}
    vars(other).update(sizes)
    sizes |= {"num_experts": 1, "global_num_experts": 1}
    method.create_weights(layer=other, params_dtype=torch.bfloat16, weight_loader=layer.weight_loader, **sizes)
    return hasattr(other, "w13_bias") and hasattr(other, "w2_bias")


def scramble(layer):
    for parameter in layer.parameters():
        parameter.data.view(-1).copy_(parameter.data.flatten().roll(1 + parameter.numel() // 3))


def assert_reloads(llm, model, tolerance):
    """To the same bits, and at the same addresses, which a CUDA graph would hold."""
    layer, before = experts_of(llm), generate(llm, 0, 1) + generate(llm, 2)
    assert_near(before, model, tolerance)
    memory = memory_of(layer)
    scramble(layer)
    with pytest.raises(AssertionError):
        assert_near(generate(llm, 0, 1), model, tolerance)
    llm.collective_rpc("reload_weights")
    after = generate(llm, 0, 1) + generate(llm, 2)
    assert memory_of(layer) == memory
    assert all(torch.equal(new.logprobs, old.logprobs) for new, old in zip(after, before, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_a_format(name, tmp_path):
    write, method, tolerance = CASES[name]
    model = write(tmp_path)
    with our_log() as log, engine(tmp_path) as llm:
        layer = experts_of(llm)
        assert type(layer.quant_method).__name__ == method
        assert makes_biases(layer) == layer.quant_method.storage.has_biases
        matrices = [names.matrices_in(layer) for names in (layer.quant_method.up, layer.quant_method.down)]
        assert {tensor.untyped_storage().data_ptr() for tensor in tree_leaves(matrices)} <= memory_of(layer).keys()
        in_file = sum(w.nbytes for key, w in load_file(tmp_path / "model.safetensors").items() if ".experts." in key)
        assert sum(memory_of(layer).values()) < 1.4 * in_file  # gpt-oss's inner width is padded by a third
        assert_reloads(llm, model, tolerance)
    assert log == ["safe_ragged runs 1 of 1 MoE layers"]


@pytest.mark.parametrize(
    "name", ["dense", "nvfp4", "nvfp4 of ModelOpt", "fp8 by tensor", "mxfp4, gpt-oss", "awq", "gptq"]
)
def test_a_reload_layer_by_layer(name, tmp_path, monkeypatch):
    """vLLM's other way: it loads and processes stand-ins for the parameters, and copies them back."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    write, _, tolerance = CASES[name]
    model = write(tmp_path)
    with engine(tmp_path) as llm:
        assert not hasattr(next(experts_of(llm).parameters()), "_ckpt")
        assert_reloads(llm, model, tolerance)


@pytest.mark.parametrize("name", ["dense", "gptq", "nvfp4"])
def test_a_trainer_starts_without_weights_and_sends_them_later(name, tmp_path):
    write, _, tolerance = CASES[name]
    model = write(tmp_path)
    with engine(tmp_path, load_format="dummy") as llm:
        weights = load_file(tmp_path / "model.safetensors")
        weights = {key: w for key, w in weights.items() if not key.endswith("proj.bias")}
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights.items())})
        assert_near(generate(llm, 0, 1), model, tolerance)


@pytest.mark.parametrize("name", ["dense", "int4", "mxfp4"])
def test_float16(name, tmp_path):
    model = CASES[name][0](tmp_path)
    with our_log() as log, engine(tmp_path, dtype="float16") as llm:
        assert_near(generate(llm, 0, 1), model, 0.005)
    assert log == ["safe_ragged runs 1 of 1 MoE layers"]
