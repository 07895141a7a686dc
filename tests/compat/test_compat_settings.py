"""Traced code that changes upstream's global settings gives each call what eager code gives it, and leaves the same."""

import contextvars
import dataclasses
import importlib
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from safe_ragged import compat
from safe_ragged.compat.upstream import found
from tests.support.upstream import record_compat_launches

pytest.importorskip("triton_kernels")

from tests.support import upstream_cases as cases
from tests.support.upstream_block import MATMUL
from tests.support.upstream_cases import NAME

FLAGS = importlib.import_module(f"triton_kernels.{NAME}_details.opt_flags")
REDUCE = found.modules.get("reduce")
HAS_VARIABLES = isinstance(FLAGS._opt_flags_constraints, contextvars.ContextVar)


def needs(module, name):
    return pytest.mark.skipif(not hasattr(module, name), reason=f"this upstream has no {name}")


@pytest.fixture
def launches(monkeypatch):
    """The test starts patched and without settings, and those that it makes end with it."""
    for module, name in found.settings.values():
        held = getattr(module, name)
        if isinstance(held, contextvars.ContextVar):
            monkeypatch.setattr(module, name, contextvars.ContextVar(name, default=None))
        else:
            monkeypatch.setattr(module, name, {} if isinstance(held, dict) else held)
    compat.patch()
    yield record_compat_launches(monkeypatch)
    compat.unpatch()


def operands():
    return cases.randn(cases.ROWS, cases.K), cases.randn(cases.K, cases.N)


def multiply(a, b):
    return getattr(MATMUL, NAME)(a, b, None, precision_config=cases.WITHOUT_SPLIT_K)


def multiply_unpatched(a, b):
    return found.functions[NAME](a, b, None, precision_config=cases.WITHOUT_SPLIT_K)


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def tiles(launches):
    pairs = [(launch["BLOCK_M"], launch["BLOCK_K"]) for launch in launches]
    launches.clear()
    return pairs


def three_updates(a, b):
    results = []
    for block_m in (32, 16, 32):
        FLAGS.update_opt_flags_constraints({"block_m": block_m})
        results.append(multiply(a, b))
    return results


def update_then_reset(a, b):
    first = multiply(a, b)
    FLAGS.update_opt_flags_constraints({"block_m": 64})
    second = multiply(a, b)
    FLAGS.reset_opt_flags_constraints()
    third = multiply(a, b)
    FLAGS.update_opt_flags_constraints({"block_m": 16})
    return first, second, third, multiply(a, b)


def nested_scopes(a, b):
    with FLAGS.scoped_opt_flags_constraints({"block_m": 64}):
        with FLAGS.scoped_opt_flags_constraints({"block_k": 32}):
            first = multiply(a, b)
        second = multiply(a, b)
    return first, second, multiply(a, b)


def break_inside_a_scope(a, b):
    with FLAGS.scoped_opt_flags_constraints({"block_m": 64}):
        first = multiply(a, b)
        second = torch.compiler.disable(multiply)(a, b)
    return first, second, multiply(a, b)


def break_between_updates(a, b):
    FLAGS.update_opt_flags_constraints({"block_m": 64})
    first = multiply(a, b)
    torch.compiler.disable(FLAGS.update_opt_flags_constraints)({"block_k": 32})
    second = multiply(a, b)
    FLAGS.update_opt_flags_constraints({"block_m": 16})
    return first, second, multiply(a, b)


def idle_sms(a, b):
    set_idle_sms = getattr(MATMUL, f"{NAME}_set_idle_sms", None) or FLAGS.set_idle_sms
    FLAGS.update_opt_flags_constraints({"is_persistent": True, "block_m": 16})
    set_idle_sms(131)
    first = multiply(a, b)
    set_idle_sms(129)
    return first, multiply(a, b)


SCOPED = needs(FLAGS, "scoped_opt_flags_constraints")


@pytest.mark.parametrize(
    "function",
    [
        three_updates,
        update_then_reset,
        idle_sms,
        break_between_updates,
        pytest.param(nested_scopes, marks=SCOPED),
        pytest.param(break_inside_a_scope, marks=SCOPED),
    ],
)
def test_compiled_code_launches_what_eager_code_launches(function, launches):
    """A second call starts from what the first has left, and so does an eager call after them."""

    def history(function):
        FLAGS.reset_opt_flags_constraints()
        FLAGS.update_opt_flags_constraints({"block_k": 128})
        launches.clear()
        function(*given), function(*given), multiply(*given)
        return launches.copy()

    given = operands()
    expected = history(function)
    assert len({(launch["BLOCK_M"], launch["BLOCK_K"], launch["grid"]) for launch in expected}) > 1
    assert history(compiled(function, fullgraph="break" not in function.__name__)) == expected


def test_a_constraint_may_follow_the_row_count(launches):
    """As vLLM's does."""

    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    def layer(a, b):
        FLAGS.update_opt_flags_constraints({"block_m": max(16, min(len(a) // 16 * 16, 32))})
        return multiply(a, b)

    for n_rows in (100, 20, 40, 17):
        layer(cases.randn(n_rows, cases.K), operands()[1])
    assert [block_m for block_m, _ in tiles(launches)] == [32, 16, 32, 16]


def test_flags_that_are_set_whole(launches, monkeypatch):
    chosen, choose, given = [], MATMUL.make_opt_flags, operands()
    monkeypatch.setattr(MATMUL, "make_opt_flags", lambda *a, **k: chosen.append(choose(*a, **k)) or chosen[-1])
    multiply(*given)
    own = dataclasses.replace(chosen[0], block_m=64, block_k=32)

    def layer(a, b):
        first = multiply(a, b)
        FLAGS.set_opt_flags(own)
        return first, multiply(a, b)

    (default,) = tiles(launches)
    compiled(layer)(*given), multiply(*given)
    assert tiles(launches) == [default, (64, 32), (64, 32)]


@needs(REDUCE, "scoped_opt_flags")
def test_the_flags_of_reduce(launches):
    def sums(x):
        with REDUCE.scoped_opt_flags(REDUCE.OptFlags(2, 16, 16, 1, False)):
            first = REDUCE.reduce(x, 1)[0]
        return first, REDUCE.reduce(x, 1)[0]

    x = cases.randn(9, 4, 64)
    sums(x), compiled(sums)(x)
    assert launches[2:] == launches[:2] and launches[0]["BLOCK_S0"] == 2 != launches[1]["BLOCK_S0"]


def test_unpatch_keeps_what_compiled_code_has_set(launches):
    compiled(update_then_reset)(*operands())
    compat.unpatch()
    multiply_unpatched(*operands())
    assert tiles(launches)[-1][0] == 16


@pytest.mark.skipif(NAME != "matmul", reason="needs upstream 3.7")
def test_the_public_matmul_needs_no_patch(launches):
    """Dynamo then breaks the graph at a `ContextVar`."""

    def layer(a, b):
        FLAGS.update_opt_flags_constraints({"block_m": 64})
        first = compat.matmul(a, b, None, precision_config=cases.WITHOUT_SPLIT_K)
        FLAGS.update_opt_flags_constraints({"block_m": 16})
        return first, compat.matmul(a, b, None, precision_config=cases.WITHOUT_SPLIT_K)

    compat.unpatch()
    compiled(layer, fullgraph=not HAS_VARIABLES)(*operands())
    assert [block_m for block_m, _ in tiles(launches)] == [64, 16]


@pytest.mark.skipif(not HAS_VARIABLES, reason="this upstream has one setting for all threads")
def test_settings_stay_with_their_thread_and_context(launches):
    FLAGS.update_opt_flags_constraints({"block_k": 32})
    given, layer = operands(), compiled(three_updates)
    multiply(*given)
    (before,) = tiles(launches)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.copy_context().run, layer, *given).result()
    multiply(*given)
    assert tiles(launches) == [(32, 32), (16, 32), (32, 32), before]
    FLAGS.update_opt_flags_constraints({"block_m": 64})
    layer(*given)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(FLAGS._opt_flags_constraints.get).result() is None


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_settings_of_each_call(strict, launches):
    """A call that was traced without any takes those of the process that runs it."""

    class Layer(torch.nn.Module):
        def forward(self, a, b):
            return multiply(a, b), three_updates(a, b)

    torch.export.save(torch.export.export(Layer(), operands(), strict=strict), file := io.BytesIO())
    compat.unpatch()
    FLAGS.reset_opt_flags_constraints()
    FLAGS.update_opt_flags_constraints({"block_m": 64})
    torch.export.load(io.BytesIO(file.getvalue())).module()(*operands())
    multiply_unpatched(*operands())
    assert [block_m for block_m, _ in tiles(launches)] == [64, 32, 16, 32, 64]
