"""Compiled calls of upstream's matmul, reduce and swiglu give its kernels what eager calls give them."""

import dataclasses
import types
import weakref
from unittest import mock

import pytest
import torch

from safe_ragged import compat
from safe_ragged.compat.description import Description
from safe_ragged.compat.upstream import found
from tests.support.upstream import record_compat_launches, snapshot

pytest.importorskip("triton_kernels")

import triton
import triton_kernels as tk

from tests.support import upstream_cases as cases
from tests.support.interpreter import pretend_gpu
from tests.support.upstream_block import HAS_OGS, HAS_ROUTING, MATMUL, fused_swiglu
from tests.support.upstream_cases import CASES, FP8, NAME, ROWS, B, C, Config, K, N, ragged, randn, summed


@pytest.fixture(autouse=True)
def _patched():
    compat.patch()
    yield
    compat.unpatch()


def matmul(arguments):
    return getattr(MATMUL, NAME)(**arguments)


def function_named(name):
    return getattr(getattr(tk, name), name)


def state(value):
    """Everything in the arguments, in which upstream changes tensors and fields."""
    if dataclasses.is_dataclass(value) or hasattr(value, "swizzle_block_shape"):
        return type(value), state(vars(value))
    return {name: state(item) for name, item in value.items()} if isinstance(value, dict) else snapshot(value)


def outcome(case, compile=lambda function: function, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        arguments = CASES[case]()
    function = function_named(case.split("-")[0])
    call = compile(lambda arguments: function(**arguments))
    # Upstream changes the config of an MX result, so a second call may differ from the first.
    results = [snapshot(call(arguments)) for _ in range(2 if "epilogue" in arguments else 1)]
    return results, state(arguments)


def compiler(backend, **options):
    return lambda function: torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.fixture
def launches(monkeypatch):
    return record_compat_launches(monkeypatch)


@pytest.fixture
def gpu_tracing():
    """With a GPU, Dynamo has its own way with Triton functions, and upstream picks Hopper's layouts."""
    with pretend_gpu():
        yield


def check_same_launches(case, compile, launches):
    expected, expected_launches = outcome(case), launches.copy()
    assert launches or case == f"{NAME}-empty"
    launches.clear()
    assert outcome(case, compile) == expected
    assert launches == expected_launches


@pytest.mark.parametrize("case", CASES)
def test_compiled_call_launches_what_eager_launches(case, launches, gpu_tracing):
    check_same_launches(case, compiler("aot_eager", dynamic=True), launches)


@pytest.mark.parametrize("case", sorted(CASES.keys() & {f"{NAME}-swiglu", f"{NAME}-mxfp4", "reduce-masked"}))
def test_inductor_keeps_the_strides(case, launches):
    check_same_launches(case, compiler("inductor"), launches)


@pytest.mark.parametrize("case", CASES)
def test_fake_results_match_real_ones(case, launches, gpu_tracing):
    given = CASES[case]()
    if case == "matmul_ogs-their_metadata":
        given["routing_data"].expt_hist = given["routing_data"].expt_data.slice_sizes
    described = Description(given)
    arguments = case.split("-")[0], described.text, described.tensors, described.sizes
    checks = (
        ["test_faketensor"] if any(t.dtype == FP8 for t in described.tensors) else ["test_faketensor", "test_schema"]
    )
    results = torch.library.opcheck(torch.ops.safe_ragged.call_upstream, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


ON_GPU = [pytest.param(case, marks=[pytest.mark.sanitize] if case.endswith("-buffer") else []) for case in CASES]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_GPU)
def test_compiled_call_equals_eager_on_the_gpu(case):
    assert outcome(case, compiler("inductor"), "cuda") == outcome(case, device="cuda")


@pytest.mark.skipif(not cases.HAS_SWIZZLED_OUTPUT, reason="needs upstream 3.8")
def test_the_metadata_in_a_layout_is_only_read():
    described = Description(cases.swizzled_output(is_ragged=True))
    assert [described.paths[index] for index in described.outputs] == ["precision_config.c_mx_scale.storage.data"]


def scales_from_a_sum(rows=None):
    if HAS_OGS:
        return cases.mx_output(rows=rows or ROWS // 2, call=cases.indexed)
    long = cases.dense(randn(ROWS, 8192), randn(8192, N))  # split-K
    return cases.mx_output(rows=rows or ROWS, call=lambda: long)


@pytest.mark.skipif(type(found).__name__ not in ("Triton36", "Triton37"), reason="needs upstream 3.6 or 3.7")
def test_scales_that_upstream_allocates_reach_the_config(launches, gpu_tracing):
    def scales(function, arguments):
        buffer = getattr(arguments["precision_config"], cases.C_SCALE)
        function(arguments)
        written = getattr(arguments["precision_config"], cases.C_SCALE)
        return written is buffer, written.tolist()

    compiled = compiler("aot_eager")(matmul)
    is_buffer, expected = scales(matmul, scales_from_a_sum())
    assert not is_buffer
    assert scales(compiled, scales_from_a_sum()) == (True, expected)
    with pytest.raises(ValueError, match=f"{cases.C_SCALE}: expected shape"):
        compiled(scales_from_a_sum(rows=2 * ROWS))


def test_layers_share_a_graph_and_keep_their_own_tensors(launches, gpu_tracing):
    layers = [cases.mxfp4(swizzled=True) for _ in range(3)]
    compiled = compiler("aot_eager")(matmul)
    compiled(layers[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for layer in layers[1:]:
            before = launches.copy()
            launches.clear()
            matmul(layer)
            expected = launches.copy()
            launches.clear()
            compiled(layer)
            assert launches == expected != before


def test_a_changed_setting_is_not_served_by_a_stale_graph(launches, gpu_tracing):
    compiled = compiler("aot_eager", dynamic=True)(matmul)
    for limit, allow_tf32 in [(7.0, True), (5.0, True), (5.0, False)]:
        config = Config(allow_tf32=allow_tf32, enforce_bitwise_invariance=True)
        compiled(ragged(fused_activation=fused_swiglu(limit), precision_config=config))
        assert (launches[-1]["limit"], launches[-1]["ALLOW_TF32"]) == (limit, allow_tf32)


def constrained(**constraints):
    flags = getattr(tk, f"{NAME}_details").opt_flags
    if hasattr(flags, "scoped_opt_flags_constraints"):
        return flags.scoped_opt_flags_constraints(constraints)
    return mock.patch.dict(flags._opt_flags_constraints, constraints)


def test_constraints_apply_when_the_graph_runs(launches):
    compiled = compiler("aot_eager")(matmul)
    for block_m in (32, 64):
        launches.clear()
        with constrained(block_m=block_m):
            compiled(ragged())
        assert launches[0]["BLOCK_M"] == block_m


def test_scratch_memory_outlives_only_an_eager_call(launches):
    """A CUDA graph's memory pool must not hold upstream's scratch buffer."""

    def keeps_scratch(function):
        function(cases.fp8())  # takes the persistent kernel, for which upstream sets Triton's allocator
        scratch = weakref.ref(triton.runtime._allocation._allocator.get()(128, 128, 0))
        return scratch() is not None

    assert [keeps_scratch(call) for call in (matmul, compiler("aot_eager")(matmul), matmul)] == [True, False, True]


def test_a_local_triton_function_can_be_fused(launches, gpu_tracing):
    @triton.jit
    def scaled(x, factor):
        return x * factor

    activation = MATMUL.FusedActivation(MATMUL.FnSpecs("scaled", scaled, ("factor",)), (3,))
    compiler("aot_eager")(matmul)(ragged(fused_activation=activation, precision_config=cases.WITHOUT_SPLIT_K))
    assert launches[-1]["factor"] == 3
    assert "ACTIVATION_FN: tl.constexpr = scaled" in launches[-1]["kernel"]


def test_a_buffer_inside_a_larger_tensor_is_filled_and_its_neighbours_are_kept(launches):
    def fill(arguments, base):
        return matmul(arguments | {C: base[None, :, 8 : 8 + N]}).sum()

    arguments, base = ragged(precision_config=cases.WITHOUT_SPLIT_K), randn(ROWS, N + 16)
    expected = base.clone()
    assert compiler("aot_eager")(fill)(arguments, base) == fill(arguments, expected)
    assert torch.equal(base, expected)


@pytest.mark.parametrize(
    "case", [case for case in ("matmul-indexed", "reduce-masked", "swiglu-plain") if case in CASES]
)
def test_the_public_functions_need_no_patch(case, launches):
    expected, expected_launches = outcome(case), launches.copy()
    launches.clear()
    compat.unpatch()
    public = getattr(compat, case.split("-")[0])
    assert outcome(case, lambda call: compiler("aot_eager")(lambda arguments: public(**arguments))) == expected
    assert launches == expected_launches


def test_meta_tensors_give_shapes():
    with torch.device("meta"):
        result = matmul(ragged(fused_activation=fused_swiglu()))
    assert (result.shape, result.dtype, result.is_meta) == ((ROWS, N // 2), torch.bfloat16, True)


@pytest.mark.skipif(HAS_ROUTING, reason="upstream 3.5 has no reduce")
def test_reduce_has_the_gradient_of_its_sum(launches):
    arguments, n_rows = cases.masked_sum() | cases.unpadded(7), 9 if HAS_OGS else 7
    x, grad = arguments["x"].requires_grad_(), randn(9, 64)
    compiler("aot_eager", dynamic=True)(lambda arguments: compat.reduce(**arguments)[0])(arguments).backward(grad)
    total = torch.where(arguments["mask"], x * arguments["scale"], 0).sum(1)
    torch.testing.assert_close(x.grad, torch.autograd.grad(total[:n_rows], x, grad[:n_rows].float())[0])


REFUSED = {
    f"{B} requires a gradient": (NAME, lambda: ragged(**{B: torch.nn.Parameter(randn(4, K, N))})),
    "gammas requires a gradient": (NAME, lambda: ragged(gammas=torch.rand(ROWS, requires_grad=True))),
    "precision_config.report_quantization_err_fn": (
        NAME,
        lambda: ragged(precision_config=Config(report_quantization_err_fn=randn)),
    ),
    "a requires a gradient": ("swiglu", lambda: cases.gated(a=randn(4, 64).requires_grad_())),
    "routing_data": ("swiglu", lambda: cases.gated(routing_data=types.SimpleNamespace())),
}
if not HAS_ROUTING:
    REFUSED |= {
        "fused_comm": (NAME, lambda: ragged(fused_comm=MATMUL.FusedComm(torch.zeros(1), None, None))),
        "scale requires a gradient": ("reduce", lambda: summed(scale=torch.rand(9, 4, 64, requires_grad=True))),
        "y_has_mx": ("reduce", lambda: summed(x=randn(9, 4, 64).requires_grad_(), y_has_mx=True)),
        "expected 3 dimensions": ("reduce", lambda: summed(x=randn(9, 4))),
    }


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_named(message, fullgraph, launches):
    name, build = REFUSED[message]
    function = function_named(name)
    compiled = torch.compile(lambda arguments: function(**arguments), fullgraph=fullgraph, backend="eager")
    expected = torch._dynamo.exc.Unsupported if fullgraph else (NotImplementedError, ValueError)
    with pytest.raises(expected, match=message):
        compiled(build())
    assert launches == []


def test_weights_whose_memory_was_freed_are_refused(launches):
    compiled, arguments = compiler("aot_eager")(matmul), ragged()
    compiled(arguments)
    launches.clear()
    arguments[B].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"an argument of {NAME}"):
        compiled(arguments)
    assert launches == []


def test_parameters_are_served_without_grad_mode(launches):
    with torch.no_grad():
        result = compiler("aot_eager")(matmul)(ragged(**{B: torch.nn.Parameter(randn(4, K, N))}))
    assert result.shape == (ROWS, N)
    assert launches
