"""The files that release 42bccb0 wrote load, and give the values that they gave. data/release/make.py made them."""

import dataclasses
import importlib
import pickle

import pytest
import torch

import safe_ragged
from tests.data.release import make
from tests.data.release.make import FOLDER, LAYERS
from tests.support.released import assert_as_released, load_program
from tests.support.upstream import record_compat_launches

VALUES = torch.load(FOLDER / "values.pt")
PROGRAMS = [*LAYERS, "steps"]
needs_four_block_sizes = pytest.mark.skipif(torch.version.hip is not None, reason="ROCm has one more block size")


def assert_same_results(name, module, device):
    actual = make.results(module, VALUES["x"].to(device))
    assert actual["gradients"].keys() == VALUES[name]["gradients"].keys()
    assert_as_released(actual, VALUES[name])


@pytest.mark.parametrize("name", LAYERS)
def test_a_state_dict_loads(name, device):
    layer = safe_ragged.MoE(16, 8, 4, 2, **LAYERS[name], device=device)
    layer.load_state_dict(torch.load(FOLDER / "state_dicts.pt")[name])
    assert_same_results(name, layer, device)


@pytest.mark.parametrize("name", LAYERS)
def test_a_pickled_layer_loads(name, device):
    """It has not passed today's `__init__`, so it lacks every attribute that came later."""
    layer = torch.load(FOLDER / "layers.pt", weights_only=False)[name].to(device)
    assert type(layer) is safe_ragged.MoE
    assert repr(layer) == repr(safe_ragged.MoE(16, 8, 4, 2, **LAYERS[name]))
    assert_same_results(name, layer, device)
    layer.reset_parameters()


@pytest.mark.parametrize("module_name", ["safe_ragged", "safe_ragged.compat", "safe_ragged.transformers"])
def test_pickled_classes_and_functions_are_todays(module_name):
    if module_name == "safe_ragged.transformers":
        pytest.importorskip("transformers")
    loaded = pickle.loads((FOLDER / f"{module_name}.pickle").read_bytes())
    module = importlib.import_module(module_name)
    assert loaded and loaded == {name: getattr(module, name) for name in loaded}


@needs_four_block_sizes
def test_pickled_objects_load():
    old, new = torch.load(FOLDER / "instances.pt", weights_only=False), make.instances()
    assert (old["gate"], old["status"], str(old["status"])) == (new["gate"], new["status"], str(new["status"]))
    for name in ("routing", "chosen"):
        torch.testing.assert_close(dataclasses.asdict(old[name]), dataclasses.asdict(new[name]))
    assert old["layout"].regions == new["layout"].regions
    base = torch.arange(new["layout"].numel)
    torch.testing.assert_close(old["layout"].views(base), new["layout"].views(base))


@needs_four_block_sizes
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_loads(name, target):
    assert_same_results(name, load_program(FOLDER / f"{name}.pt2", target.device), target.device)


@needs_four_block_sizes
def test_an_exported_program_launches_upstream_as_eager_mode_does(upstream, monkeypatch):
    launches, inputs = record_compat_launches(monkeypatch), VALUES["upstream"]["inputs"]
    actual = load_program(FOLDER / "upstream.pt2", "cpu")(*inputs)
    from_the_file = launches.copy()
    launches.clear()
    assert torch.equal(actual, make.Upstream()(*inputs))
    assert len(launches) >= 4 and from_the_file == launches


@pytest.mark.gpu
@needs_four_block_sizes
def test_an_exported_program_computes_with_upstream(upstream):
    inputs, expected = VALUES["upstream"]["inputs"], VALUES["upstream"]["output"]
    actual = load_program(FOLDER / "upstream.pt2", "cuda")(*[tensor.cuda() for tensor in inputs])
    # The expected values are float32 throughout, and upstream rounds to bfloat16 after each kernel.
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=2**-6 * expected.abs().max().item())
