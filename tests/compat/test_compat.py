"""Finding upstream, choosing between it and our kernels, and patching it."""

import importlib
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import safe_ragged
from safe_ragged import compat
from safe_ragged.compat import upstream as installation
from tests.support import oracle

SIZES, ROWS = [3, 0, 17, 5], 25
EXPECTED = oracle.metadata(SIZES, ROWS)


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    compat.unpatch()


@pytest.fixture
def upstream_calls(upstream, monkeypatch):
    """Let upstream take CPU tensors, by its PyTorch reference, and list the sizes that it gets."""
    calls = []

    def make(slice_sizes, n_total_rows):
        calls.append(slice_sizes)
        return upstream.tensor.make_ragged_tensor_metadata_torch(slice_sizes, n_total_rows)

    monkeypatch.setattr(installation, "is_on_current_gpu", lambda tensor: True)
    monkeypatch.setitem(installation.found.functions, installation.MAKE, make)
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


def test_cpu_tensors_stay_with_ours(upstream):
    assert oracle.as_lists(make(strided_int64())) == EXPECTED
    status = compat.status(strided_int64())
    assert (status.implementation, status.generation, status.patched) == ("safe_ragged", "matmul", False)
    assert str(status).endswith("is installed; compat uses safe_ragged (the tensor is not on the current GPU)")


@pytest.mark.gpu
@pytest.mark.sanitize
def test_both_implementations_agree_on_the_gpu(upstream):
    assert compat.status().implementation == "upstream"
    for function in (make, torch.compile(make, fullgraph=True)):
        assert oracle.as_lists(function(strided_int64("cuda"))) == EXPECTED


def test_remap_is_ours():
    remapped = compat.remap_ragged_tensor_metadata(make(torch.tensor(SIZES)), torch.tensor([1, -1, 0, -1]))
    assert oracle.as_lists(remapped) == oracle.remap(EXPECTED, [1, -1, 0, -1])


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a package of the given files in upstream's place."""

    def loaded():
        return [name for name in sys.modules if name.split(".")[0] == installation.PACKAGE]

    def install(**files):
        package = tmp_path / installation.PACKAGE
        for name, source in files.items():
            package.mkdir(exist_ok=True)
            (package / f"{name}.py").write_text(source)
        with monkeypatch.context() as context:
            context.setattr(sys, "path", [str(tmp_path)])
            importlib.invalidate_caches()
            found = installation.find()
        monkeypatch.setattr(installation, "found", found)
        monkeypatch.setattr(installation, "is_on_current_gpu", lambda tensor: True)

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    yield install
    for name in loaded():
        del sys.modules[name]


METADATA_MODULE = "from safe_ragged import make_ragged_tensor_metadata"
WITHOUT_METADATA = {
    "is not installed": (None, {}),
    "an unrelated package": (None, {"__init__": "raise SystemExit", "rope": ""}),
    r"\(Triton 3.5\) has no ragged metadata": ("routing", {"__init__": "", "routing": "", "matmul_ogs": ""}),
    r"fails to import \(RuntimeError: no driver\)": (
        "matmul",
        {"__init__": "", "matmul": "", "topk": "", "tensor": "raise RuntimeError('no driver')"},
    ),
}


@pytest.mark.parametrize("found", WITHOUT_METADATA)
def test_ours_serves_where_upstream_has_no_metadata(found, install):
    generation, files = WITHOUT_METADATA[found]
    install(**files)
    status = compat.status(torch.tensor(SIZES))
    assert (status.implementation, status.generation, status.reason) == ("safe_ragged", generation, status.installed)
    assert oracle.as_lists(make(torch.tensor(SIZES))) == EXPECTED
    assert compat.topk(torch.tensor([[0.0, 2, 1]]), 2).indx.tolist() == [[1, 2]]
    for call in (compat.patch, lambda: compat.matmul(None, None, None)):
        with pytest.raises(ImportError, match=f"{found}.*Supported"):
            call()


WITH_METADATA_ONLY = {
    r"`matmul_ogs` \(Triton 3.6\)": {"matmul_ogs": "", "topk": "topk = 'theirs'"},
    "fails to import.*wrong Triton": {"matmul": "raise ImportError('wrong Triton')", "topk": "topk = 'theirs'"},
}


@pytest.mark.parametrize("found", WITH_METADATA_ONLY)
def test_only_the_metadata_is_served_without_upstreams_matmul(found, install):
    install(__init__="", tensor=METADATA_MODULE, **WITH_METADATA_ONLY[found])
    assert compat.status(torch.tensor(SIZES)).implementation == "upstream"
    compat.patch()
    assert sys.modules["triton_kernels.tensor"].make_ragged_tensor_metadata is compat.make_ragged_tensor_metadata
    assert importlib.import_module("triton_kernels.topk").topk == "theirs"
    assert oracle.as_lists(make(torch.tensor(SIZES))) == EXPECTED
    with pytest.raises(ImportError, match=found):
        compat.reduce(torch.ones(1, 1, 1), 0)


def bindings(upstream):
    modules = upstream.tensor, upstream.tensor_details.ragged_tensor
    names = "make_ragged_tensor_metadata", "remap_ragged_tensor_metadata"
    found = [getattr(module, name) for module in modules for name in names]
    return found + [getattr(getattr(upstream, name), name) for name in installation.KERNELS]


def test_patch_and_unpatch_may_be_called_twice(upstream):
    before, constructor = bindings(upstream), upstream.matmul.PrecisionConfig.__init__
    assert all(function.__module__.startswith("triton_kernels") for function in before)
    compat.patch()
    compat.patch()
    assert bindings(upstream) == [getattr(compat, function.__name__) for function in before]
    assert compat.status().patched
    assert installation.found.functions["matmul"] in before
    assert upstream.matmul.reduce in before  # split-K calls it
    compat.unpatch()
    compat.unpatch()
    assert (bindings(upstream), upstream.matmul.PrecisionConfig.__init__) == (before, constructor)
    assert not compat.status().patched


def test_patch_lets_traced_code_build_upstreams_settings(upstream):
    def build(x):
        flex = upstream.matmul.FlexCtx(rhs_data=upstream.numerics.InFlexData(scale=x + 1))
        return upstream.matmul.PrecisionConfig(flex_ctx=flex).flex_ctx.rhs_data.scale, upstream.swiglu.PrecisionConfig(
            7
        )

    expected = build(torch.ones(1))
    compat.patch()
    assert build(torch.ones(1)) == expected
    assert torch.compile(build, fullgraph=True, backend="eager")(torch.ones(1)) == expected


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
