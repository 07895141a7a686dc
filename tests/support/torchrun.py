"""Start processes with `torchrun`, on loopback."""

import os
import subprocess
import sys

from tests.support.manual import ROOT


def torchrun(n_ranks, folder, *arguments, gpu=False):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={n_ranks}", *arguments]
    with subprocess.Popen(command, cwd=folder, env=environment) as launcher:
        try:
            launcher.wait(timeout=300)
        finally:
            launcher.terminate()  # torchrun passes this on to its workers, which it cannot do for a kill
    assert launcher.returncode == 0
