"""The interfaces that old programs rely on. Each release has a file of them, which never changes."""

import importlib
import inspect
import io
import json
import pkgutil
import re
import zipfile
from pathlib import Path

import pytest
import torch
from torch._C import parse_schema
from torch.utils._pytree import SERIALIZED_TYPE_TO_PYTHON_TYPE

import safe_ragged
import safe_ragged.compat
from safe_ragged._core.layouts import layout_for_rows

DATA = Path(__file__).parents[1] / "data"
RELEASES = {
    "42bccb0": json.loads((DATA / "released.json").read_text()),
    "9d6fde9": json.loads((DATA / "release_9d6fde9" / "interfaces.json").read_text()),
}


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


@pytest.mark.parametrize(
    ("release", "module_name"), [(release, name) for release in RELEASES for name in RELEASES[release]["names"]]
)
def test_old_calls_bind_as_before(release, module_name):
    if module_name.endswith((".transformers", ".peft")):
        pytest.importorskip(module_name.removeprefix("safe_ragged."))
    module = importlib.import_module(module_name)
    for name, released in RELEASES[release]["names"][module_name].items():
        assert name in module.__all__
        assert broken_calls(released, getattr(module, name)) == [], name


def test_old_calls_of_methods_bind_as_before():
    for name, released in RELEASES["9d6fde9"]["methods"].items():
        assert broken_calls(released, pkgutil.resolve_name(name)) == [], name


@pytest.mark.parametrize("release", RELEASES)
def test_forward_operators_gain_only_trailing_arguments_with_defaults(release):
    """Exported programs name these, and no backward operator."""
    importlib.import_module("safe_ragged.distributed")
    for old in map(parse_schema, RELEASES[release]["schemas"]):
        new = getattr(torch.ops.safe_ragged, old.name.removeprefix("safe_ragged::")).default._schema
        assert extends(new, old), f"{new} was {old}"


def test_backward_operators_take_the_calls_in_inductors_cache():
    """Its key is the forward graph, so after an upgrade it runs the backward graph that the last release compiled."""
    for old in map(parse_schema, json.loads((DATA / "release_9d6fde9" / "backward_schemas.json").read_text())):
        new = getattr(torch.ops.safe_ragged, old.name.removeprefix("safe_ragged::")).default._schema
        assert extends(new, old), f"{new} was {old}"


@pytest.mark.parametrize("release", RELEASES)
def test_exported_programs_keep_their_types(release):
    assert set(RELEASES[release]["types"]) <= set(SERIALIZED_TYPE_TO_PYTHON_TYPE)


@pytest.mark.skipif(torch.version.hip is not None, reason="ROCm has one more block size")
def test_exported_programs_keep_their_views_of_the_metadata():
    for n_slices, n_rows, regions in RELEASES["42bccb0"]["layouts"]:
        assert [[r.offset, r.row_stride] for r in layout_for_rows(n_slices, n_rows).regions] == regions


def test_checkpoints_keep_their_keys_and_shapes():
    for options, shapes in RELEASES["42bccb0"]["state_dicts"]:
        assert {key: list(value.shape) for key, value in safe_ragged.MoE(**options).state_dict().items()} == shapes


def contents(data):
    """The bytes of a file, or of each file in it if it is an archive."""
    if not data.startswith(b"PK\3\4"):
        return [data]
    archive = zipfile.ZipFile(io.BytesIO(data))
    return [part for name in archive.namelist() for part in (name.encode(), *contents(archive.read(name)))]


def test_no_stored_file_holds_a_path():
    """Exported programs and adapters record where they were made."""
    for path in DATA.glob("release*/**/*.*"):
        if path.suffix not in (".py", ".pyc"):
            for part in contents(path.read_bytes()):
                assert not re.search(rb"\w\.py\b|site-packages|/(home|opt|root|tmp|usr|work)/", part), path
