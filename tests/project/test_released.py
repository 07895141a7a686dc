"""The interfaces that old programs rely on. Entries of data/released.json are added, and never changed."""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
from torch._C import parse_schema
from torch.utils._pytree import SERIALIZED_TYPE_TO_PYTHON_TYPE

import safe_ragged
import safe_ragged.compat
from safe_ragged.formats import layout_for_rows

RELEASED = json.loads((Path(__file__).parents[1] / "data" / "released.json").read_text())


def broken_calls(released, function):
    """The parameters at which an old call would bind otherwise. `*name=default` was given only by keyword."""
    left = dict(inspect.signature(function).parameters)
    positional = [name for name, p in left.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    broken = []
    for place, entry in enumerate(released):
        name, _, default = entry.lstrip("*").partition("=")
        now = left.pop(name, None)
        moved = not entry.startswith("*") and positional[place : place + 1] != [name]
        if now is None or moved or (default and repr(now.default) != default):
            broken.append(name)
    required = [p for p in left.values() if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return broken + [p.name for p in required]


def extends(new, old):
    """Whether schema `new` is `old`, with at most more trailing arguments that have defaults."""
    arguments, returns = str(old).split(") -> ")
    is_prefix = re.fullmatch(rf"{re.escape(arguments)}(, .*)?\) -> {re.escape(returns)}", str(new)) is not None
    return is_prefix and all(argument.has_default_value() for argument in new.arguments[len(old.arguments) :])


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, c=2, d=3, *, e=4: 0, []),
        (lambda a, d=3, b=1, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, b, *, c=3: 0, ["b", "c"]),
        (lambda a, b=1, *, d: 0, ["c", "d"]),
    ],
)
def test_the_check_of_calls_tells_growth_from_change(function, broken):
    assert broken_calls(["a", "b=1", "*c=2"], function) == broken


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        ("(Tensor x, int k, Tensor? mask=None) -> Tensor", True),
        ("(Tensor x, int k, Tensor? mask) -> Tensor", False),
        ("(Tensor x, int n) -> Tensor", False),
        ("(Tensor x, float k) -> Tensor", False),
        ("(Tensor x) -> Tensor", False),
        ("(Tensor x, int k) -> (Tensor, Tensor)", False),
    ],
)
def test_the_check_of_schemas_tells_growth_from_change(schema, allowed):
    assert extends(parse_schema(f"f{schema}"), parse_schema("f(Tensor x, int k) -> Tensor")) == allowed


@pytest.mark.parametrize("module_name", RELEASED["names"])
def test_old_calls_bind_as_before(module_name):
    if module_name == "safe_ragged.transformers":
        pytest.importorskip("transformers")
    module = importlib.import_module(module_name)
    for name, released in RELEASED["names"][module_name].items():
        assert name in module.__all__
        assert broken_calls(released, getattr(module, name)) == [], name


@pytest.mark.parametrize("old", list(map(parse_schema, RELEASED["schemas"])), ids=lambda schema: schema.name)
def test_operators_gain_only_trailing_arguments_with_defaults(old):
    new = getattr(torch.ops.safe_ragged, old.name.removeprefix("safe_ragged::")).default._schema
    assert extends(new, old), f"{new} was {old}"


def test_exported_programs_keep_their_types():
    assert set(RELEASED["types"]) <= set(SERIALIZED_TYPE_TO_PYTHON_TYPE)


@pytest.mark.skipif(torch.version.hip is not None, reason="ROCm has one more block size")
def test_exported_programs_keep_their_views_of_the_metadata():
    for n_slices, n_rows, regions in RELEASED["layouts"]:
        assert [[r.offset, r.row_stride] for r in layout_for_rows(n_slices, n_rows).regions] == regions


def test_checkpoints_keep_their_keys_and_shapes():
    for options, shapes in RELEASED["state_dicts"]:
        assert {key: list(value.shape) for key, value in safe_ragged.MoE(**options).state_dict().items()} == shapes
