"""What programs and stored files rely on. Entries of data/released.json are added, and never changed."""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import SERIALIZED_TYPE_TO_PYTHON_TYPE

import safe_ragged
import safe_ragged.compat
from safe_ragged.formats import layout_for_rows

RELEASED = json.loads((Path(__file__).parents[1] / "data" / "released.json").read_text())


def parameters(function):
    """Each parameter with its default, and `*` before it if it is given only by keyword."""
    found = inspect.signature(function).parameters.values()
    return ["*" * (p.kind is p.KEYWORD_ONLY) + str(p.replace(annotation=p.empty)) for p in found]


@pytest.mark.parametrize("name", RELEASED["names"])
def test_public_names_keep_their_parameters(name):
    if name == "safe_ragged.transformers":
        pytest.importorskip("transformers")
    module = importlib.import_module(name)
    assert {name: parameters(getattr(module, name)) for name in module.__all__} == RELEASED["names"][name]


def test_exported_programs_keep_their_operators_and_types():
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("safe_ragged::")]
    assert sorted(schemas) == RELEASED["schemas"]
    assert sorted(name for name in SERIALIZED_TYPE_TO_PYTHON_TYPE if "safe_ragged" in name) == RELEASED["types"]


@pytest.mark.skipif(torch.version.hip is not None, reason="ROCm has one more block size")
def test_exported_programs_keep_their_views_of_the_metadata():
    for n_slices, n_rows, regions in RELEASED["layouts"]:
        assert [[r.offset, r.row_stride] for r in layout_for_rows(n_slices, n_rows).regions] == regions


def test_checkpoints_keep_their_keys_and_shapes():
    for options, shapes in RELEASED["state_dicts"]:
        assert {key: list(value.shape) for key, value in safe_ragged.MoE(**options).state_dict().items()} == shapes
