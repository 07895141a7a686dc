"""Each way to load a `MoE` gives the layer that was saved, or an error."""

import copy
import io

import pytest
import torch

from safe_ragged import MoE, QuantizedWeights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

X = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
FORMATS = {
    "dense": lambda layer: layer,
    "int4": lambda layer: layer.quantize("int4"),
    "zero_points": lambda layer: layer.quantize("int4", zero_points=True),
    "narrow_scales": lambda layer: layer.bfloat16().quantize("int4").float(),
    "fp8": lambda layer: layer.quantize("fp8", block=(32, 32)),
    "other_blocks": lambda layer: layer.quantize("fp8", block=(33, 32)),  # with as many scales
    "mxfp4": lambda layer: layer.quantize("mxfp4"),
}


def make(name):
    layer = MoE(64, 32, 4, 2, bias=True, choice_bias=True)
    layer.choice_bias.normal_(4, 0.01)
    return FORMATS[name](layer)


def unchanged(layer, before):
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def without(state, *keys):
    return {key: value for key, value in state.items() if key not in keys}


def with_older_labels(layer):
    schemes = {f"{name}._extra_state": getattr(layer, name).scheme.encode() for name in ("w_up", "w_down")}
    return layer.state_dict() | {key: torch.tensor(list(text), dtype=torch.uint8) for key, text in schemes.items()}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("present", ["dense", "zero_points", "fp8"])
def test_a_damaged_state_dict_is_refused_and_changes_nothing(present, assign):
    state, layer = make("zero_points").state_dict(), make(present)
    before, parameters = copy.deepcopy(layer.state_dict()), list(layer.parameters())
    damaged = [(key, state | {key: value[:-1]}) for key, value in state.items()]
    damaged += [(key, state | {key: value.to(torch.int8)}) for key, value in state.items() if "_extra" not in key]
    damaged += [(key, without(state, key)) for key in state if key.startswith("w_")]
    damaged += [
        ("w_down", state | {"w_down.scales": state["w_down.scales"].bfloat16()}),
        ("w_down", state | {"w_down._extra_state": make("int4").state_dict()["w_down._extra_state"]}),
        ("w_down", state | {key: value[:3] for key, value in state.items() if "w_down" in key and value.dim() == 3}),
    ]
    for key, bad in damaged:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=key.partition(".")[0]):
            torch.nn.Sequential(layer).load_state_dict({f"0.{k}": v for k, v in bad.items()}, False, assign)
        unchanged(layer, before)
    for bad in without(state, "b_down"), state | {"w_up.other": X}, state | {"w_up": torch.ones(4, 64, 64)}:
        with pytest.raises(RuntimeError, match=r"(Missing|Unexpected) key"):
            layer.load_state_dict(bad, assign=assign)
        unchanged(layer, before)
    assert all(a is b for a, b in zip(layer.parameters(), parameters, strict=True))


def test_a_hook_may_rename_keys_and_a_lax_load_may_lack_some():
    def rename(module, state, *_):
        state["w_up"] = state.pop("up")

    source, layer = make("dense"), make("dense")
    state = without(source.state_dict(), "w_up") | {"up": source.w_up}
    assert tuple(layer.load_state_dict(state, strict=False)) == (["w_up"], ["up"])
    layer.register_load_state_dict_pre_hook(rename)
    layer.load_state_dict(state)
    assert torch.equal(layer(X), source(X))


def test_a_label_is_saved_as_a_plain_tensor():
    state = make("zero_points").state_dict()
    torch.save(state, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {type(value) for value in loaded.values()} == {torch.Tensor}
    torch.testing.assert_close(loaded, state)


def test_distributed_checkpoints(tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    for saved, others in {"zero_points": ["int4"], "int4": ["narrow_scales"], "fp8": ["other_blocks"]}.items():
        source = make(saved)
        dcp.async_save(source.state_dict(), checkpoint_id=tmp_path / saved).result()
        dcp.save(with_older_labels(source), checkpoint_id=tmp_path / f"older_{saved}")
        for folder in saved, f"older_{saved}":
            layer = make(saved)
            dcp.load(state := layer.state_dict(), checkpoint_id=tmp_path / folder)
            assert torch.equal(layer(X), source(X))
            layer.load_state_dict(state)
            assert torch.equal(layer(X), source(X))
        for layer in map(make, others):
            with pytest.raises(dcp.CheckpointException, match="expected a checkpoint in the layer's format"):
                dcp.load(layer.state_dict(), checkpoint_id=tmp_path / saved)


def test_e8m0_scales_are_not_taken_for_floats(tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    source, layer = make("fp8"), make("fp8")
    scales = torch.full_like(source.w_up.scales, 120, dtype=torch.uint8)
    source.w_up = QuantizedWeights.from_fp8(source.w_up.values, scales, block=(32, 32))
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"scales in torch\.uint8"):
        dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer(X), source(X))


def test_a_model_of_ones_own_in_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config, name):
            super().__init__(config)
            self.layer = make(name)
            self.post_init()

        def _init_weights(self, module):
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()

    refused = {
        "dense": ["int4"], "zero_points": ["dense", "int4"], "int4": ["zero_points", "narrow_scales"],
        "fp8": ["dense", "other_blocks"], "mxfp4": ["dense"],
    }  # fmt: skip
    for saved, others in refused.items():
        source = Model(transformers.PretrainedConfig(), saved)
        source.layer.choice_bias.normal_(4, 0.01)
        source.save_pretrained(tmp_path / saved)
        unchanged(Model.from_pretrained(tmp_path / saved, saved).layer, source.layer.state_dict())
        for other in others:
            with pytest.raises(ValueError, match=r"one without .*w_up|in the layer's format"):
                Model.from_pretrained(tmp_path / saved, other)
    narrow = Model.from_pretrained(tmp_path / "mxfp4", "mxfp4", dtype=torch.bfloat16).layer
    assert narrow.b_up.dtype == torch.bfloat16 and torch.equal(narrow.choice_bias, source.layer.choice_bias)


def test_a_layer_that_a_checkpoint_of_transformers_lacks_is_drawn_or_refused(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config, name=None):
            super().__init__(config)
            self.first, self.layer = torch.nn.Linear(2, 2), name and make(name)
            self.post_init()

    class WithItsOwnInitialisation(Model):
        def _init_weights(self, module):
            if isinstance(module, MoE):
                module.w_up.data.fill_(3)

    Model(transformers.PretrainedConfig()).save_pretrained(tmp_path)
    layer = Model.from_pretrained(tmp_path, "dense").layer
    for name, parameter in layer.named_parameters(recurse=False):
        bound = (64 if "up" in name else 32) ** -0.5
        assert parameter.abs().max() <= bound and bound / 2 < parameter.std(), name
    assert not layer.choice_bias.any()
    assert (WithItsOwnInitialisation.from_pretrained(tmp_path, "dense").layer.w_up == 3).all()
    with pytest.raises(ValueError, match=r"checkpoint: expected w_up\.values of a quantised MoE"):
        Model.from_pretrained(tmp_path, "int4")


def test_a_choice_bias_that_accelerate_rounded_is_refused_until_it_is_loaded_again(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    source, layer = make("dense"), make("dense")
    torch.save(source.state_dict(), tmp_path / "layer.bin")
    accelerate.load_checkpoint_in_model(layer, str(tmp_path / "layer.bin"), {"": "cpu"}, dtype=torch.bfloat16)
    for run in layer, torch.compile(layer, backend="eager"), copy.deepcopy(layer).to("cpu", torch.bfloat16):
        with pytest.raises(TypeError, match=r"choice_bias: expected torch\.float32, got torch\.bfloat16"):
            run(X.bfloat16())
    assert copy.deepcopy(layer).float().choice_bias.dtype == torch.float32
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer.choice_bias, source.choice_bias)
    assert torch.equal(layer(X.bfloat16()), source.bfloat16()(X.bfloat16()))


def test_a_choice_bias_that_was_saved_in_16_bits_is_widened():
    state, layer = {key: value.bfloat16() for key, value in make("dense").state_dict().items()}, make("dense")
    layer.to("meta").load_state_dict(state, assign=True)
    torch.testing.assert_close(layer.choice_bias, state["choice_bias"].float(), rtol=0, atol=0)
    assert state["choice_bias"].dtype == layer.w_up.dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["zero_points", "fp8", "mxfp4"])
def test_no_cast_reaches_packed_tensors_or_the_choice_bias(name):
    layer = make(name)
    before = copy.deepcopy(dict(layer.named_buffers()))
    torch.nn.Sequential(layer).half().double().type(torch.bfloat16).to(X).bfloat16()
    torch.testing.assert_close(dict(layer.named_buffers()), before, rtol=0, atol=0)


def test_a_compiled_function_may_assign_the_choice_bias():
    layer = make("dense")
    expected = layer.choice_bias + 1

    @torch.compile(fullgraph=True, backend="eager")
    def move():
        layer.choice_bias += 1

    move()
    assert torch.equal(layer.choice_bias, expected)
