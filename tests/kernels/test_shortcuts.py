"""The shortcuts through private names: they agree with the ordinary way, and nothing breaks without them."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.nvidia import driver  # noqa: E402

from safe_ragged._core import torch_private  # noqa: E402
from safe_ragged._core.layouts import Slices  # noqa: E402
from safe_ragged._ops import backend  # noqa: E402
from safe_ragged.kernels.gemm import Problem, Rows, Sorted  # noqa: E402
from safe_ragged.kernels.gemm.kernel import Tiles  # noqa: E402
from safe_ragged.kernels.gemm.portable import ragged  # noqa: E402
from safe_ragged.kernels.runtime import launching, replay, replayed, triton_private  # noqa: E402
from safe_ragged.weights import Projection  # noqa: E402
from tests.support.ahead_of_time import compile_only  # noqa: E402
from tests.support.manual import ROOT  # noqa: E402


def as_addresses(value):
    if isinstance(value, (list, tuple)):
        return [as_addresses(part) for part in value]
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


@pytest.fixture
def c_launcher(monkeypatch):
    """Triton's own Python launcher over a stand-in for its C function, which this returns. Outputs lie in one place."""
    module, out = mock.Mock(), torch.zeros(2**16).half()
    module.fill_tma_descriptor = module.fill_tma_descriptor_tiled = lambda *fields: f"map of {as_addresses(fields)}"
    for name in ("compile_module_from_src", "library_dirs", "annotate_arguments", "make_kernel_signature"):
        monkeypatch.setattr(driver, name, lambda *arguments, **options: module, raising=False)

    def compile_and_run(kernel, grid, arguments, constants):
        with compile_only("sm_90"):
            compiled = kernel[grid](*arguments, **constants)
        run = driver.CudaLauncher(compiled.src, compiled.metadata)
        constexprs = [constants[name] for name in kernel.arg_names[len(arguments) :]]
        run(*grid, 1, 9, 7, 8, None, None, None, *arguments, *constexprs)
        return SimpleNamespace(run=run, function=7, packed_metadata=8, metadata=compiled.metadata)

    def allocate(shape, strides, dtype, **device):
        return out.as_strided(shape, strides)

    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=module))
    monkeypatch.setattr(launching, "_compile_and_run", compile_and_run)
    monkeypatch.setattr(launching, "torch", mock.Mock(wraps=torch, empty_strided=allocate))
    monkeypatch.setattr("safe_ragged.kernels.runtime.stand_ins.torch", launching.torch)
    monkeypatch.setattr(replay, "is_direct", lambda tensor: torch_private.shortcuts)
    monkeypatch.setattr(torch_private, "shortcuts", True)
    monkeypatch.setattr(torch_private, "current_stream", lambda device: 9, raising=False)
    monkeypatch.setattr(torch_private, "empty_on_current_device", allocate, raising=False)
    return module.launch


def product(tma):
    def multiply(x, projection, slices):
        problem = Problem(Rows(x), projection, Sorted(slices, x.shape[0]))
        return ragged.KERNEL.launch(problem, Tiles(64, 64, 64, 4, 2, tma=tma)).rows.values

    return multiply


def operands(n_rows):
    slices = Slices(*[torch.zeros(shape, dtype=torch.int32) for shape in (1, 2, (4, 16), (4, 2))])
    return (
        torch.zeros(n_rows, 64).half(),
        Projection(torch.zeros(1, 64, 128).half(), torch.zeros(1, 128).half()),
        slices,
    )


@pytest.mark.any_triton
@pytest.mark.parametrize("tma", [0, 2])
def test_a_replay_gives_the_driver_what_triton_gives_it(c_launcher, tma):
    function, other = replayed(product(tma)), operands(200)
    function(*operands(256))
    with mock.patch.object(launching, "_compile_and_run", None):
        function(*other)
    product(tma)(*other)
    _, mine, theirs = (as_addresses(call.args) for call in c_launcher.call_args_list)
    assert mine == theirs and str(mine).count("map of") == (3 if tma else 0)


@pytest.mark.parametrize("change", ["a name is gone", "the release is unknown", "the launcher differs"])
def test_another_triton_costs_one_warning(c_launcher, monkeypatch, change):
    if change == "a name is gone":
        monkeypatch.setattr(triton_private, "copy", None)
    elif change == "the release is unknown":
        monkeypatch.setattr(triton_private, "KNOWN_RELEASES", ())
    else:
        call = driver.CudaLauncher.__call__
        monkeypatch.setattr(driver.CudaLauncher, "__call__", lambda run, x, y, *others: call(run, y, x, *others))
    with pytest.warns(RuntimeWarning, match="more host time") as warned:
        for tma in (0, 0, 2):
            replayed(product(tma))(*operands(256))
    assert len(warned) == 1 and c_launcher.call_count == 3 and not torch_private.shortcuts


SCRIPT = """
import safe_ragged
from tests.support import oracle
from tests.support.layers import layer_inputs, loop, ours
device = "cuda" if torch.cuda.is_available() else "cpu"
ids, inputs = torch.randint(4, (20, 2), device=device), layer_inputs(device, torch.float32)
for _ in range(3):
    torch.testing.assert_close(ours(ids)(*inputs), loop(ids)(*inputs))
    assert oracle.routing_as_lists(safe_ragged.route(ids, 4)) == oracle.routing(ids, 4)
print(safe_ragged._core.torch_private.shortcuts, safe_ragged._ops.backend.backend_for(ids).NAME)
"""


@pytest.mark.parametrize(
    ("prefix", "environment", "n_warnings"),
    [
        ("del torch._C._dynamo.eval_frame.get_eval_frame_callback", {"SAFE_RAGGED_SHORTCUTS": "1"}, 1),
        ("", {"SAFE_RAGGED_SHORTCUTS": "0", "TRITON_INTERPRET": "1"}, 0),
    ],
)
def test_the_layer_computes_without_shortcuts(device, prefix, environment, n_warnings):
    command = [sys.executable, "-c", f"import torch, torch._dynamo\n{prefix}\n{SCRIPT}"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    kernels_run = device == "cuda" and "TRITON_INTERPRET" not in environment
    assert result.stdout.split() == ["False", "triton" if kernels_run else "torch"], result.stderr
    assert result.stderr.count("more host time") == n_warnings


@pytest.mark.cpu
def test_weights_on_another_gpu_are_replayed_there(c_launcher, monkeypatch):
    current, launched_on = [0], []

    class OnGpu1(torch.Tensor):
        is_cuda, get_device = True, lambda self: 1

    @contextlib.contextmanager
    def switch_to(gpu):
        current.append(gpu)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", switch_to)
    monkeypatch.setattr(torch_private, "current_device", lambda: current[-1], raising=False)
    monkeypatch.setattr(replay, "PLAIN_TYPES", {torch.Tensor, OnGpu1})
    monkeypatch.setattr(replay, "enter_context", lambda tensor: None)
    function, (x, *others) = replayed(product(0)), operands(256)
    function(x.as_subclass(OnGpu1), *others)
    c_launcher.side_effect = lambda *arguments: launched_on.append(current[-1])
    with mock.patch.object(launching, "_compile_and_run", None):
        function(x.as_subclass(OnGpu1), *others)
    assert launched_on == [1] and current == [0]


def test_without_a_name_of_triton_a_gpu_gets_the_pytorch_path():
    code = "import torch, triton.tools.ragged_tma as module\ndel module.load_ragged\n" + SCRIPT
    code += "print(safe_ragged._ops.backend._kernels().NAME)"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.split()[1:] == ["torch", "torch"], result.stderr
    assert result.stderr.count("slower PyTorch path") == 1 and "load_ragged" in result.stderr


@pytest.mark.cpu
@pytest.mark.parametrize(("capability", "name"), [((6, 0), "torch"), ((7, 5), "torch"), ((8, 0), "triton")])
def test_an_old_gpu_takes_the_pytorch_path(monkeypatch, capability, name):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capability)
    monkeypatch.setattr(backend, "_runs_kernels", backend._runs_kernels.__wrapped__)
    tensor = SimpleNamespace(dtype=torch.float16, is_cuda=True, device=torch.device("cuda", 0))
    assert name == backend.backend_for(tensor).NAME


def test_the_digest_sees_every_folder(tmp_path):
    source = tmp_path / "kernels" / "metadata" / "make.py"
    source.parent.mkdir(parents=True)
    digests = set()
    for text in ("a = 1", "a = 2"):
        source.write_text(text)
        digests.add(backend.source_digest(tmp_path))
    assert len(digests) == 2 and backend.build_name().endswith(backend.source_digest(ROOT / "safe_ragged"))
