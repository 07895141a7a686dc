"""With the switch off, or in a vLLM that is not as we know it, nothing is changed."""

import importlib.metadata
import os
import subprocess
import sys

import pytest

from tests.support.vllm_engine import environment

pytestmark = pytest.mark.vllm

UNCHANGED = """
from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

hooked = RoutedExperts._get_quant_method, MoERunner.__init__, MoERunner.process_weights_after_loading
assert not any(hasattr(it, "__wrapped__") for it in hooked) and "SAFE_RAGGED_VLLM" not in envs.environment_variables
"""
PROGRAM = f"""
import os, sys, vllm
from unittest import mock
from vllm import plugins

def start(switch):
    os.environ["SAFE_RAGGED_VLLM"], plugins.plugins_loaded = switch, False
    plugins.load_general_plugins()
    exec({UNCHANGED!r})

start("0")
assert "_safe_ragged_vllm" in sys.modules and "safe_ragged" not in sys.modules
start("yes")
with mock.patch("vllm.__version__", "0.37.0"):
    start("1")
    start(os.environ["SAFE_RAGGED_VLLM"])  # as in a worker
with mock.patch.dict(sys.modules, {{"vllm.model_executor.layers.fused_moe.topk_weight_and_reduce": None}}):
    start("1")
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

del FusedMoEMethodBase.supports_internal_mk
start("1")
"""


def test_each_cause_gives_one_warning_and_no_hook(tmp_path):
    variables = os.environ | environment(tmp_path)
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    warnings = [
        line for line in (result.stdout + result.stderr).splitlines() if "safe_ragged leaves vLLM alone" in line
    ]
    causes = ["expected 0 or 1, got 'yes'", "and this is 0.37.0", "topk_weight_and_reduce", "supports_internal_mk"]
    assert len(warnings) == len(causes) and all(cause in line for cause, line in zip(causes, warnings, strict=True))


def test_our_requirements_admit_the_pins_of_vllm():
    from packaging.requirements import Requirement

    def required(package):
        requirements = map(Requirement, importlib.metadata.requires(package))
        return {it.name: it.specifier for it in requirements if it.marker is None or it.marker.evaluate({"extra": ""})}

    theirs = required("vllm")
    for name, ours in required("safe-ragged").items():
        (pin,) = theirs[name] if ours else [None]
        assert pin is None or (pin.operator == "==" and pin.version in ours)
