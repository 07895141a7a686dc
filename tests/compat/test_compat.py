"""Finding upstream, and choosing between it and our kernels."""

import importlib
import shutil
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import safe_ragged
from safe_ragged import compat
from safe_ragged.compat import installation
from safe_ragged.compat import upstream as copies
from tests.support import oracle

SIZES, ROWS = [3, 0, 17, 5], 25
EXPECTED = oracle.metadata(SIZES, ROWS)
needs_metadata = pytest.mark.skipif(
    installation.MAKE not in copies.found.functions, reason="needs upstream from 3.6 on"
)


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    compat.unpatch()


@pytest.fixture
def upstream_calls(upstream, monkeypatch):
    """Let upstream take CPU tensors, by its PyTorch reference, and list the sizes that it gets."""
    calls = []
    if installation.MAKE not in copies.found.functions:
        pytest.skip("needs upstream from 3.6 on")

    def make(slice_sizes, n_total_rows):
        calls.append(slice_sizes)
        return upstream.tensor.make_ragged_tensor_metadata_torch(slice_sizes, n_total_rows)

    monkeypatch.setattr(installation, "is_on_current_gpu", lambda tensor: True)
    monkeypatch.setitem(copies.found.functions, installation.MAKE, make)
    return calls


def make(sizes):
    return compat.make_ragged_tensor_metadata(sizes, ROWS)


def strided_int64(device="cpu"):
    return torch.tensor(SIZES, device=device).repeat_interleave(2)[::2]


def test_eager_calls_go_to_upstream_with_contiguous_int32(upstream_calls):
    metadata = make(strided_int64())
    assert [(sizes.dtype, sizes.is_contiguous()) for sizes in upstream_calls] == [(torch.int32, True)]
    assert type(metadata) is safe_ragged.RaggedTensorMetadata
    assert oracle.as_lists(metadata) == EXPECTED
    assert compat.status(strided_int64()).implementation == "upstream"


@pytest.mark.parametrize(
    ("sizes", "fitted"),
    [([3, -4, 17, 5], [3, 0, 17, 5]), ([20, 0, 17, 5], [20, 0, 5, 0]), ([2**32 + 1, 2**62, 2**62, 1], [25, 0, 0, 0])],
)
def test_upstream_gets_no_sizes_for_which_it_would_write_out_of_bounds(sizes, fitted, upstream_calls):
    assert oracle.as_lists(make(torch.tensor(sizes))) == oracle.metadata(fitted, ROWS)
    assert [given.tolist() for given in upstream_calls] == [fitted]


def in_skipped_frame(sizes):
    skipped = torch.compiler.disable(lambda sizes: make(sizes), recursive=False)
    return torch.compile(lambda sizes: skipped(sizes + 0), backend="eager")(sizes)


def exported(sizes):
    class Make(torch.nn.Module):
        def forward(self, sizes):
            return make(sizes)

    return torch.export.export(Make(), (sizes,)).module()(sizes)


TRACERS = {
    "compile": lambda sizes: torch.compile(make, fullgraph=True, backend="aot_eager")(sizes),
    "skipped_frame": in_skipped_frame,
    "export": exported,
    "make_fx": lambda sizes: make_fx(make)(sizes)(sizes),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_upstream_is_never_traced(tracer, upstream_calls):
    metadata = TRACERS[tracer](torch.tensor(SIZES))
    assert upstream_calls == []
    assert type(metadata) is safe_ragged.RaggedTensorMetadata
    assert oracle.as_lists(metadata) == EXPECTED


def test_fake_tensors_stay_with_ours(upstream_calls):
    with FakeTensorMode():
        sizes = torch.empty(4, dtype=torch.int32)
    assert make(sizes).block_schedule(16).shape == (5,)
    assert upstream_calls == []


def test_check_and_empty_input_stay_with_ours(upstream_calls):
    with pytest.raises(ValueError, match="sum of at most"):
        compat.make_ragged_tensor_metadata(torch.tensor([40, 40]), 16, check=True)
    assert compat.make_ragged_tensor_metadata(torch.zeros(0, dtype=torch.int32), 0).slice_offs.tolist() == [0]
    assert upstream_calls == []
    assert "check=True" in compat.status(torch.tensor(SIZES), check=True).reason


def test_bad_arguments_do_not_reach_upstream(upstream_calls):
    with pytest.raises(TypeError, match="slice_sizes: expected an integer dtype"):
        make(torch.ones(3))
    with pytest.raises(TypeError, match=r"slice_sizes: expected a torch\.Tensor"):
        compat.status(SIZES)
    assert upstream_calls == []


@needs_metadata
def test_cpu_tensors_stay_with_ours(upstream):
    assert oracle.as_lists(make(strided_int64())) == EXPECTED
    status = compat.status(strided_int64())
    assert (status.implementation, status.patched) == ("safe_ragged", False)
    assert str(status).endswith("is installed; compat uses safe_ragged (the tensor is not on the current GPU)")


@needs_metadata
@pytest.mark.gpu
@pytest.mark.sanitize
def test_both_implementations_agree_on_the_gpu(upstream):
    assert compat.status().implementation == "upstream"
    for function in (make, torch.compile(make, fullgraph=True)):
        assert oracle.as_lists(function(strided_int64("cuda"))) == EXPECTED


def test_the_generation_is_named_after_its_telling_module(upstream):
    assert compat.status().generation == next(m for m in ("routing", "matmul_ogs", "matmul") if hasattr(upstream, m))
    assert compat.status().installed.endswith("is installed")


@pytest.mark.skipif(copies.found.generation not in ("routing", "matmul_ogs"), reason="needs upstream before 3.7")
def test_matmul_says_what_an_earlier_release_has_instead():
    with pytest.raises(ImportError, match=r"needs upstream's matmul, but .*matmul_ogs.*compat\.patch"):
        compat.matmul(None, None, None)


def test_remap_is_ours():
    remapped = compat.remap_ragged_tensor_metadata(make(torch.tensor(SIZES)), torch.tensor([1, -1, 0, -1]))
    assert oracle.as_lists(remapped) == oracle.remap(EXPECTED, [1, -1, 0, -1])


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make `tmp_path` the only place for upstream, and return the call that looks it up."""

    def loaded():
        return [name for name in sys.modules if name.split(".")[0] == installation.PACKAGE]

    def install():
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        importlib.invalidate_caches()
        monkeypatch.setattr(copies, "found", copies.find())

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    yield install
    compat.unpatch()
    for name in loaded():
        del sys.modules[name]


def check_that_ours_serves(found):
    status = compat.status(torch.tensor(SIZES))
    assert status.implementation == "safe_ragged"
    assert found in status.installed
    assert oracle.as_lists(make(torch.tensor(SIZES))) == EXPECTED
    assert compat.topk(torch.tensor([[0.0, 2, 1]]), 2).indx.tolist() == [[1, 2]]
    for call in (compat.patch, lambda: compat.matmul(None, None, None)):
        with pytest.raises(ImportError, match=f"{found}.*Supported"):
            call()


def test_ours_serves_without_upstream(install):
    install()
    check_that_ours_serves("is not installed")


def test_a_namesake_is_never_imported(install, tmp_path):
    (tmp_path / installation.PACKAGE).mkdir()
    (tmp_path / installation.PACKAGE / "__init__.py").write_text("raise SystemExit")
    install()
    check_that_ours_serves("an unrelated package")


def test_ours_serves_where_upstream_fails_to_import(upstream, install, tmp_path):
    folder = shutil.copytree(upstream.__path__[0], tmp_path / installation.PACKAGE)
    (folder / "tensor.py").write_text("raise RuntimeError('no driver')")
    install()
    check_that_ours_serves("RuntimeError: no driver")


@needs_metadata
def test_the_metadata_is_served_where_only_that_imports(upstream, install, tmp_path):
    folder = shutil.copytree(upstream.__path__[0], tmp_path / installation.PACKAGE)
    (folder / "topk.py").write_text("raise ImportError('wrong Triton')")
    install()
    compat.patch()
    assert sys.modules["triton_kernels.tensor"].make_ragged_tensor_metadata is compat.make_ragged_tensor_metadata
    with pytest.raises(ImportError, match="wrong Triton"):
        compat.reduce(torch.ones(1, 1, 1), 0)


@pytest.mark.parametrize("entered", [True, False])
def test_a_copy_that_imports_itself_by_upstreams_name(entered, upstream, install, tmp_path):
    """As the one in vLLM's wheel, before and after vLLM has entered it under that name."""
    shutil.copytree(upstream.__path__[0], tmp_path / "server" / installation.PACKAGE)
    install()
    assert compat.status().generation is None
    try:
        if entered:
            sys.modules[installation.PACKAGE] = importlib.import_module("server.triton_kernels")
        compat.patch("server.triton_kernels")
        assert compat.status().generation is not None
        module = importlib.import_module("triton_kernels.topk")
        assert module.__file__.startswith(str(tmp_path))
        chosen = module.topk(torch.tensor([[0.0, 2, 1]]), 1)
        assert (chosen[1] if isinstance(chosen, tuple) else chosen.indx).tolist() == [[1]]
    finally:
        for name in [name for name in sys.modules if name.split(".")[0] == "server"]:
            del sys.modules[name]


@pytest.mark.device
def test_importing_needs_no_triton_and_starts_no_cuda():
    script = """
import sys
sys.modules["triton"] = None
import torch
from safe_ragged import compat
assert not torch.cuda.is_initialized()
sizes = torch.tensor([3, 4])
print(compat.status(sizes).implementation, compat.make_ragged_tensor_metadata(sizes, 7).slice_offs.tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "safe_ragged [0, 3, 7]", done.stderr
