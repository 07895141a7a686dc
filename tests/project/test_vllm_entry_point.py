"""What vLLM loads in each of its processes. The tests with a real vLLM are in tests/vllm."""

import os
import subprocess
import sys

import pytest

from safe_ragged import cli
from tests.support.manual import ROOT


@pytest.mark.parametrize("variables", [{}, {"SAFE_RAGGED_VLLM": "0"}, {"SAFE_RAGGED_VLLM": ""}])
def test_without_the_switch_it_imports_nothing(variables):
    code = "import os, sys; before = set(sys.modules)\n"
    code += "import _safe_ragged_vllm; _safe_ragged_vllm.register(); print(*set(sys.modules) - before)"
    environment = {name: value for name, value in os.environ.items() if name != "SAFE_RAGGED_VLLM"} | variables
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment, text=True)
    assert printed.split() == ["_safe_ragged_vllm"]


@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"SAFE_RAGGED_VLLM": "0"}, "0")])
def test_run_sets_the_switch_unless_it_is_off(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    assert cli.run._environment()["SAFE_RAGGED_VLLM"] == expected
