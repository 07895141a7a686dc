"""The files that release 42bccb0 wrote load, and give the values that they gave. data/release/make.py made them."""

import dataclasses
import importlib
import io
import pickle
import re
import zipfile

import pytest
import torch
from torch.export.passes import move_to_device_pass

import safe_ragged
from tests.data.release import make
from tests.data.release.make import FOLDER, LAYERS
from tests.support.upstream import record_compat_launches

VALUES = torch.load(FOLDER / "values.pt")
PROGRAMS = [*LAYERS, "steps"]
needs_four_block_sizes = pytest.mark.skipif(torch.version.hip is not None, reason="ROCm has one more block size")


def load_program(name, device):
    return move_to_device_pass(torch.export.load(FOLDER / f"{name}.pt2"), device).module()


def assert_same_results(name, module, device):
    """Integers are exact. float32 sums may round in another order, which errs by a share of the largest value."""
    actual, expected = make.results(module, VALUES["x"].to(device)), VALUES[name]
    assert actual["gradients"].keys() == expected["gradients"].keys()
    pairs = [*zip(actual["outputs"], expected["outputs"], strict=True)]
    pairs += [(actual["gradients"][key], gradient) for key, gradient in expected["gradients"].items()]
    for now, then in pairs:
        tolerance = 1e-5 * then.abs().max().item() if then.is_floating_point() else 0
        torch.testing.assert_close(now.cpu(), then, rtol=0, atol=tolerance)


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
    assert_same_results(name, load_program(name, target.device), target.device)


@needs_four_block_sizes
def test_an_exported_program_launches_upstream_as_eager_mode_does(upstream, monkeypatch):
    launches, inputs = record_compat_launches(monkeypatch), VALUES["upstream"]["inputs"]
    actual = load_program("upstream", "cpu")(*inputs)
    from_the_file = launches.copy()
    launches.clear()
    assert torch.equal(actual, make.Upstream()(*inputs))
    assert len(launches) >= 4 and from_the_file == launches


@pytest.mark.gpu
@needs_four_block_sizes
def test_an_exported_program_computes_with_upstream(upstream):
    inputs, expected = VALUES["upstream"]["inputs"], VALUES["upstream"]["output"]
    actual = load_program("upstream", "cuda")(*[tensor.cuda() for tensor in inputs])
    # The expected values are float32 throughout, and upstream rounds to bfloat16 after each kernel.
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=2**-6 * expected.abs().max().item())


def contents(data):
    """The bytes of a file, or of each file in it if it is an archive."""
    if not data.startswith(b"PK\3\4"):
        return [data]
    archive = zipfile.ZipFile(io.BytesIO(data))
    return [part for name in archive.namelist() for part in (name.encode(), *contents(archive.read(name)))]


def test_the_programs_reach_every_forward_operator_of_the_release():
    text = b"".join(part for path in FOLDER.glob("*.pt2") for part in contents(path.read_bytes()))
    reached = {name.decode() for name in re.findall(rb"torch\.ops\.safe_ragged\.(\w+)", text)}
    forward = "call_upstream combine experts make_metadata ragged_matmul remap_metadata route topk topk_route"
    assert reached == set(forward.split())


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.p[ti]*")), ids=lambda path: path.name)
def test_a_file_holds_no_path(path):
    for part in contents(path.read_bytes()):
        assert not re.search(rb"\w\.py\b|site-packages|/(home|opt|root|tmp|usr|work)/", part)
