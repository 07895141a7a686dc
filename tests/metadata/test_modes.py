"""Every entry point in every mode: compiled, dynamic, captured, fake and exported."""

import io

import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import safe_ragged
from safe_ragged import make_ragged_tensor_metadata, reference, remap_ragged_tensor_metadata
from safe_ragged._ops import backend
from tests.support import oracle

B = [3, 0, 17, 5]
ROW_COUNTS = [2, 3, 31, 32, 33, 64, 257, 1000]


class Metadata(torch.nn.Module):
    def forward(self, x, sizes, slice_map):
        made = make_ragged_tensor_metadata(sizes, x.shape[0])
        return made, remap_ragged_tensor_metadata(made, slice_map)

    @staticmethod
    def inputs(n, device):
        sizes = torch.randint(0, n // 3 + 2, (6,), device=device)
        return torch.empty(n, device=device), sizes, torch.randperm(6, device=device) - 1


class Routing(torch.nn.Module):
    def forward(self, logits, expert_map):
        weights, ids, routing = safe_ragged.topk_route(logits, 3)
        return weights, ids, routing, safe_ragged.route(ids, 4, expert_map=expert_map)

    @staticmethod
    def inputs(n, device):
        return torch.randn(n, 6, device=device), torch.randperm(6, device=device) - 1


class Experts(torch.nn.Module):
    def forward(self, x, router, w_up, w_down):
        weights, ids, routing = safe_ragged.topk_route(x[:, :4] + router, 2)
        rows = safe_ragged.ragged_matmul(x, w_up, routing.metadata, gather_indx=routing.gather_indx)
        fused = safe_ragged.moe_experts(x, ids, weights, w_up, w_down, activation=safe_ragged.ClampedSwiGLU())
        return rows, fused, safe_ragged.moe_experts(x, ids, weights, w_up[..., :8], w_down, activation=torch.relu)

    @staticmethod
    def inputs(n, device):
        return tuple(torch.randn(shape, device=device) for shape in ((n, 24), (4,), (4, 24, 16), (4, 8, 24)))


programs = pytest.mark.parametrize("program", [Metadata(), Routing(), Experts()], ids=lambda p: type(p).__name__)


# When PyTorch finds a graph in its cache, it evaluates the guards with Python's `max`, and that adds a guard.
uncached = torch._inductor.config.patch(fx_graph_cache=False)


def assert_same(got, expected):
    torch.testing.assert_close(tree_leaves(got), tree_leaves(expected), rtol=0, atol=0)


def counted(target, function, **options):
    counter = CompileCounterWithBackend("inductor" if target.log is None else "aot_eager")
    return torch.compile(function, backend=counter, **{"fullgraph": True, **options}), counter


@pytest.mark.sanitize
@programs
@uncached
def test_one_graph_for_all_row_counts(target, program):
    compiled = target.compile(program, dynamic=True)
    compiled(*program.inputs(3, target.device))  # unlike any other size, or they would share a symbol
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in [2, 33] if target.log and isinstance(program, Experts) else ROW_COUNTS:  # the interpreter is slow
            inputs = program.inputs(n, target.device)
            assert_same(compiled(*inputs), program(*inputs))


@pytest.mark.sanitize
@programs
@pytest.mark.parametrize("n", [0, 1])
def test_static_graph_in_inference_mode(target, program, n):
    with torch.inference_mode():
        inputs = program.inputs(n, target.device)
        assert_same(target.compile(program)(*inputs), program(*inputs))


@pytest.mark.sanitize
def test_compiled_make_is_one_launch_that_leaves_its_input_alone(target):
    sizes = target.tensor([3, 9, -4, 9, 17, 9, 50, 9], torch.int64)[::2]
    compiled, counter = counted(target, lambda s: make_ragged_tensor_metadata(s, 25))
    assert oracle.as_lists(compiled(sizes)) == oracle.metadata(B, 25)
    assert sizes._version == 0 and sizes.tolist() == [3, -4, 17, 50]
    sizes.copy_(target.tensor([8, 8, 0, 0]))
    assert oracle.as_lists(compiled(sizes)) == oracle.metadata([8, 8, 0, 0], 25)
    assert counter.frame_count == 1
    if target.log:
        assert target.log.launches == ["make_kernel"] * 2


@pytest.mark.parametrize("n_slices", [1, 4])
@uncached
def test_row_count_as_a_dynamic_int(target, n_slices):
    compiled, counter = counted(target, make_ragged_tensor_metadata, dynamic=True)
    for rows in ROW_COUNTS:
        sizes = B[:n_slices]
        assert oracle.as_lists(compiled(target.tensor(sizes), rows)) == oracle.metadata(sizes, rows)
    # One slice of up to 16 rows has a schedule of width 1, and PyTorch specialises every dimension of 1.
    assert counter.frame_count <= (2 if n_slices == 1 else 1)


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_data_dependent_row_count(target):
    def program(sizes, slice_map):
        made = make_ragged_tensor_metadata(sizes, sizes.sum().item())
        return made, remap_ragged_tensor_metadata(made, slice_map)

    compiled, counter = counted(target, program)
    for sizes in (B, [0, 0, 0, 0], [0, 1, 0, 0], [300, 2, 0, 90]):
        made, remapped = compiled(target.tensor(sizes), target.tensor([1, -1, 0, 2]))
        assert oracle.as_lists(made) == oracle.metadata(sizes, sum(sizes))
        assert oracle.as_lists(remapped) == oracle.remap(oracle.as_lists(made), [1, -1, 0, 2])
    assert counter.frame_count == 1


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_data_dependent_token_count(device):
    def program(x, *weights):
        return Experts()(x[x[:, 0] > 0], *weights)

    compiled = torch.compile(program, fullgraph=True)
    for n in (9, 9):
        inputs = Experts.inputs(n, device)
        assert_same(compiled(*inputs), program(*inputs))


def test_metadata_is_an_input_and_crosses_a_graph_break(target):
    def program(metadata, slice_map):
        remapped = remap_ragged_tensor_metadata(metadata, slice_map)
        torch._dynamo.graph_break()
        return remapped, remapped.block_schedule(16) + remapped.n_slices

    compiled, counter = counted(target, program, fullgraph=False, dynamic=True)
    for rows in (100, 300, 1000):
        inputs = make_ragged_tensor_metadata(target.tensor(B), rows), target.tensor([1, -1, 0, -1])
        assert_same(compiled(*inputs), program(*inputs))
    assert counter.frame_count == 2


def test_a_frame_that_dynamo_skips_still_gets_the_operator(target):
    @torch.compiler.disable(recursive=False)
    def skipped(sizes):
        return make_ragged_tensor_metadata(sizes, 25)

    metadata = target.compile(lambda sizes: skipped(sizes + 0), fullgraph=False)(target.tensor(B))
    assert oracle.as_lists(metadata) == oracle.metadata(B, 25)


def test_check_is_an_assertion_in_a_graph(device):
    def program(sizes, slice_map):
        return remap_ragged_tensor_metadata(make_ragged_tensor_metadata(sizes, 25, check=True), slice_map, check=True)

    compiled = torch.compile(program, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    good = torch.tensor(B, device=device), torch.tensor([1, -1, 0, -1], device=device)
    assert_same(compiled(*good), program(*good))
    # On the CPU, since a failed assertion on a GPU ends the process's use of it.
    with pytest.raises(RuntimeError, match="at most n_total_rows"):
        torch.compile(program, fullgraph=True, backend="aot_eager")(torch.tensor([40, 40, 0, 0]), torch.arange(4))
    with pytest.raises(RuntimeError, match="repeated"):
        torch.compile(program, fullgraph=True, backend="aot_eager")(torch.tensor(B), torch.tensor([1, 1, 0, 2]))


@programs
def test_meta_and_fake_tensors(device, program):
    def shapes(results):
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tree_leaves(results)]

    inputs = program.inputs(9, device)
    expected = shapes(program(*inputs))
    assert shapes(program(*[tensor.to("meta") for tensor in inputs])) == expected
    with FakeTensorMode() as mode:
        assert shapes(program(*map(mode.from_tensor, inputs))) == expected


@programs
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_captures_no_values(device, program, pre_dispatch):
    graph = make_fx(program, pre_dispatch=pre_dispatch)(*program.inputs(9, device))
    inputs = program.inputs(9, device)
    assert_same(graph(*inputs), program(*inputs))


def export(program, device, **options):
    inputs = program.inputs(9, device)
    shapes = [{0: torch.export.Dim("n")}, *[None] * (len(inputs) - 1)]
    return torch.export.export(program, inputs, dynamic_shapes=shapes, **options)


@programs
@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(target, program, strict):
    file = io.BytesIO()
    torch.export.save(export(program, target.device, strict=strict), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    for n in (2, 40):
        inputs = program.inputs(n, target.device)
        result, expected = loaded(*inputs), program(*inputs)
        assert [type(part) for part in result] == [type(part) for part in expected]
        assert_same(result, expected)


@pytest.mark.gpu
def test_aot_inductor(tmp_path):
    program = Experts()
    package = torch._inductor.aoti_compile_and_package(export(program, "cuda"), package_path=str(tmp_path / "p.pt2"))
    loaded = torch._inductor.aoti_load_package(package)
    for n in (2, 40, 5000):
        inputs = program.inputs(n, "cuda")
        assert_same(loaded(*inputs), program(*inputs))


@pytest.mark.gpu
@programs
def test_reduce_overhead(program):
    compiled = torch.compile(program, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        inputs = program.inputs(33, "cuda")
        assert_same(compiled(*inputs), program(*inputs))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@programs
@pytest.mark.parametrize("n", [1, 33, 3000])
def test_captured_graph_follows_its_inputs(program, n):
    """Capture also fails on any wait for the device."""
    static = program.inputs(n, "cuda")
    program(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = program(*static)
    for _ in range(3):
        for tensor, fresh in zip(static, program.inputs(n, "cuda"), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        assert_same(result, program(*static))


def test_a_cached_graph_does_not_outlive_the_code_that_it_inlined(monkeypatch):
    make, sizes, original = torch.compile(make_ragged_tensor_metadata), torch.tensor(B), reference.make_metadata
    assert make(sizes, 25).slice_sizes.tolist() == B
    torch.compiler.reset()
    monkeypatch.setattr(reference, "make_metadata", lambda *arguments: original(*arguments) + 1)
    monkeypatch.setattr(backend, "_DIGEST", "another release")
    assert make(sizes, 25).slice_sizes.tolist() == [size + 1 for size in B]


def test_forward_mode_derivatives_are_refused(target):
    x, *others = Experts.inputs(3, target.device)
    expected = Experts()(x, *others)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: Experts()(x, *others), (x,), (x,))
    with forward_ad.dual_level():
        assert_same(Experts()(x, *others), expected)  # no tangent, no refusal
        with pytest.raises(NotImplementedError, match="forward-mode"):
            safe_ragged.topk_route(forward_ad.make_dual(x, x), 2)


def test_a_lazily_negated_tensor(target):
    logits = torch.randn(3, 4, dtype=torch.cfloat, device=target.device).conj().imag
    assert_same(safe_ragged.topk_route(logits, 2), safe_ragged.topk_route(logits.resolve_neg(), 2))


def operator_samples(device):
    def floats(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    ids = torch.tensor([[0, 2], [-1, 2], [1, 0]], device=device)
    routing = safe_ragged.route(ids, 3)
    sizes, offs, block_offs, schedule = (getattr(routing.metadata, name).clone() for name in oracle.FIELDS)
    indices = routing.scatter_indx, routing.gather_indx, routing.row_indx
    w = floats(3, 6, 5).detach().mT.requires_grad_()
    layer = floats(3, 5), floats(3, 2), w, floats(3, 3, 5), floats(3, 6), floats(3, 5), ids, None
    return {
        "make_metadata": (sizes, 25, ""),
        "remap_metadata": (sizes, offs, block_offs, torch.tensor([1, -1, 0], device=device), schedule.shape[1], ""),
        "route": (ids, 3, None),
        "topk": (floats(3, 5), 2, "sigmoid", True, torch.randn(5, device=device)),
        "topk_route": (floats(3, 5), 2, "softmax", False, None),
        "ragged_matmul": (floats(3, 5), w, floats(3, 6), sizes, offs, schedule, routing.gather_indx, None),
        "combine": (floats(6, 5), floats(3, 2), *indices),
        "spread": (floats(3, 5), *indices[1:]),
        "sorted_experts": (layer[0], *layer[2:6], ids[2, [0, 1, 0]], "swiglu", 0.0, 0.0, True),
        "experts": (*layer, "swiglu", 0.0, 0.0, True),
    }


@pytest.mark.parametrize("name", operator_samples("cpu"))
def test_opcheck(target, name):
    results = torch.library.opcheck(getattr(torch.ops.safe_ragged, name).default, operator_samples(target.device)[name])
    assert set(results.values()) == {"SUCCESS"}
