"""The benchmark of the targets times right layers, tells wrong ones, and outlives a process. Here on the CPU."""

import contextlib
import functools
import operator
import os
import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks import comparing, layers, older, targets
from benchmarks.comparing import Entry, Heat
from benchmarks.contender import ours
from benchmarks.formats import FORMATS
from benchmarks.goals import TARGETS
from benchmarks.parallel import Workers, attempt
from benchmarks.timing import paired_medians

SMALL = layers.Layer("small", 9, 2, 128, 128)
IN_THIS_PROCESS = SimpleNamespace(run=attempt, map=functools.partial(map, attempt))


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    """A layer takes as long as its weights have bits, and a peer twice as long."""

    def clock(contenders, **options):
        return {
            it: FORMATS[it.format].bits * (1 if it.who == "Ours" else 2)
            for it, calls in contenders.items()
            if calls[-1]()
        }

    monkeypatch.setattr(layers, "DEVICE", "cpu")
    monkeypatch.setattr(layers, "_ROTATED_BYTES", 1)
    monkeypatch.setattr(comparing, "ceilings", lambda: (1.0, 1.0))
    monkeypatch.setattr(comparing, "compare_device_us", clock)
    torch.manual_seed(0)


def rows_of(name, peers=(), formats=()):
    heats = targets.plan(TARGETS[name], peers, formats, [SMALL], [5])
    return list(targets.measure({name: heats}, IN_THIS_PROCESS))


@pytest.mark.parametrize("name", TARGETS)
def test_each_of_our_layers_passes_its_check(name):
    rows = rows_of(name, formats=["fp8"] if name == "variations" else ())
    assert rows and all(row["Ours"] and row.get("Beside", True) for row in rows)


def test_the_targets_of_older_gpus(monkeypatch):
    monkeypatch.setattr(Entry, "build", lambda entry, layer: ours(layer, entry.format, *entry.options))
    arguments = SimpleNamespace(targets=(), formats=["int4"], layers=["small"], tokens=[5], peers="a folder")
    monkeypatch.setitem(targets.NAMED_LAYERS, "small", SMALL)
    verdicts = older.verdicts(80, list(older.measure(arguments, 80, IN_THIS_PROCESS)))
    over_bf16 = FORMATS["int4"].bits / 16
    assert [row["Mean"] for row in verdicts] == pytest.approx([2, over_bf16, 1, over_bf16])
    assert {(row["As"], row["Verdict"]) for row in verdicts} == {("sm_80", "met on these rows")}


@pytest.mark.parametrize("fault", ["one row", "one expert", "NaN", "gradient"])
def test_a_wrong_layer_fails_its_check(fault):
    right, inputs = ours(SMALL, "int4"), Heat(SMALL, 400, True, ()).inputs(SMALL.random_ids(400))
    first = torch.arange(400)[:, None] == 0
    forward = {
        "one row": lambda x, ids, weights: right.forward(x, ids, weights) * (1 + 0.3 * first).bfloat16(),
        "one expert": lambda x, ids, weights: right.forward(x, ids.clamp(max=7), weights),
        "NaN": lambda x, ids, weights: right.forward(x, ids, weights).masked_fill(first, torch.nan),
        "gradient": lambda x, ids, weights: right.forward(2 * x - x.detach(), ids, weights),
    }[fault]
    right.check(*inputs, trains=True)
    with pytest.raises(ArithmeticError, match="wrong gradient" if fault == "gradient" else "wrong output"):
        right._replace(forward=forward).check(*inputs, trains=True)


def test_a_peer_that_fails_costs_only_its_column(monkeypatch, capsys):
    monkeypatch.setattr(
        Entry, "build", lambda it, layer: 1 / 0 if it.who == "Marlin" or "tiles" in it.options else ours(layer, "nvfp4")
    )
    (row,) = rows_of("nvfp4", ["Humming", "Marlin"])
    assert (row["Marlin"], row["Speed-up"]) == (None, 2)
    assert "left out Marlin nvfp4; small; 5 tokens: ZeroDivisionError" in capsys.readouterr().err
    assert targets.verdict([row])["Rows"] == "1 of 15, some without Humming tiles indexed, some without Marlin"


@pytest.mark.parametrize(
    ("name", "first", "others", "expected"),
    [
        ("nvfp4", 0.96, 1.2, "met"),
        ("nvfp4", 0.94, 1.2, "missed"),
        ("nvfp4", 1.14, 1.14, "missed"),
        ("nvfp4", None, 1.2, "met on these rows"),
        ("bf16", 0.5, 1.2, "met"),
        ("lora", 1.9, 1.3, "met"),
        ("lora", 2.1, 1.3, "missed"),
        ("lora", 1.0, 1.4, "missed"),
    ],
)
def test_the_verdict(name, first, others, expected):
    target = TARGETS[name]
    heats, column = targets.plan(target, (), target.formats[:1]), "Time ratio" if target.most else "Speed-up"
    labels = [(name, target.formats[0], *target.variations, heat.layer.name, heat.n_tokens) for heat in heats]
    rows = [dict(zip(targets.LABELS, its, strict=True)) | {column: others} for its in labels]
    rows[0][column] = first
    assert targets.verdict(rows)["Verdict"] == expected


def test_a_step_of_the_clock_does_not_part_equal_contenders():
    """It falls inside the middle round, so that their plain medians are 10 and 13."""
    medians = paired_medians([{"a": a, "b": b} for a, b in ((10, 10), (10, 10), (10, 13), (13, 13), (13, 13))])
    assert medians == pytest.approx({"a": 130**0.5, "b": 130**0.5})


@pytest.mark.slow
def test_a_process_that_dies_or_hangs_is_replaced():
    with contextlib.closing(Workers(1, seconds=1)) as workers:
        jobs = [functools.partial(*job) for job in ((os.abort,), (time.sleep, 100), (operator.add, 1, 2))]
        assert [(result, bool(error)) for result, error in workers.map(jobs)] == [
            (None, True),
            (None, True),
            (3, False),
        ]
