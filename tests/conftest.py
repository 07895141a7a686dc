# ruff: noqa: E402
import collections
import gc
import importlib.util
import os
import tempfile
from dataclasses import dataclass
from typing import Any

# A graph cached from other code would hide a change. Importing the library would fix PyTorch's default folder.
_cache = tempfile.TemporaryDirectory(prefix="safe_ragged_inductor_", ignore_cleanup_errors=True)
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", _cache.name)

import hypothesis
import pytest
import torch

from safe_ragged._ops import backend
from tests.support.poison import poisoned_memory
from tests.support.shares import own_share
from tests.support.upstream import load_upstream

HAS_GPU = torch.cuda.is_available()

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
load_upstream()  # its shims must be in place before anything imports it


def pytest_collection_finish():
    """Tracing and interpreting make many small objects, and each full collection would walk all of PyTorch."""
    gc.freeze()
    gc.set_threshold(50_000)


def _has(item, *markers):
    return any(map(item.get_closest_marker, markers))


@pytest.hookimpl(wrapper=True)  # around the selection by `-m`
def pytest_collection_modifyitems(items):
    """On a GPU each case costs compilations. So of a test that runs without one too, a third of the cases take the GPU.

    Steps of the golden ratio fall in with no list of parameters. A test for the sanitizer keeps all its cases.
    """
    seen = collections.Counter()
    for item in items:
        if "target" in item.fixturenames and item.callspec.params["target"] == "pytorch_path":
            item.add_marker("cpu")
        if _has(item, "gpu", "hopper"):
            item.add_marker("device")
        elif {"device", "kernels", "target"} & set(item.fixturenames) and not _has(item, "cpu"):
            item.add_marker("device" if seen[item.function] * 0.618 % 1 < 1 / 3 or _has(item, "sanitize") else "cpu")
            seen[item.function] += 1
    result = yield
    items[:] = own_share(items)
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not (HAS_GPU and torch.cuda.get_device_capability()[0] == 9):
        pytest.skip("needs a Hopper GPU")


@dataclass
class Target:
    """Where a test runs: the PyTorch path on the CPU, or the kernels on the GPU or in the interpreter."""

    device: str
    log: Any = None
    """The interpreter's log, if the kernels run there."""

    def compile(self, function, **options):
        compiler = "inductor" if self.log is None else "aot_eager"
        return torch.compile(function, **{"fullgraph": True, "backend": compiler, **options})

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def device(request):
    """The GPU if there is one, with the back end that a user gets there."""
    return "cuda" if HAS_GPU and not _has(request.node, "cpu") else "cpu"


@pytest.fixture
def kernels(request, monkeypatch):
    """The Triton kernels. Without a GPU they are interpreted, on poisoned memory, and a stray access fails the test."""
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    monkeypatch.setattr(backend, "_forced", "triton")
    backend._kernels()  # before the interpreter patches Triton
    if HAS_GPU and not _has(request.node, "cpu"):
        monkeypatch.setattr(backend, "_forced", None)
        yield Target("cuda")
        return
    from tests.support.interpreter import interpret

    with interpret() as log, poisoned_memory():
        yield Target("cpu", log)
    assert log.strays == []


@pytest.fixture(params=["pytorch_path", "kernels"])
def target(request):
    """Both back ends in turn."""
    return request.getfixturevalue("kernels") if request.param == "kernels" else Target("cpu")


@pytest.fixture
def played(kernels, monkeypatch):
    """The plan of each replay, from a start without plans."""
    from tests.support.replays import watching_replays

    yield from watching_replays(kernels, monkeypatch)


@pytest.fixture
def upstream():
    """The `triton_kernels` package."""
    return load_upstream() or pytest.skip("needs upstream")
