"""Make the archive that `pack` writes importable."""

import hashlib
import os
import shutil
import sys
import tarfile
from pathlib import Path

ARCHIVE = "quant/quant.tar.gz"


def install(folder):
    """Processes that are spawned afterwards inherit the path and the environment."""
    archive = folder / ARCHIVE
    # The same place in every run, so that the compilers' caches stay valid.
    site = Path.home() / ".cache/safe_ragged/peers" / hashlib.sha256(archive.read_bytes()).hexdigest()[:16]
    if not (site / "done").exists():
        with tarfile.open(archive, "r|*", bufsize=1 << 16) as tar:
            tar.extractall(site, filter="data")
        (site / "done").touch()
    sys.path.insert(0, str(site))
    if nvcc := shutil.which("nvcc"):  # DeepGEMM compiles with it
        os.environ.setdefault("CUDA_HOME", str(Path(nvcc).resolve().parents[1]))
