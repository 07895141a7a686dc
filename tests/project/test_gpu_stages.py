"""Every test that can use a GPU is in a stage of .ci/gpu."""

import inspect
import os
import re
import subprocess

from _pytest.mark.expression import Expression

from tests.support.manual import ROOT

_NAMES_A_GPU = re.compile(r"""["']cuda["':]|\.cuda\b|HAS_GPU|nccl""")


def pytest_commands(folder):
    """The arguments of each call of pytest, when .ci/gpu runs with programs that do nothing."""
    (folder / "python").write_text('#!/bin/sh\n[ "$2" = pytest ] && printf "%s\\n" "$@" "" >>"$LOGS/calls"\nexit 0\n')
    (folder / "compute-sanitizer").write_text("#!/bin/sh\n")
    for program in list(folder.iterdir()):
        program.chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "LOGS": str(folder)}
    subprocess.run(["bash", ROOT / ".ci/gpu"], env=environment, check=True, capture_output=True)
    return [call.splitlines()[2:] for call in (folder / "calls").read_text().strip().split("\n\n")]


def can_use_a_gpu(item):
    if item.get_closest_marker("cpu"):
        return False
    reasons = " ".join(mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    source = inspect.getsource(item.function) if hasattr(item, "function") else ""
    return bool(item.get_closest_marker("device") or "GPU" in reasons or _NAMES_A_GPU.search(source))


def selects(stage, item):
    return stage.evaluate(lambda name: item.get_closest_marker(name) is not None)


def test_every_gpu_test_is_in_a_stage(request, tmp_path):
    commands = pytest_commands(tmp_path)
    assert commands and not any("-k" in command for command in commands), "choose tests by marker"
    stages = [Expression.compile(command[command.index("-m") + 1]) for command in commands]
    left_out = [
        item.nodeid
        for item in request.session.items
        if can_use_a_gpu(item) and not any(selects(stage, item) for stage in stages)
    ]
    assert not left_out, f"mark each as gpu, device or cpu: {left_out}"
