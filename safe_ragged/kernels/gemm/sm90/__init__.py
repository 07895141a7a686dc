"""Hopper's kernels, in Gluon: `dense` for 16-bit matrices, and `packed` for those in 4 or 8 bits.

Gluon has no interpreter. So these kernels reach matrices and rows only through TMA descriptors or checked indices, and
scales and biases only through clamped ones. Gluon is imported only on a Hopper GPU, so each package's `__init__` has
its `Kernel` records, and no kernel.
"""

import functools
import importlib
import inspect
import pkgutil
import re

import triton
from torch import Tensor

from ...runtime import hardware

# Gluon changes between releases. Before you add one, run .ci/gpu with it.
KNOWN_RELEASES = ("3.6", "3.7", "3.8", "3.9")
IS_KNOWN_RELEASE = ".".join(triton.__version__.split(".")[:2]) in KNOWN_RELEASES


@functools.cache
def _missing_name(package: str) -> str | None:
    """A nightly build has the number of a release, but not always its names. Kernels look those up only to compile."""
    try:
        for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            module = importlib.import_module(found.name)
            for owner, name in re.findall(r"\b(gl|tma|mbarrier|async_copy)\.(\w+)", inspect.getsource(module)):
                getattr(getattr(module, owner), name)
    except (AttributeError, ImportError, KeyError) as error:
        return f"this build of Triton lacks a name ({error})"
    return None


def why_not_gluon(rows: Tensor) -> str | None:
    """Why none of these kernels can run on the rows: the GPU, the dtype or the Triton."""
    if hardware(rows).table != "sm90":
        return "the GPU is no Hopper"
    return why_not_package(rows, __name__)


def why_not_package(rows: Tensor, package: str) -> str | None:
    """Why a package of Gluon kernels cannot run on the rows, on a GPU that it is written for."""
    if rows.element_size() != 2:
        return "the rows do not have 16 bits"
    return _missing_name(package) if IS_KNOWN_RELEASE else f"it is not tested with Triton {triton.__version__}"
