"""Every test that can use a GPU is in a stage of .ci/gpu."""

import inspect
import os
import re
import subprocess

import pytest
from _pytest.mark.expression import Expression

from tests.support.manual import ROOT

_NAMES_A_GPU = re.compile(r"""["']cuda["':]|\.cuda\b|HAS_GPU|nccl""")


def run_stages(folder, stages, jobs, failing_share="none"):
    """With programs in the place of Python and the sanitizer that only write their arguments down."""
    write = 'printf "%s\\n" "$@" "" | flock "$LOGS" cat >>"$LOGS/calls"'
    script = f'#!/bin/sh\n{write}\ntest "$SAFE_RAGGED_SHARE" != {failing_share}\n'
    for name in ("python", "compute-sanitizer"):
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "LOGS": str(folder), "JOBS": str(jobs)}
    return subprocess.run(["bash", ROOT / ".ci/gpu", *stages], env=environment, capture_output=True).returncode


def commands_of(folder, *stages):
    assert run_stages(folder, stages, 1) == 0
    return [call.splitlines() for call in (folder / "calls").read_text().strip().split("\n\n")]


def can_use_a_gpu(item):
    if item.get_closest_marker("cpu"):
        return False
    reasons = " ".join(mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    source = inspect.getsource(item.function) if hasattr(item, "function") else ""
    return bool(item.get_closest_marker("device") or "GPU" in reasons or _NAMES_A_GPU.search(source))


def selects(stage, item):
    return stage.evaluate(lambda name: item.get_closest_marker(name) is not None)


def test_every_gpu_test_is_in_a_stage(request, tmp_path):
    commands = [command[2:] for command in commands_of(tmp_path) if command[1] == "pytest"]
    assert commands and not any("-k" in command for command in commands), "choose tests by marker"
    stages = [Expression.compile(command[command.index("-m") + 1]) for command in commands]
    left_out = [
        item.nodeid
        for item in request.session.items
        if can_use_a_gpu(item) and not any(selects(stage, item) for stage in stages)
    ]
    assert not left_out, f"mark each as gpu, device or cpu: {left_out}"


def test_an_older_gpu_is_compiled_covered_and_sanitized(tmp_path):
    compiling, covering, sanitizing = commands_of(tmp_path, "sm_89")[1:]
    assert "compile" in compiling and "cover" in covering and compiling[-5:] == covering[-5:]
    assert covering[-2:] == ["--as-sm", "89"] and "memcheck" in sanitizing
    assert sanitizing[-5:] == ["share", "--load", covering[-5], "--as-sm", "89"]


def test_either_half_of_the_stages_can_fail_the_whole_check(tmp_path):
    assert [run_stages(tmp_path, [], 3, share) for share in ("0/3", "0/2", "none")] == [1, 1, 0]


@pytest.mark.parametrize("stage", ["memcheck", "memcheck-cover", "racecheck"])
def test_any_share_can_fail_its_stage(tmp_path, stage):
    assert [run_stages(tmp_path, [stage], 3, share) for share in ("0/3", "2/3", "none")] == [1, 1, 0]
