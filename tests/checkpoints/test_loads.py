"""A packed model through the other options of `from_pretrained`, and through what people do with it afterwards."""

import json

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

from safetensors.torch import load_file  # noqa: E402
from transformers import conversion_mapping  # noqa: E402
from transformers.core_model_loading import Concatenate, Interleave, Transpose, WeightConverter  # noqa: E402

from safe_ragged import quantize  # noqa: E402
from safe_ragged.transformers import QuantizeExperts, register  # noqa: E402
from safe_ragged.transformers.packed import is_packed, packed_weights  # noqa: E402
from tests.support import published as p  # noqa: E402
from tests.support.checkpoints import load  # noqa: E402
from tests.support.models import assert_same, output_and_gradients, small_model, token_ids  # noqa: E402

register()

# Floats of every width, a repacked matrix and an expanded one.
MIXED = {"experts.*down_proj": p.nvfp4(), "experts.*proj|gate$": p.fp8((16, 32)), p.LINEAR: p.packed_int(8)}
IDS = token_ids()


def assert_same_logits(model, dense):
    assert_same({"logits": model(IDS).logits.detach()}, {"logits": dense(IDS).logits.detach()})


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixed")
    return path, p.write(path, MIXED, num_hidden_layers=2)


def test_shards_a_pickle_a_state_dict_and_other_names(mixed, tmp_path):
    path, dense = mixed
    model, tensors = load(path), load_file(path / "model.safetensors")
    model.save_pretrained(tmp_path / "shards", max_shard_size=20_000)
    model.save_pretrained(tmp_path / "own_names", save_original_format=False)
    model.config.save_pretrained(tmp_path / "pickle")
    torch.save(tensors, tmp_path / "pickle" / "pytorch_model.bin")
    for name in ("shards", "own_names", "pickle"):
        assert_same_logits(load(tmp_path / name), dense)
    options = {"config": model.config, "key_mapping": {r"\.blocks\.": ".layers."}}
    tensors = {key.replace(".layers.", ".blocks."): tensor for key, tensor in tensors.items()}
    assert_same_logits(type(model).from_pretrained(None, state_dict=tensors, **options), dense)


def test_a_model_may_leave_out_layers_and_take_a_new_head(mixed):
    options = {"num_hidden_layers": 1, "experts_implementation": "safe_ragged"}
    for kind in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        assert is_packed(kind.from_pretrained(mixed[0], **options).base_model.layers[0].mlp.experts)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_a_layer_on_disk(tmp_path):
    """Mixtral's router, which is expanded, has another name in the file."""
    path = tmp_path / "mixtral"
    dense = p.write(path, MIXED, "mixtral", renamed=True, num_hidden_layers=2)
    device_map = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"], "cpu")
    model = load(path, device_map | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offloaded")
    assert model.model.layers[1].mlp.experts.down_proj_packed.is_meta
    assert_same_logits(model, dense)
    model.save_pretrained(tmp_path)
    p.assert_same_files(tmp_path, path)


def test_gradients_and_one_graph(mixed):
    model = load(mixed[0], attn_implementation="eager")
    got = output_and_gradients(model, IDS, torch.compile(model, fullgraph=True, backend="aot_eager"))
    expected = output_and_gradients(mixed[1], IDS)
    assert len(got) == 1 + sum(parameter.is_floating_point() for parameter in model.parameters())
    assert_same(got, {name: expected[name] for name in got})


def test_a_trained_router_is_saved_as_it_is(mixed, tmp_path):
    model = load(mixed[0])
    model.model.layers[0].mlp.gate.weight.data.neg_()
    model.save_pretrained(tmp_path)
    assert_same_logits(load(tmp_path), model)


def test_load_state_dict_takes_its_own_tensors_and_those_of_the_file(mixed):
    """`Trainer` resumes with the latter."""
    path, dense = mixed
    model = load(path)
    state, file = {key: t.clone() for key, t in model.state_dict().items()}, load_file(path / "model.safetensors")
    for key, parameter in model.named_parameters():
        parameter.data = torch.zeros_like(parameter)
        state.pop(key) if "_attn" in key and "_proj" in key else None
    model.load_state_dict(state | {key: t for key, t in file.items() if "_attn" in key})
    assert_same_logits(model, dense)
    key = "model.layers.0.self_attn.q_proj.weight_scale"
    with pytest.raises(ValueError, match=r"expected scales that torch\.bfloat16 holds exactly"):
        model.load_state_dict(file | {key: file[key].float() * 1.001}, strict=False)


def test_a_packed_layers_weight_can_be_read_but_not_written(mixed):
    layer, expected = (model.model.layers[0].self_attn.q_proj for model in (load(mixed[0]), mixed[1]))
    torch.testing.assert_close(layer.weight @ torch.eye(64), expected.weight)
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    for write in (lambda w: w.data.add_(1), lambda w: setattr(w, "data", w + 1), lambda w: w.__setitem__(0, 1)):
        with pytest.raises(ValueError, match="weight: expected a dense matrix to write to"):
            write(layer.weight)


def test_a_model_that_reads_the_dtype_of_a_packed_layer(tmp_path):
    """It also keeps that layer in float32 beside float16."""
    sizes = {"kv_lora_rank": 32, "q_lora_rank": 32, "index_n_heads": 8, "index_head_dim": 16, "index_topk": 4}
    dense = p.write(tmp_path, {p.LINEAR + "|indexer.w": p.packed_int()}, "deepseek_v32", **sizes)
    model = load(tmp_path)
    assert is_packed(model.model.layers[0].self_attn.indexer.weights_proj)
    assert_same_logits(model, dense)
    halved = load(tmp_path, dtype=torch.float16).state_dict()
    assert all(torch.equal(halved[key], t) for key, t in model.state_dict().items() if not t.is_floating_point())


def test_modelopts_own_config_file_and_the_scales_of_a_cache(tmp_path):
    dense = p.write(tmp_path, p.nvfp4(modelopt=True))
    p.edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    fields = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(fields))
    key = "model.layers.0.self_attn.k_proj.k_scale"
    p.edit_tensors(tmp_path, lambda tensors: tensors.update({key: torch.tensor(0.5)}))
    load(tmp_path).save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "saved/model.safetensors")[key] == 0.5
    assert_same_logits(load(tmp_path / "saved"), dense)


def test_modelopts_own_config_file_in_a_subfolder_of_a_repository_in_the_cache(tmp_path):
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    dense = p.write(folder := repository / "snapshots" / commit / "packed", p.nvfp4(modelopt=True))
    p.edit_config(folder, lambda config: config.pop("quantization_config"))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    options = {"cache_dir": tmp_path, "revision": commit, "subfolder": "packed", "local_files_only": True}
    assert_same_logits(
        type(dense).from_pretrained("owner/name", experts_implementation="safe_ragged", **options), dense
    )


def test_save_pretrained_writes_the_state_dict_that_it_is_given(mixed, tmp_path):
    model, experts = load(mixed[0]), "model.layers.0.mlp.experts"
    state = {key: t.flip(0) if key.startswith((experts, "model.norm")) else t for key, t in model.state_dict().items()}
    model.save_pretrained(tmp_path, state_dict=state)
    torch.testing.assert_close(load(tmp_path).state_dict(), state, rtol=0, atol=0)
    model.save_pretrained(tmp_path, state_dict={"model.norm.weight": state["model.norm.weight"]})
    assert "experts" not in str(list(load_file(tmp_path / "model.safetensors")))
    with pytest.raises(ValueError, match="expected the 3 experts that were loaded, got 2"):
        model.save_pretrained(tmp_path, state_dict={k: t[:2] if experts in k else t for k, t in state.items()})
    del state[f"{experts}.down_proj_scale"]
    with pytest.raises(ValueError, match=f"state_dict: expected all .* got no {experts}.down_proj_scale"):
        model.save_pretrained(tmp_path, state_dict=state)


def test_a_part_of_a_model_is_saved_by_itself(tmp_path):
    dense = p.write(tmp_path, p.nvfp4(), "mixtral")
    load(tmp_path).model.save_pretrained(tmp_path / "part")
    part = transformers.AutoModel.from_pretrained(tmp_path / "part", experts_implementation="safe_ragged")
    assert_same({"out": part(IDS)[0]}, {"out": dense.model(IDS)[0]})


def test_dequantize_follows_a_cast(mixed):
    assert {parameter.dtype for parameter in load(mixed[0]).bfloat16().dequantize().parameters()} == {torch.bfloat16}


def test_an_embedding_that_stays_in_fp8(tmp_path):
    config, key = {"quant_method": "fp8", "modules_to_convert": ["embed_tokens"]}, "model.embed_tokens.weight_scale"
    dense = p.write(tmp_path, {"embed_tokens": p.fp8((0, 0), config=config)})
    p.edit_tensors(tmp_path, lambda tensors: tensors.update({key: tensors[key][None]}))
    model = load(tmp_path)
    assert model.model.embed_tokens.weight.dtype == torch.float8_e4m3fn
    assert_same_logits(model, dense)
    model.dequantize().save_pretrained(tmp_path / "dense")
    assert_same_logits(load(tmp_path / "dense", experts="eager"), dense)


def test_layers_that_were_moved_are_saved_under_their_new_numbers(mixed, tmp_path):
    model = load(mixed[0])
    model.model.layers = torch.nn.ModuleList(reversed(model.model.layers))
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(IDS, use_cache=False).logits, model(IDS, use_cache=False).logits)


UP = "model.layers.0.mlp.experts.gate_up_proj"
# How some families fuse their experts: a conversion of transformers, and the file's tensors from `gate_up_proj`.
FUSED = {
    "as the model": (None, lambda t: {UP: t}),
    "transposed": (Transpose(1, 2, check_dims=True), lambda t: {UP: t.mT}),
    "interleaved": (Interleave(1), lambda t: {f"{UP}s": torch.stack(t.chunk(2, 1), 2).flatten(1, 2)}),
    "halves": (Concatenate(1), lambda t: dict(zip((f"{UP}_gate", f"{UP}_linear"), t.chunk(2, 1), strict=True))),
}


@pytest.mark.parametrize("case", FUSED)
def test_tensors_that_hold_every_expert(case, tmp_path, monkeypatch):
    (operation, stored), block = FUSED[case], (1, 32) if case == "interleaved" else (16, 16)
    dense = p.write(tmp_path, {"experts.*proj$": p.fp8(block)}, moe_intermediate_size=96)
    tensors = load_file(tmp_path / "model.safetensors")
    for ending in ("", "_scale"):
        experts = [
            [f"model.layers.0.mlp.experts.{e}.{n}_proj.weight{ending}" for n in ("gate", "up")] for e in range(3)
        ]
        whole = torch.stack([torch.cat([tensors.pop(key) for key in pair]) for pair in experts])
        tensors |= {key + ending: tensor for key, tensor in stored(whole).items()}
    p.save(tmp_path, tensors)
    own = conversion_mapping.get_checkpoint_conversion_mapping
    names = [key.rpartition(".")[2] for key in stored(whole)]

    def mapping(name):
        is_added = name == "qwen3_moe" and operation is not None
        return [WeightConverter(list(names), "gate_up_proj", [operation]), *own(name)] if is_added else own(name)

    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", mapping)
    model = load(tmp_path)
    assert is_packed(model.model.layers[0].mlp.experts, "gate_up_proj")
    assert_same_logits(model, dense)
    model.save_pretrained(tmp_path / "saved")
    p.assert_same_files(tmp_path / "saved", tmp_path)

    state = dense.state_dict()
    p.save(tmp_path, {key: tensor for key, tensor in state.items() if key != UP} | stored(state[UP]))
    p.edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    experts = load(tmp_path, quantization_config=QuantizeExperts("int8")).model.layers[0].mlp.experts
    assert torch.equal(packed_weights(experts, "gate_up_proj").values, quantize(state[UP].mT, "int8").values)


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_modelopt_keeps_the_experts_of_gpt_oss_fused_and_transposed(algorithm, tmp_path):
    """It gives all experts one last scale."""
    model, tensors = small_model("gpt_oss", hidden_size=64, intermediate_size=32).eval(), {}
    model.save_pretrained(tmp_path)
    for key, w in model.state_dict().items():
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors[key] = w
            continue
        format = p.fp8((0, 0)) if algorithm == "FP8" else p.nvfp4(modelopt=True)
        encoded, weights = format.encode((len(w) * w.shape[2], w.shape[1]))
        w.copy_(weights.unflatten(0, (len(w), -1)).mT)
        for ending, t in encoded.items():
            tensors[key if ending == "weight" else f"{key}_{ending}"] = (
                t.unflatten(0, (len(w), -1)).mT if t.dim() else t
            )
    p.save(tmp_path, tensors)
    fields = {"quant_method": "modelopt", "quant_algo": algorithm, "config_groups": {"0": {"input_activations": None}}}
    p.edit_config(tmp_path, lambda config: config.update(quantization_config=fields))
    packed = load(tmp_path)
    assert is_packed(packed.model.layers[0].mlp.experts, "down_proj")
    assert_same_logits(packed, model)
    packed.save_pretrained(tmp_path / "saved")
    p.assert_same_files(tmp_path / "saved", tmp_path)
