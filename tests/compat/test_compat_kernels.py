"""Compiled calls of upstream's matmul, reduce and swiglu give its kernels what eager calls give them."""

import dataclasses
import inspect
import types
import weakref

import pytest
import torch

from safe_ragged import compat, make_ragged_tensor_metadata
from safe_ragged.compat import upstream as installation
from safe_ragged.compat.description import Description
from safe_ragged.compat.upstream import data_of
from tests.support.upstream import record_compat_launches, snapshot

pytest.importorskip("triton_kernels.matmul")

import triton
import triton_kernels.matmul as tk
import triton_kernels.swiglu as tk_swiglu
from triton_kernels.numerics import InFlexData, OutFlexData
from triton_kernels.numerics_details.mxfp import quantize_mxfp4_fn, quantize_mxfp8_fn
from triton_kernels.reduce import PostprocessFn
from triton_kernels.tensor import make_ragged_tensor_metadata_torch, wrap_torch_tensor

from tests.support.interpreter import pretend_gpu
from tests.support.upstream_block import random_mxfp4

SIZES, ROWS, K, N = [3, 0, 17, 5], 25, 128, 256
FP8 = torch.float8_e4m3fn
SWIGLU = tk.FnSpecs("swiglu", tk_swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2)
WITHOUT_SPLIT_K = tk.PrecisionConfig(enforce_bitwise_invariance=True)  # whose heuristic divides by the row count


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def ragged(sizes=SIZES, **options):
    metadata = make_ragged_tensor_metadata(torch.tensor(sizes), ROWS)
    return {"a": randn(ROWS, K), "b": randn(4, K, N), "bias": None, "a_ragged_metadata": metadata} | options


def dense(a, b, **options):
    return {"a": a, "b": b, "bias": None} | options


def indexed():
    return ragged(
        a=randn(7, K),
        bias=torch.randn(4, N),
        gather_indx=torch.randint(0, 7, (ROWS,), dtype=torch.int32),
        scatter_indx=torch.randperm(ROWS, dtype=torch.int32),
        betas=torch.rand(ROWS),
        gammas=torch.rand(ROWS),
        out_alpha=0.5,
    )


def mxfp4(swizzled=False, bare=False):
    b, scales = random_mxfp4(4, K, N, torch.get_default_device(), swizzled)
    if bare:
        b, scales = data_of(b), data_of(scales)
    return ragged(b=b, precision_config=tk.PrecisionConfig(b_mx_scale=scales, b_microblock_size=32))


def fp8():
    flex = tk.FlexCtx(
        lhs_data=InFlexData(FP8, torch.tensor([0.5])),
        rhs_data=InFlexData(FP8, torch.tensor([0.25])),
        out_data=OutFlexData(FP8, expected_scale=torch.tensor([2.0]), actual_scale=torch.tensor([1e-3])),
    )
    config = tk.PrecisionConfig(flex_ctx=flex, out_dtype=FP8, flexpoint_saturate_inf=True)
    return ragged(a=randn(ROWS, K, dtype=FP8), b=randn(4, N, K, dtype=FP8).mT, precision_config=config)


def mx_output(name, function, dtype, wrap):
    config = tk.PrecisionConfig(c_mx_scale=wrap(torch.zeros(ROWS, N // 32, dtype=torch.uint8)), out_dtype=dtype)
    return ragged(precision_config=config, epilogue=tk.Epilogue(tk.FnSpecs(name, function), effective_itemsize=6.0))


def accumulating():
    c = randn(ROWS, N)
    return ragged(c=c, c_acc_in=c)


def ragged_inner():
    metadata = make_ragged_tensor_metadata(torch.tensor(SIZES), ROWS)
    return dense(randn(32, ROWS), randn(ROWS, N), a_ragged_metadata=metadata, b_ragged_metadata=metadata)


def with_upstream_metadata():
    metadata = make_ragged_tensor_metadata_torch(torch.tensor(SIZES, dtype=torch.int32), ROWS)
    return ragged(a_ragged_metadata=dataclasses.replace(metadata, expected_slice_size=40))


def summed(**options):
    return {"x": randn(9, 4, 64), "dim": 1} | options


def masked_sum():
    return summed(mask=(torch.rand(9, 4, 1) < 0.6).expand(9, 4, 64), scale=torch.rand(9, 4, 1).expand(9, 4, 64))


def swiglu_with_scales():
    flex = tk_swiglu.FlexCtx(out_data=OutFlexData(FP8, torch.tensor([2.0]), torch.zeros(1)))
    return {"a": randn(9, 256, dtype=FP8), "alpha": 1.0, "precision_config": tk_swiglu.PrecisionConfig(None, flex)}


CASES = {
    "matmul-dense": lambda: dense(randn(ROWS, K), randn(K, N)),
    "matmul-batched": lambda: dense(randn(2, ROWS, K), randn(2, N, K).mT),
    "matmul-broadcast": lambda: dense(randn(ROWS, K), randn(2, K, N)),
    "matmul-one_batch": lambda: dense(wrap_torch_tensor(randn(ROWS, K)), randn(1, K, N)),
    "matmul-empty": lambda: dense(randn(0, K), randn(K, N), precision_config=WITHOUT_SPLIT_K),
    "matmul-indexed": indexed,
    "matmul-swiglu": lambda: ragged(fused_activation=tk.FusedActivation(SWIGLU, (1.702, float("inf")))),
    "matmul-float32": lambda: ragged(precision_config=tk.PrecisionConfig(out_dtype=torch.float32)),
    "matmul-fp8": fp8,
    "matmul-mxfp4": mxfp4,
    "matmul-mxfp4_bare": lambda: mxfp4(bare=True),
    "matmul-mxfp4_swizzled": lambda: mxfp4(swizzled=True),
    "matmul-mxfp8_output": lambda: mx_output("QUANTIZE_MXFP8", quantize_mxfp8_fn, FP8, wrap_torch_tensor),
    "matmul-mxfp4_output": lambda: mx_output("QUANTIZE_MXFP4", quantize_mxfp4_fn, torch.uint8, lambda t: t),
    "matmul-buffer": lambda: ragged([3, 0, 10, 5], c=randn(1, ROWS, N)),
    "matmul-accumulating": accumulating,
    "matmul-ragged_inner": ragged_inner,
    "matmul-upstream_metadata": with_upstream_metadata,
    "reduce-plain": lambda: summed(dim=-3, y_dtype=torch.float32),
    "reduce-masked": masked_sum,
    "reduce-buffer": lambda: summed(y=randn(9, 64), unpadded_batch_size=torch.tensor([5], dtype=torch.int32)),
    "reduce-swiglu": lambda: summed(postprocess_fn1=PostprocessFn(SWIGLU, (1.702, 7.0))),
    "reduce-mx_output": lambda: summed(y_has_mx=True, y_dtype=FP8),
    "swiglu-plain": lambda: {"a": randn(3, 5, 64), "alpha": 1.702, "precision_config": tk_swiglu.PrecisionConfig(7.0)},
    "swiglu-strided": lambda: CASES["swiglu-plain"]() | {"a": randn(5, 96)[:, :64]},
    "swiglu-scales": swiglu_with_scales,
}


def state(value):
    """Everything in the arguments, in which upstream changes tensors and fields."""
    if dataclasses.is_dataclass(value):
        return type(value), state(vars(value))
    return {name: state(item) for name, item in value.items()} if isinstance(value, dict) else snapshot(value)


def outcome(case, compile=lambda function: function, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        arguments = CASES[case]()
    function = getattr(compat, case.split("-")[0])
    result = compile(lambda arguments: function(**arguments))(arguments)
    return snapshot(result), state(arguments)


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
    assert launches or case == "matmul-empty"
    launches.clear()
    assert outcome(case, compile) == expected
    assert launches == expected_launches


@pytest.mark.parametrize("case", CASES)
def test_compiled_call_launches_what_eager_launches(case, launches, gpu_tracing):
    check_same_launches(case, compiler("aot_eager", dynamic=True), launches)


@pytest.mark.parametrize("case", ["matmul-swiglu", "matmul-mxfp4", "reduce-masked"])
def test_inductor_keeps_the_strides(case, launches):
    check_same_launches(case, compiler("inductor"), launches)


@pytest.mark.parametrize("case", CASES)
def test_fake_results_match_real_ones(case, launches, gpu_tracing):
    described = Description(CASES[case]())
    arguments = case.split("-")[0], described.text, described.tensors, described.sizes
    checks = (
        ["test_faketensor"] if any(t.dtype == FP8 for t in described.tensors) else ["test_faketensor", "test_schema"]
    )
    results = torch.library.opcheck(torch.ops.safe_ragged.call_upstream, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


ON_GPU = [
    pytest.param(case, marks=[pytest.mark.sanitize] if case in ("matmul-buffer", "reduce-buffer") else [])
    for case in CASES
]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_GPU)
def test_compiled_call_equals_eager_on_the_gpu(case):
    assert outcome(case, compiler("inductor"), "cuda") == outcome(case, device="cuda")


@pytest.mark.parametrize("name", installation.KERNELS)
def test_signature_is_upstreams(name):
    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        # Upstream reads None as its empty `InFlexData` or `OutFlexData`.
        return [(p.name, p.kind, None if dataclasses.is_dataclass(p.default) else p.default) for p in listed]

    assert parameters(getattr(compat, name)) == parameters(installation.found.functions[name])


def test_layers_share_a_graph_and_keep_their_own_tensors(launches, gpu_tracing):
    layers = [mxfp4(swizzled=True) for _ in range(3)]
    compiled = compiler("aot_eager")(lambda arguments: compat.matmul(**arguments))
    compiled(layers[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for layer in layers[1:]:
            compiled(layer)
            compat.matmul(**layer)
            assert launches[-2] == launches[-1] != launches[-3]


def test_a_changed_setting_is_not_served_by_a_stale_graph(launches, gpu_tracing):
    compiled = compiler("aot_eager", dynamic=True)(lambda arguments: compat.matmul(**arguments))
    for limit, allow_tf32 in [(7.0, True), (5.0, True), (5.0, False)]:
        activation, config = tk.FusedActivation(SWIGLU, (1.702, limit)), tk.PrecisionConfig(allow_tf32=allow_tf32)
        compiled(ragged(fused_activation=activation, precision_config=config))
        assert (launches[-1]["limit"], launches[-1]["ALLOW_TF32"]) == (limit, allow_tf32)


def test_constraints_apply_when_the_graph_runs(launches):
    compiled = compiler("aot_eager")(lambda arguments: compat.matmul(**arguments))
    for block_m in (32, 64):
        with tk.scoped_opt_flags_constraints({"block_m": block_m}):
            compiled(ragged())
        assert launches[-1]["BLOCK_M"] == block_m


def test_scratch_memory_outlives_only_an_eager_call(launches):
    """A CUDA graph's memory pool must not hold upstream's scratch buffer."""

    def keeps_scratch(function):
        function(fp8())  # takes the persistent kernel, for which upstream sets Triton's allocator
        scratch = weakref.ref(triton.runtime._allocation._allocator.get()(128, 128, 0))
        return scratch() is not None

    def eager(arguments):
        return compat.matmul(**arguments)

    assert [keeps_scratch(function) for function in (eager, compiler("aot_eager")(eager), eager)] == [True, False, True]


def test_a_local_triton_function_can_be_fused(launches, gpu_tracing):
    @triton.jit
    def scaled(x, factor):
        return x * factor

    activation = tk.FusedActivation(tk.FnSpecs("scaled", scaled, ("factor",)), (3,))
    compiler("aot_eager")(lambda arguments: compat.matmul(**arguments))(ragged(fused_activation=activation))
    assert launches[-1]["factor"] == 3
    assert "ACTIVATION_FN: tl.constexpr = scaled" in launches[-1]["kernel"]


def test_a_buffer_inside_a_larger_tensor_is_filled_and_its_neighbours_are_kept(launches):
    def fill(arguments, base):
        return compat.matmul(**arguments, c=base[:, 8 : 8 + N]).sum()

    arguments, base = ragged(), randn(ROWS, N + 16)
    expected = base.clone()
    assert compiler("aot_eager")(fill)(arguments, base) == fill(arguments, expected)
    assert torch.equal(base, expected)


def test_meta_tensors_give_shapes():
    with torch.device("meta"):
        result = compat.matmul(**ragged(fused_activation=tk.FusedActivation(SWIGLU, (1.0, 7.0))))
    assert (result.shape, result.dtype, result.is_meta) == ((ROWS, N // 2), torch.bfloat16, True)


def test_reduce_has_the_gradient_of_its_sum(launches):
    arguments = masked_sum() | {"unpadded_batch_size": torch.tensor([7], dtype=torch.int32)}
    x, grad = arguments["x"].requires_grad_(), randn(9, 64)
    compiler("aot_eager", dynamic=True)(lambda arguments: compat.reduce(**arguments)[0])(arguments).backward(grad)
    total = torch.where(arguments["mask"], x * arguments["scale"], 0).sum(1)
    torch.testing.assert_close(x.grad, torch.autograd.grad(total[:7], x, grad[:7].float())[0])


REFUSED = {
    "fused_comm": ("matmul", lambda: ragged(fused_comm=tk.FusedComm(torch.zeros(1), None, None))),
    "b requires a gradient": ("matmul", lambda: ragged(b=torch.nn.Parameter(randn(4, K, N)))),
    "gammas requires a gradient": ("matmul", lambda: ragged(gammas=torch.rand(ROWS, requires_grad=True))),
    "precision_config.report_quantization_err_fn": (
        "matmul",
        lambda: ragged(precision_config=tk.PrecisionConfig(report_quantization_err_fn=randn)),
    ),
    "scale requires a gradient": ("reduce", lambda: summed(scale=torch.rand(9, 4, 64, requires_grad=True))),
    "x_global_scale": ("reduce", lambda: summed(x=randn(9, 4, 64).requires_grad_(), x_global_scale=torch.ones(1))),
    "expected 3 dimensions": ("reduce", lambda: summed(x=randn(9, 4))),
    "a requires a gradient": ("swiglu", lambda: CASES["swiglu-plain"]() | {"a": randn(4, 64).requires_grad_()}),
    "routing_data": ("swiglu", lambda: CASES["swiglu-plain"]() | {"routing_data": types.SimpleNamespace()}),
}


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_named(message, fullgraph, launches):
    name, build = REFUSED[message]
    function = getattr(compat, name)
    compiled = torch.compile(lambda arguments: function(**arguments), fullgraph=fullgraph, backend="eager")
    expected = torch._dynamo.exc.Unsupported if fullgraph else (NotImplementedError, ValueError)
    with pytest.raises(expected, match=message):
        compiled(build())
    assert launches == []


def test_parameters_are_served_without_grad_mode(launches):
    with torch.no_grad():
        result = compiler("aot_eager")(lambda a: compat.matmul(**a))(ragged(b=torch.nn.Parameter(randn(4, K, N))))
    assert result.shape == (ROWS, N)
    assert len(launches) == 1
