"""Download pinned wheels for the GPU's machine, and take files out of them."""

import copy
import os
import subprocess
import sys
import zipfile
from fnmatch import fnmatch

PLATFORMS = ["manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014"]


def wheel(folder, name, version):
    pattern = f"{name}-{version}-*.whl"
    if not any(folder.glob(pattern)):
        options = ["--no-deps", "--only-binary=:all:", "--python-version=3.12", "--implementation=cp"]
        options += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
        run(sys.executable, "-m", "pip", "download", *options, "-d", folder, f"{name}=={version}")
    return zipfile.ZipFile(next(folder.glob(pattern)))


def extract(whl, into, under="", keep=("*",), drop=()):
    """The wheel's files below `under` whose remaining path matches a pattern in `keep`, and none in `drop`."""
    for info in whl.infolist():
        name = info.filename.removeprefix(under)
        is_kept, is_dropped = (any(fnmatch(name, pattern) for pattern in patterns) for patterns in (keep, drop))
        if info.filename.startswith(under) and not info.is_dir() and is_kept and not is_dropped:
            info = copy.copy(info)
            info.filename = name
            os.chmod(whl.extract(info, into), 0o755 if info.external_attr >> 16 & 0o111 else 0o644)


def run(*command, input=None):
    return subprocess.run(command, input=input, stdout=subprocess.PIPE, check=True).stdout
