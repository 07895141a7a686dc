"""`patch` and `unpatch`: which names they reach, and which signatures the new functions have."""

import functools
import importlib
import inspect
import shutil
import sys
import types

import pytest
import torch

from safe_ragged import compat
from safe_ragged.compat.upstream import found
from tests.support.upstream import record_compat_launches

pytest.importorskip("triton_kernels")

import triton_kernels as tk

from tests.support.upstream_block import HAS_OGS, HAS_ROUTING, MATMUL
from tests.support.upstream_cases import NAME, ROWS, N, gated, ragged, summed


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    compat.unpatch()


def bound(name):
    return getattr(found.modules[found.served[name].module], name)


def model_module(monkeypatch, name):
    """A module that imports from upstream by name, as gpt-oss's does."""
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec(f"from triton_kernels.topk import topk\nfrom triton_kernels.{NAME} import {NAME} as product", vars(module))
    return module


def test_every_served_function_is_there():
    assert found.functions.keys() == found.served.keys()
    assert ({"routing", "routing_from_bitmatrix", "compute_expt_data"} <= found.functions.keys()) == HAS_ROUTING


def test_patch_and_unpatch_may_be_called_twice():
    constructor = MATMUL.PrecisionConfig.__init__
    compat.patch()
    compat.patch(tk)
    assert compat.status().patched
    assert not any(bound(name) is function for name, function in found.functions.items())
    assert getattr(MATMUL, "reduce", None) is found.functions.get("reduce")  # split-K calls it
    compat.unpatch()
    compat.unpatch()
    assert {name: bound(name) for name in found.functions} == found.functions
    assert (MATMUL.PrecisionConfig.__init__, compat.status().patched) == (constructor, False)


def test_the_order_of_imports_does_not_matter(monkeypatch):
    early = model_module(monkeypatch, "early_model")
    compat.patch()
    late = model_module(monkeypatch, "late_model")
    assert (early.topk, early.product) == (late.topk, late.product) == (bound("topk"), bound(NAME))
    assert early.topk is not found.functions["topk"]
    compat.unpatch()
    assert (early.topk, early.product) == (found.functions["topk"], found.functions[NAME])
    assert (late.topk, late.product) == ((early.topk, early.product) if HAS_OGS else (compat.topk, compat.matmul))


def held_in(place, function):
    if place == "closure":
        return lambda logits: function(logits, 2)
    if place == "default":
        return lambda logits, held=function: held(logits, 2)
    holder = torch.nn.Module() if place == "module" else types.SimpleNamespace()
    holder.call = functools.partial(function, k=2)
    return lambda logits: holder.call(logits)


@pytest.mark.parametrize("place", ["closure", "default", "module", "object"])
def test_a_function_that_was_put_away_before_the_patch_compiles(place):
    call = held_in(place, tk.topk.topk)
    compat.patch()
    chosen = torch.compile(call, fullgraph=True, backend="aot_eager")(torch.tensor([[0.0, 5, 1, 4]]))
    assert (chosen[1] if HAS_ROUTING else chosen.indx).tolist() == [[1, 3]]


def test_a_matmul_that_was_put_away_before_the_patch_compiles(monkeypatch):
    layer = torch.nn.Module()
    layer.product = getattr(MATMUL, NAME)
    compat.patch()
    launches = record_compat_launches(monkeypatch)
    result = torch.compile(lambda given: layer.product(**given), fullgraph=True, backend="aot_eager")(ragged())
    assert launches and result.shape == (ROWS, N)
    monkeypatch.undo()
    compat.unpatch()
    assert vars(layer.product) == {}


def test_unpatch_keeps_what_someone_else_has_bound(monkeypatch):
    module = model_module(monkeypatch, "model")
    compat.patch()
    module.topk = torch.topk
    compat.unpatch()
    assert module.topk is torch.topk


def test_a_lazy_module_stays_unloaded(tmp_path, monkeypatch):
    (tmp_path / "lazy.py").write_text("raise SystemExit")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    module = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    monkeypatch.setitem(sys.modules, "lazy", module)
    compat.patch()
    compat.unpatch()
    assert type(module) is not types.ModuleType


@pytest.mark.parametrize("name", found.functions)
def test_the_parameters_are_upstreams(name):
    def parameters(function):
        return [p.name for p in inspect.signature(function).parameters.values() if p.kind is not p.KEYWORD_ONLY]

    compat.patch()
    assert parameters(bound(name)) == parameters(found.functions[name])
    unserved = set(parameters(bound(name))) - set(found.served[name].parameters.split())
    assert unserved <= {"all_gather", "fused_comm"}


@pytest.mark.skipif(HAS_ROUTING, reason="upstream 3.5 has no reduce")
def test_positional_arguments_bind_as_in_upstream(monkeypatch):
    launches = record_compat_launches(monkeypatch)
    call = inspect.signature(tk.reduce.reduce).bind(**summed(y_dtype=torch.float32))
    call.arguments["postprocess_fn1"] = tk.reduce.PostprocessFn(
        MATMUL.FnSpecs("swiglu", tk.swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2), (1.702, 7.0)
    )
    call.apply_defaults()
    found.functions["reduce"](*call.args)
    compat.patch()
    total, _ = tk.reduce.reduce(*call.args)
    assert (total.shape, total.dtype, launches[0]) == ((9, 32), torch.float32, launches[1])


@pytest.mark.skipif(HAS_ROUTING, reason="upstream 3.5 has no reduce")
def test_a_parameter_that_the_release_lacks_is_refused_by_name():
    if "y_microblock_size" in found.signatures["reduce"].names:
        pytest.skip("needs upstream 3.6 or 3.7")
    with pytest.raises(TypeError, match=r"y_microblock_size: reduce of triton_kernels .* has no such parameter"):
        compat.reduce(**summed(y_microblock_size=16))


def test_patch_lets_traced_code_build_upstreams_settings():
    def build(x):
        flex = MATMUL.FlexCtx(rhs_data=tk.numerics.InFlexData(scale=x + 1))
        return MATMUL.PrecisionConfig(flex_ctx=flex).flex_ctx.rhs_data.scale, tk.swiglu.PrecisionConfig(7)

    expected = build(torch.ones(1))
    compat.patch()
    assert build(torch.ones(1)) == expected
    assert torch.compile(build, fullgraph=True, backend="eager")(torch.ones(1)) == expected


@pytest.mark.parametrize(
    ("package", "error", "message"),
    [
        ("no_such_package", ImportError, "no_such_package is not installed"),
        (torch.nn, ImportError, "torch.nn is older than Triton 3.5, or an unrelated package"),
        (3, TypeError, "package: expected a module or its name, got int"),
    ],
)
def test_what_is_no_upstream_is_refused(package, error, message):
    with pytest.raises(error, match=message):
        compat.patch(package)
    assert not compat.status().patched


@pytest.fixture(scope="module")
def renamed(tmp_path_factory):
    """The installed upstream under another name, as on the Hub, with an option that no release has."""
    root = tmp_path_factory.mktemp("copies")
    for source in shutil.copytree(tk.__path__[0], root / "hub_kernels").rglob("*.py"):
        text = source.read_text().replace("triton_kernels", "hub_kernels")
        source.write_text(text.replace("config, routing_data=None):", "config, routing_data=None, novel=None):"))
    with pytest.MonkeyPatch.context() as context:
        context.syspath_prepend(root)
        yield importlib.import_module("hub_kernels")


def test_a_copy_under_another_name_compiles_with_its_own_kernels(renamed, monkeypatch):
    compat.patch(renamed)
    assert bound("swiglu") is found.functions["swiglu"]
    launches = record_compat_launches(monkeypatch, "hub_kernels")

    def layer(x):
        chosen = renamed.topk.topk(x[0], 2)
        mask = chosen[2] if HAS_ROUTING else chosen.mask
        return renamed.swiglu.swiglu(x, 1.702, renamed.swiglu.PrecisionConfig(7.0)), mask

    x = gated()["a"]
    (expected, bits), (actual, mask) = layer(x), torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert (actual.tolist(), launches[1]) == (expected.tolist(), launches[0])
    assert (type(mask).__module__, mask.data.tolist()) == ("hub_kernels.tensor", bits.data.tolist())
    compat.unpatch()
    assert renamed.topk.topk.__code__.co_filename == renamed.topk.__file__


def test_a_parameter_that_a_release_adds_works_eagerly_and_is_named_when_traced(renamed, monkeypatch):
    compat.patch("hub_kernels")
    launches = record_compat_launches(monkeypatch, "hub_kernels")
    arguments = gated()["a"], 1.702, renamed.swiglu.PrecisionConfig(7.0), None
    assert renamed.swiglu.swiglu(*arguments, 3).shape == (3, 5, 32)
    compiled = torch.compile(lambda *given: renamed.swiglu.swiglu(*given), fullgraph=True, backend="eager")
    compiled(*arguments, None)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="novel: swiglu has this option only in eager mode"):
        compiled(*arguments, 3)
    assert len(launches) == 2


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((1, 2, 3, 4, 5, 6), {}, "swiglu: expected at most 5 arguments, got 6"),
        ((1, 2, 3), {"beta": 1}, "beta: swiglu of hub_kernels .* has no such parameter"),
        ((1, 2, 3), {"alpha": 1}, "alpha: swiglu got it both by position and by name"),
        ((1, 2), {}, "precision_config: swiglu requires this argument"),
    ],
)
def test_a_call_that_does_not_fit_the_signature_is_refused(args, kwargs, message, renamed):
    compat.patch(renamed)
    with pytest.raises(TypeError, match=message):
        renamed.swiglu.swiglu(*args, **kwargs)
