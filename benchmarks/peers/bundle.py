"""Make the archives that `pack` writes importable."""

import hashlib
import os
import shutil
import sys
import tarfile
from pathlib import Path

BUNDLES = ("quant", "flashinfer", "sonic")


def found_in(folder):
    """The archives of each bundle in `folder`."""
    return {name: archives for name in BUNDLES if (archives := sorted((folder / name).glob("*.tar.*")))}


def _unpack(archives):
    """To the same place in every run, so that the compilers' caches stay valid."""
    digest = hashlib.sha256(b"".join(archive.read_bytes() for archive in archives)).hexdigest()
    site = Path.home() / ".cache/safe_ragged/peers" / digest[:16]
    if not (site / "done").exists():
        for archive in archives:
            with tarfile.open(archive, "r|*", bufsize=1 << 16) as tar:
                tar.extractall(site, filter="data")
        (site / "done").touch()
    return site


def install(folder, cute="flashinfer"):
    """Processes that are spawned afterwards inherit the path and the environment.

    `cute` is "flashinfer" or "sonic", which do not go together, since they have different releases of tvm_ffi.
    """
    found = found_in(folder)
    for name in found.keys() & {"quant", cute}:
        site = _unpack(found[name])
        sys.path.insert(0, str(site))
        if name == "sonic":
            sys.path.insert(0, str(site / "nvidia_cutlass_dsl/python_packages"))
            os.environ.setdefault("QUACK_CACHE_DIR", str(site / "quack_cache"))
    if nvcc := shutil.which("nvcc"):  # DeepGEMM compiles with it
        os.environ.setdefault("CUDA_HOME", str(Path(nvcc).resolve().parents[1]))
