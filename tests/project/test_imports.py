"""Imports go one way: benchmarks and test modules use tests/support, and all of them use the library."""

import ast

import pytest

from tests.support.manual import ROOT


def imports(path):
    """The dotted name of all that a file imports, also inside functions."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("safe_ragged", {"tests", "benchmarks"}),
        ("compat", {"tests", "benchmarks"}),
        ("examples", {"tests", "benchmarks"}),
        ("tests", {"benchmarks"}),  # a benchmark's own tests lie beside it
    ],
)
def test_imports_go_one_way(folder, forbidden):
    found = [(path, name) for path in (ROOT / folder).rglob("*.py") for name in imports(path)]
    assert found and [(path, name) for path, name in found if name.split(".")[0] in forbidden] == []


def test_nothing_imports_a_test_module():
    """What two of them share belongs in tests/support."""
    paths = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    found = [(path, name) for path in paths for name in imports(path)]
    assert found and [(path, name) for path, name in found if ".test_" in name] == []
