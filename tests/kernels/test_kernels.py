"""What holds for the kernels as such: they compile for each GPU, and every shipped tile is right."""

import importlib
import pkgutil

import pytest
import torch

triton = pytest.importorskip("triton")

import safe_ragged.kernels  # noqa: E402
from safe_ragged import reference  # noqa: E402
from safe_ragged._core.gates import Gate, apply_gate  # noqa: E402
from safe_ragged._core.layouts import Slices  # noqa: E402
from safe_ragged.kernels.gates import activate  # noqa: E402
from safe_ragged.kernels.gemm import Problem, Rows, Sorted, Unsorted, sm90  # noqa: E402
from safe_ragged.kernels.gemm.kernel import Tiles  # noqa: E402
from safe_ragged.kernels.gemm.portable import batch, ragged, table, vector, weight_grad  # noqa: E402
from safe_ragged.weights import Projection  # noqa: E402
from tests.support.ahead_of_time import GPUS, compile_only  # noqa: E402
from tests.support.machine_code import registers_and_stack  # noqa: E402


@pytest.fixture
def portable(monkeypatch):
    """Without Hopper's kernels, which have tests of their own."""
    monkeypatch.setattr(sm90, "IS_KNOWN_RELEASE", False)


def all_kernel_names():
    found = pkgutil.walk_packages(safe_ragged.kernels.__path__, "safe_ragged.kernels.")
    modules = [importlib.import_module(module.name) for module in found if ".sm" not in module.name]
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


def metadata_and_routing(n_tokens, n_experts=128):
    logits = torch.zeros(n_tokens, n_experts, dtype=torch.bfloat16, requires_grad=True)
    weights, ids, routing = safe_ragged.topk_route(logits, 8)
    weights.sum().backward()
    safe_ragged.route(ids, n_experts)
    metadata = safe_ragged.make_ragged_tensor_metadata(routing.metadata.slice_sizes, 8 * n_tokens)
    safe_ragged.remap_ragged_tensor_metadata(metadata, torch.arange(n_experts))


def expert_layer(n_tokens, dtype=torch.bfloat16, train=True):
    layer = safe_ragged.MoE(256, 128, 4, 2, bias=True, dtype=dtype)
    with torch.set_grad_enabled(train):
        out = layer(torch.zeros(n_tokens, 256, dtype=dtype, requires_grad=True))
    if train:
        out.backward(torch.zeros_like(out))


def packed_matmul(n_rows, dtype, format, **options):
    w = safe_ragged.quantize(torch.zeros(4, 128, 256), format, **options)
    metadata = safe_ragged.make_ragged_tensor_metadata(torch.zeros(4, dtype=torch.int32), n_rows)
    return safe_ragged.ragged_matmul(torch.zeros(n_rows, 128, dtype=dtype, requires_grad=True), w, metadata)


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kernel_compiles_ahead_of_time(gpu, portable):
    with compile_only(gpu) as compiled:
        for n_tokens in (1, 64, 4096):
            metadata_and_routing(n_tokens)
        expert_layer(1, train=False)
        expert_layer(32, train=False)
        expert_layer(64, torch.float32, train=False)
        x, w, ids = torch.zeros(1, 256), torch.zeros(4, 256, 256).mT, torch.zeros(1, 2, dtype=torch.int64)
        safe_ragged.moe_experts(x, ids, x[:, :2], w, w[:, :128])
        safe_ragged.moe_experts(x, ids, x[:, :2], w.requires_grad_(), w, activation=torch.relu).sum().backward()
        lora = safe_ragged.LoRA(w[:, :128, :8], w[:, :8])
        with torch.no_grad():
            safe_ragged.moe_experts(x, ids, x[:, :2], w, w[:, :128], lora_down=lora)
        safe_ragged.moe_experts(x.half(), ids, x[:, :2], w.half(), w[:, :128].half(), lora_down=lora).sum().backward()
        expert_layer(4096)
        packed_matmul(4096, torch.bfloat16, "fp8", quantize_input=True)
        packed_matmul(8, torch.bfloat16, "mxfp4")
        packed_matmul(8, torch.bfloat16, "nvfp4")
        safe_ragged.kernels.gates.activate(x, Gate("swiglu"))
        packed_matmul(8, torch.float16, "int4", zero_points=True).backward(torch.zeros(8, 256).half())
    assert {kernel.name for kernel in compiled} == all_kernel_names()
    assert all(kernel.asm["hsaco" if gpu == "gfx942" else "cubin"] for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) <= GPUS[gpu][1]


def test_kernels_whose_layouts_are_fragile_do_not_spill(portable):
    """Remap of many slices, the flattened loop over untransposed matrices without TMA, and one token's way down."""
    x, ids = torch.zeros(80, 2048, dtype=torch.bfloat16), torch.zeros(80, 1, dtype=torch.int32)
    with compile_only("sm_90") as compiled:
        metadata = safe_ragged.make_ragged_tensor_metadata(torch.zeros(1024, dtype=torch.int32), 4096)
        safe_ragged.remap_ragged_tensor_metadata(metadata, torch.arange(1024))
        w_up, w_down = x.new_zeros(1, 2048, 1536), x.new_zeros(1, 768, 2048)
        safe_ragged.moe_experts(x, ids, x.new_zeros(80, 1), w_up, w_down)
        for hidden in (1024, 2048):
            w_up, w_down = x.new_zeros(8, 1024, hidden).mT, x.new_zeros(8, hidden, 512).mT
            safe_ragged.moe_experts(x.new_zeros(1, hidden), torch.arange(8)[None], x.new_zeros(1, 8), w_up, w_down)
    assert {"remap_kernel", "matmul_kernel", "token_matmul_kernel"} <= {kernel.name for kernel in compiled}
    assert [kernel.name for kernel in compiled if registers_and_stack(kernel)[1]] == []


def test_row_counts_cause_no_compilation():
    with compile_only("sm_90") as compiled:
        for rows in (0, 1, 2, 3, 31, 32, 33, 64, 257, 1000, 10**6):
            safe_ragged.make_ragged_tensor_metadata(torch.zeros(8, dtype=torch.int32), rows)
        assert len({kernel.hash for kernel in compiled}) == 1
        compiled.clear()
        for n_tokens in (4097, 4608, 5000, 8192):
            expert_layer(n_tokens, train=False)
        assert len({kernel.hash for kernel in compiled}) == len(compiled) // 4


DENSE = [entry for entry in table.tables()["sm90"] if entry[0].format == "dense16"]
SHIPPED = sorted({(problem.kernel, problem.k_major, choice) for problem, choice in DENSE})


@pytest.mark.cpu
@pytest.mark.parametrize(("kernel", "k_major", "choice"), SHIPPED, ids=str)
def test_every_shipped_tile(kernels, kernel, k_major, choice):
    """In the interpreter, on widths that suit TMA but are no multiple of a tile, with products that are exact."""
    device = kernels.device

    def integers(*shape):
        return torch.randint(-1, 2, shape, device=device).bfloat16()

    metadata = safe_ragged.make_ragged_tensor_metadata(kernels.tensor([131, 0, 9]), 150)
    slices = Slices(metadata.slice_sizes, metadata.slice_offs, metadata.block_schedule_data, metadata.block_offs_data)
    x, bias, gather = integers(150, 80), integers(3, 288), torch.randint(-1, 150, (150,), device=device).int()
    w = integers(3, 288, 80).mT if k_major else integers(3, 80, 288)
    gates = Gate("swiglu"), Gate("clamped_swiglu", 1.702, 7.0)
    projection, spans = Projection(w, bias), (slices.sizes, slices.offs)
    problem = Problem(Rows(x, of_tokens=True), projection, Sorted(slices, 150, gather))
    if kernel in ("matmul", "gathered"):
        problem = problem._replace(x=Rows(x, of_tokens=kernel == "gathered"), zero_rest=True)
        got = ragged.KERNEL.launch(problem, choice).rows.values
        assert torch.equal(got, reference.ragged_matmul(x, projection, *spans, problem.gather))
    elif kernel == "weight_grad":
        grad = integers(150, 288)
        x[140:] = grad[140:] = torch.nan
        _, expected, _ = reference.ragged_matmul_backward(grad, x, projection, *spans, None, (False, True, False))
        problem = problem._replace(x=Rows(x), projection=Projection(torch.empty_like(w)), grad=Rows(grad))
        assert torch.equal(weight_grad.KERNEL.launch(problem, choice).rows.values, expected)
    elif kernel == "gated":
        expected = reference.ragged_matmul(x, projection, *spans, gather)
        for gate in gates:
            result = ragged.KERNEL.launch(problem._replace(gate=gate, save=True), choice)
            assert torch.equal(result.saved, expected)
            hidden = apply_gate(expected[:140].float(), gate).bfloat16()
            torch.testing.assert_close(result.rows.values[:140], hidden)
    else:
        pre, is_masked = (x[:2, None] @ w[[2, 0]])[:, 0] + bias[[2, 0]], kernel.endswith("batch")
        problem = Problem(Rows(x[:2]), projection, Unsorted(kernels.tensor([[2], [0]]), None, is_masked))
        for gate in gates if kernel.startswith("gated") else [None]:
            got = (batch if is_masked else vector).KERNEL.launch(problem._replace(gate=gate), choice).rows.values
            expected = pre if gate is None else apply_gate(pre.float(), gate).bfloat16()
            torch.testing.assert_close(got, expected)


def test_the_exact_gelu_has_the_precision_of_float32(kernels):
    sizes = torch.cat([torch.linspace(0, 9, 2000), torch.logspace(-30, 38, 500)])
    gating = torch.stack([sizes, -sizes])
    got = activate(torch.cat([gating, torch.ones_like(gating)], 1).to(kernels.device), Gate("geglu")).cpu()
    expected = gating.double() * torch.special.ndtr(gating.double())
    assert ((got - expected).abs() <= 2e-7 * torch.maximum(expected, sizes.clamp(max=1))).all()


@pytest.mark.gpu
def test_a_tile_that_exceeds_shared_memory_runs_with_fewer_stages():
    metadata = safe_ragged.make_ragged_tensor_metadata(torch.tensor([150], device="cuda"), 150)
    slices = Slices(metadata.slice_sizes, metadata.slice_offs, metadata.block_schedule_data, metadata.block_offs_data)
    x, w = (torch.randint(-1, 2, shape, device="cuda").bfloat16() for shape in ((150, 256), (1, 256, 128)))
    for _ in range(2):
        got = ragged.KERNEL.launch(Problem(Rows(x), Projection(w), Sorted(slices, 150)), Tiles(128, 128, 128, 4, 5))
        assert torch.equal(got.rows.values, x @ w[0])
