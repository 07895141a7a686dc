"""The package as a whole: its import, its choice of back end, and `python -m safe_ragged`."""

import os
import subprocess
import sys

import pytest
import torch

import safe_ragged
from safe_ragged import cli as command
from safe_ragged.cli import check
from tests.support import data
from tests.support.manual import ROOT

NO_TRITON = "import sys; sys.modules['triton'] = None\n"


def python(code, **environment):
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", code], check=False, **options)


@pytest.mark.device
def test_the_import_loads_no_peer_and_starts_no_gpu():
    code = "import sys, torch, safe_ragged\n"
    code += "others = {'triton_kernels', 'transformers', 'peft', 'safe_ragged.compat', 'safe_ragged.kernels'}\n"
    code += "print(others & set(sys.modules))\n"
    code += "print(torch.cuda.is_initialized())"
    assert python(code).stdout.split() == ["set()", "False"]


def test_it_works_without_triton_or_a_cpp_compiler():
    code = "import torch, safe_ragged.__main__\n"
    code += "safe_ragged.MoE(8, 4, 4, 2)(torch.randn(3, 8)).sum().backward()\n"
    code += "sys.exit(safe_ragged.__main__.main(['3', '0', '17']))"
    result = python(NO_TRITON + code, CXX="no-such-compiler", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert "Triton not installed" in result.stdout and "PyTorch path on the CPU, compiled by aot_eager" in result.stdout


@pytest.mark.parametrize(
    ("value", "prefix", "expected"),
    [
        ("triton", "", "triton"),
        ("torch", "", "torch"),
        ("cuda", "", "SAFE_RAGGED_BACKEND: expected 'triton' or 'torch', got 'cuda'"),
        ("triton", NO_TRITON, "SAFE_RAGGED_BACKEND=triton needs Triton 3.6 or later"),
    ],
)
def test_the_environment_forces_a_back_end(device, value, prefix, expected):
    pytest.importorskip("triton")
    code = "import torch; from safe_ragged._ops.backend import backend_for\n"
    code += f"print(backend_for(torch.empty(1, device={device!r})).NAME)"
    result = python(prefix + code, SAFE_RAGGED_BACKEND=value)
    assert (result.stdout or result.stderr).splitlines()[-1].split("Error: ")[-1].startswith(expected)


def test_the_command_runs_on_the_real_counts(device, capsys):
    assert command.main([]) == 0
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.split("\n\n")[1].splitlines()[1:-2]]
    counts = torch.bincount(data.real_routing("layer_2").flatten()).tolist()
    assert list(check._REAL_SIZES) == counts and [int(row[1]) for row in rows] == counts[:4]
    assert sum(len(line) // 81 + 1 for line in printed.splitlines()) < 24, "more than one screen of 80 by 24"
    assert ("Triton kernels" if device == "cuda" else "PyTorch path") in printed
    assert torch.__version__ in printed and "upstream: " in printed and "OK" in printed


def test_the_command_notices_a_wrong_result(monkeypatch, capsys):
    def wrong(sizes, rows):
        return safe_ragged.make_ragged_tensor_metadata(sizes, rows + 16)

    monkeypatch.setattr(check, "make_ragged_tensor_metadata", wrong)
    monkeypatch.setattr(check, "_compiler", lambda sizes: "eager")
    assert command.main(["1"] * 50) == 1
    assert capsys.readouterr().err.strip().endswith("differ from the definition: block_schedule_data")


@pytest.mark.parametrize("arguments", [["-1"], ["524289"], ["many"], ["0"] * 65536, ["524288"] * 4096])
def test_the_command_refuses_bad_sizes(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert "error: " in capsys.readouterr().err
