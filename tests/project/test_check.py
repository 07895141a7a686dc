"""`safe-ragged check` on the CPU: its report, and that a wrong value or an error fails it."""

import dataclasses

import pytest
import torch

from safe_ragged import cli
from safe_ragged.cli import check, device_report
from safe_ragged.fuzz.cases import draw
from safe_ragged.reference import few_rows
from safe_ragged.weights import FORMATS

pytestmark = pytest.mark.cpu
QUICK = ["check", "--seconds", "0.01"]


@pytest.fixture(autouse=True)
def small_and_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(check, "_compiler", lambda sizes: "eager")
    monkeypatch.setattr(device_report, "_HIDDEN", 512)
    monkeypatch.setattr(device_report, "_INNER", 128)


def test_the_report_is_short_and_has_every_format(capsys):
    assert cli.main(QUICK) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 24 and lines[-1].startswith("OK")
    assert {line.split()[0] for line in lines if "x)" in line} == {"bf16", *FORMATS}
    assert any("6 of 6 drawn cases" in line for line in lines) and any("GB/s, measured" in line for line in lines)


@pytest.mark.parametrize("name", FORMATS)
def test_a_wrong_value_in_any_format_fails(monkeypatch, capsys, name):
    multiply = few_rows.multiply
    monkeypatch.setattr(few_rows, "takes", lambda rows, projection: projection.scales is not None)
    monkeypatch.setattr(few_rows, "multiply", lambda x, w, e: multiply(x, w, e) * (1.5 if w.format.name == name else 1))
    assert cli.main(QUICK) == 1
    printed = capsys.readouterr()
    assert "OK" not in printed.out and "WRONG: seed " in printed.err and name in printed.err


def test_a_wrong_value_at_the_timed_size_alone_fails(monkeypatch, capsys):
    multiply = few_rows.multiply
    monkeypatch.setattr(few_rows, "multiply", lambda x, w, e: multiply(x, w, e) * (1.1 if x.shape[1] == 512 else 1))
    assert cli.main(QUICK) == 1
    assert "WRONG: the timed layer in nvfp4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("factor", "is_lasting", "fails"), [(1.03, False, False), (1.03, True, True), (1.2, False, True)]
)
def test_a_small_error_counts_if_it_recurs_and_a_large_one_always(monkeypatch, factor, is_lasting, fails):
    case = dataclasses.replace(draw(0), dtype=torch.bfloat16, up="dense", down="dense", n_tokens=4, trained=())
    loop = device_report.check.loop

    def ours(its, tensors):
        return {"output": (loop(its, tensors)["output"] * (factor if is_lasting or its is case else 1)).bfloat16()}

    monkeypatch.setattr(device_report.check, "ours", ours)
    assert bool(device_report._run(case, torch.device("cpu"))) == fails


def test_an_error_is_reported_and_ends_the_run_early(monkeypatch, capsys):
    def refuse(case, tensors):
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr(device_report.check, "ours", refuse)
    assert cli.main(["check"]) == 1
    assert capsys.readouterr().err.count("RuntimeError: out of shared memory") == 3


@pytest.mark.parametrize("option", ["--seconds=-1", "--seconds=nan", "--seconds=inf", "--seed=-1"])
def test_a_bad_option_is_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check", option])
    assert f"{option.split('=')[0]}: expected" in capsys.readouterr().err
