"""The layers, objects and programs that release 9d6fde9 stored load, and give the values that they gave."""

import importlib
import io
import pickle

import pytest
import torch

import safe_ragged
from tests.data.release_9d6fde9 import make
from tests.data.release_9d6fde9.make import FOLDER, LAYERS
from tests.support.released import assert_as_released, load_program

VALUES = torch.load(FOLDER / "values.pt")
needs_four_block_sizes = pytest.mark.skipif(torch.version.hip is not None, reason="ROCm has one more block size")


def assert_same_results(name, module, device):
    assert_as_released(make.results(module, VALUES["x"].to(device)), VALUES[name])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_state_dict_loads_into_a_dense_layer(name, assign, device):
    layer = make.dense_layer(name, device="meta" if assign else device)
    layer.load_state_dict(torch.load(FOLDER / "state_dicts.pt")[name], assign=assign)
    assert_same_results(name, layer.to(device), device)


@pytest.mark.parametrize("name", [name for name in LAYERS if "dense" not in name])
def test_a_state_dict_loads_into_a_layer_of_its_format(name, device):
    """Its tensors are then copied into those that are there."""
    layer = make.packed_layers()[name].to(device)
    for tensor in (*layer.parameters(), *layer.buffers()):
        tensor.data.zero_()
    layer.load_state_dict(torch.load(FOLDER / "state_dicts.pt")[name])
    assert_same_results(name, layer, device)


@pytest.mark.parametrize("name", LAYERS)
def test_a_pickled_layer_loads_and_can_be_saved_again(name, device):
    """It has not passed today's `__init__`, so it lacks every attribute that came later."""
    layer = torch.load(FOLDER / "layers.pt", weights_only=False)[name].to(device)
    assert type(layer) is safe_ragged.MoE
    assert_same_results(name, layer, device)
    torch.save(layer.state_dict(), file := io.BytesIO())
    again = make.dense_layer(name, device=device)
    again.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_results(name, again, device)
    layer.reset_parameters()


@pytest.mark.parametrize("name", VALUES["weights"])
def test_pickled_quantized_weights_load_with_weights_only(name, device):
    w = torch.load(FOLDER / "weights.pt", weights_only=True)[name].to(device)
    assert type(w) is safe_ragged.QuantizedWeights and w.format == {"mxfp8": "fp8"}.get(name, name.split("_")[0])
    assert torch.equal(w.dequantize().cpu(), VALUES["weights"][name]["matrices"])
    product = make.WeightsAsInput()(VALUES["x"].to(device), w, VALUES["sizes"].to(device))
    assert_as_released(product, VALUES["weights"][name]["product"])


def test_pickled_objects_load():
    old, expected = torch.load(FOLDER / "instances.pt", weights_only=False), VALUES["instances"]
    assert type(old["lora"]) is safe_ragged.LoRA
    for factors in (old["lora"], old["low_rank"]):
        assert torch.equal(factors.a, expected["a"]) and torch.equal(factors.b, expected["b"]) and factors.scale == 0.5
    assert_as_released([old["routed"].balance_loss(), old["routed"].z_loss()], expected["losses"])
    assert old["gate"] == safe_ragged.ClampedSwiGLU(1.5, 0.5, offset=1.0, interleaved=True)


@pytest.mark.parametrize("module_name", make.MODULES)
def test_pickled_classes_and_functions_are_todays(module_name):
    if module_name.endswith((".transformers", ".peft")):
        pytest.importorskip(module_name.removeprefix("safe_ragged."))
    loaded = pickle.loads((FOLDER / f"{module_name}.pickle").read_bytes())
    module = importlib.import_module(module_name)
    assert loaded == {name: getattr(module, name) for name in loaded}


@needs_four_block_sizes
@pytest.mark.parametrize("name", [*make.EXPORTED_LAYERS, "adapted", "sorted", "masked"])
def test_an_exported_program_loads(name, device):
    assert_same_results(name, load_program(FOLDER / f"{name}.pt2", device), device)


@needs_four_block_sizes
def test_an_exported_program_takes_quantized_weights_as_an_input(device):
    w = torch.load(FOLDER / "weights.pt")["int4_zero_points"]
    program = load_program(FOLDER / "weights_as_input.pt2", device)
    product = program(*[each.to(device) for each in (VALUES["x"], w, VALUES["sizes"])])
    assert_as_released(product, VALUES["weights"]["int4_zero_points"]["product"])
