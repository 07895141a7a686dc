"""Two gloo processes on loopback against one process. The cases are in tests/support/ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.models import assert_same
from tests.support.ranks import CASES


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_processes_equal_one(tmp_path, subtests):
    """One test, so that one pair of processes serves every case under pytest-xdist too."""
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "tests.support.ranks"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as launcher:
        try:
            launcher.wait(timeout=300)
        finally:
            launcher.terminate()  # torchrun passes this on to its workers, which it cannot do for a kill
    assert launcher.returncode == 0

    for name in CASES:
        for rank in (0, 1):
            with subtests.test(name, rank=rank):
                outcome = torch.load(tmp_path / f"{name}.{rank}.pt")
                assert not isinstance(outcome, str), outcome
                assert_same(*outcome)
