"""The manual's examples run, and its links lead somewhere."""

import doctest
import importlib
import re
import runpy

import pytest

from tests.support.manual import PAGES, ROOT, blocks, run_examples


@pytest.mark.parametrize("page", [page for page in PAGES if "" in dict(blocks(page))])
def test_examples_run(page, tmp_path):
    """An example fails by raising: most hold assertions of their own."""
    if "transformers" in page:
        pytest.importorskip("transformers")
    if "lora" in page:
        pytest.importorskip("peft")
    run_examples(page, tmp_path, "")


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example_scripts_run(path, capsys):
    """They hold their own assertions, and print what they found."""
    if "transformers" in path.stem:
        pytest.importorskip("transformers")
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.gpu
def test_the_migration_runs(upstream, tmp_path):
    assert run_examples("docs/migration.md", tmp_path, "gpu").expected.isfinite().all()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    source = ROOT / page
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", source.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = source.parent / name if name else source
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_manual_lists_the_kernels_in_their_order():
    pytest.importorskip("triton")
    from safe_ragged.kernels.gemm import KERNELS

    table = (ROOT / "docs/kernels.md").read_text().partition("| Kernel |")[2].partition("\n\n")[0]
    assert [row.split(" | ")[0].removeprefix("| ") for row in table.splitlines()[2:]] == [its.name for its in KERNELS]


# `rglob` does not follow the link from the package to compat/.
SOURCES = [*(ROOT / "safe_ragged").rglob("*.py"), *(ROOT / "compat").rglob("*.py")]


@pytest.mark.parametrize(
    "path", sorted(path.relative_to(ROOT) for path in SOURCES if ">>>" in path.read_text()), ids=str
)
def test_docstring_examples(path):
    if "transformers" in path.parts:
        pytest.importorskip("transformers")
    if "kernels" in path.parts:
        pytest.importorskip("triton")
    name = ".".join(path.with_suffix("").parts).removeprefix("safe_ragged.")
    failed, attempted = doctest.testmod(importlib.import_module(f"safe_ragged.{name}".removesuffix(".__init__")))
    assert attempted and not failed
