"""The packed models of transformers that release 9d6fde9 stored load, and give the logits that they gave."""

import pkgutil
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

from safe_ragged.transformers import register  # noqa: E402
from tests.support.checkpoints import load  # noqa: E402
from tests.support.released import assert_as_released  # noqa: E402

register()

MODELS = sorted((Path(__file__).parents[1] / "data" / "release_9d6fde9" / "models").iterdir())


@pytest.fixture(params=MODELS, ids=lambda path: path.name)
def folder(request):
    if "int4" in request.param.name:
        pytest.importorskip("compressed_tensors")
    return request.param


def test_a_saved_model_loads(folder):
    values = torch.load(folder / "values.pt")
    assert_as_released(load(folder / "model")(values["ids"]).logits, values["logits"])


def test_the_state_dict_of_a_model_loads(folder):
    values, model = torch.load(folder / "values.pt"), load(folder / "model")
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    model.load_state_dict(values["state_dict"])
    assert_as_released(model(values["ids"]).logits, values["logits"])


def test_a_saved_adapter_loads(folder):
    peft = pytest.importorskip("peft", minversion="0.22")
    from safe_ragged.peft import patch

    values = torch.load(folder / "values.pt")
    model = peft.PeftModel.from_pretrained(patch(load(folder / "model")), folder / "adapter")
    assert_as_released(model(values["ids"]).logits, values["adapted_logits"])


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.name)
def test_what_a_pickled_model_names_is_there(path):
    pytest.importorskip("peft", minversion="0.22")
    for name in torch.load(path / "values.pt")["names"]:
        assert callable(pkgutil.resolve_name(name)), name


@pytest.mark.skipif(not transformers.__version__.startswith("5.27."), reason="it holds objects of transformers 5.27")
def test_a_pickled_model_loads(folder):
    pytest.importorskip("peft", minversion="0.22")
    values, model = torch.load(folder / "values.pt"), torch.load(folder / "pickled.pt", weights_only=False)
    assert_as_released(model(values["ids"]).logits, values["adapted_logits"])
    with model.disable_adapter():
        assert_as_released(model(values["ids"]).logits, values["logits"])
