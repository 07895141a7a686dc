"""Blocks that know only upstream's API compile whole after `patch()`: one of ours, and gpt-oss's own."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from safe_ragged import compat
from tests.support.upstream import record_compat_launches

pytest.importorskip("triton_kernels")

from tests.support.interpreter import pretend_gpu
from tests.support.upstream_block import HAS_ROUTING, WEIGHT_FORMATS, UpstreamBlock

SMALL = {"n_experts": 8, "hidden": 128, "inner": 128}
HAS_GPT_OSS = HAS_ROUTING and importlib.util.find_spec("gpt_oss") is not None
needs_gpt_oss = pytest.mark.skipif(not HAS_GPT_OSS, reason="needs gpt-oss and upstream 3.5")
GPT_OSS = pytest.param("gpt-oss", marks=needs_gpt_oss)

if HAS_GPT_OSS:
    from tests.support.upstream_gpt_oss import GptOssBlock, moe


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield
    compat.unpatch()


@pytest.fixture
def launches(monkeypatch):
    compat.patch()
    return record_compat_launches(monkeypatch)


def make_block(weights, device, **shape):
    return GptOssBlock(device, **shape) if weights == "gpt-oss" else UpstreamBlock(weights, device, **shape)


def small_block(weights):
    with pretend_gpu():
        return make_block(weights, "cpu", **SMALL)


def tokens(n_tokens, block):
    return torch.randn(n_tokens, len(block.router), dtype=torch.bfloat16, device=block.router.device)


def launches_of(function, x, launches):
    launches.clear()
    return function(x).tolist(), launches.copy()


@pytest.mark.parametrize("weights", ["mxfp4", GPT_OSS])
def test_one_graph_serves_all_layers_and_token_counts(weights, launches, kernels):
    blocks = [small_block(weights) for _ in range(2)]
    compiled = [torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager") for block in blocks]
    with pretend_gpu():
        for block in blocks:  # up to 3.7, an eager call swaps the scales for a view of them, on which Dynamo guards
            block(tokens(5, block))
        compiled[0](tokens(5, blocks[0]))
        for layer, n_tokens in [(0, 2), (1, 8), (0, 33), (1, 257)]:
            x = tokens(n_tokens, blocks[layer])
            with torch.compiler.set_stance("fail_on_recompile"):
                assert launches_of(compiled[layer], x, launches) == launches_of(blocks[layer], x, launches)


def test_inductor_launches_what_eager_launches(launches):
    block = small_block("bf16")
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for n_tokens in (5, 33):
        x = tokens(n_tokens, block)
        assert launches_of(compiled, x, launches) == launches_of(block, x, launches)


@needs_gpt_oss
def test_gpt_oss_compiles_as_a_bare_function_without_its_fused_activation(launches):
    block = small_block("gpt-oss")
    x = tokens(5, block)
    compiled = torch.compile(moe.moe, fullgraph=True, dynamic=True, backend="aot_eager")
    expected, actual = (
        launches_of(lambda x, function=function: function(x, *block.arguments(), fused_act=False), x, launches)
        for function in (moe.moe, compiled)
    )
    assert actual == expected


@pytest.mark.parametrize("weights", ["mxfp4", GPT_OSS])
def test_cuda_graphs_would_not_copy_the_weights(weights, launches):
    copied = []

    def backend(graph, inputs):
        for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
            if isinstance(value, torch.Tensor) and not node.meta["tensor_dict"].get("_dynamo_static_input_type"):
                copied.append(value.dtype)
        return graph

    block = small_block(weights)
    torch.compile(block, fullgraph=True, dynamic=True, backend=backend)(tokens(5, block))
    assert copied == [torch.bfloat16]  # the tokens


LOAD = """
import sys, pytest, torch
from tests.support.upstream import load_upstream, record_compat_launches
load_upstream()
launches = record_compat_launches(pytest.MonkeyPatch())
x, expected = torch.load(sys.argv[1] + "/io.pt", weights_only=False)
assert (torch.export.load(sys.argv[1] + "/block.pt2").module()(x).tolist(), launches) == expected
"""


def test_an_exported_block_runs_in_a_fresh_process(launches, tmp_path):
    block = small_block("mxfp4")
    program = torch.export.export(block, (tokens(5, block),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, tmp_path / "block.pt2")
    x = tokens(9, block)
    torch.save((x, launches_of(block, x, launches)), tmp_path / "io.pt")
    done = subprocess.run([sys.executable, "-c", LOAD, str(tmp_path)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def assert_same_output(actual, expected):
    """The two softmax kernels may round a routing weight to neighbouring bfloat16 values. All else is bit for bit."""
    assert expected.isfinite().all()
    assert expected.std() > 0.05
    assert (actual == expected).float().mean() > 0.9
    torch.testing.assert_close(actual, expected, rtol=0, atol=2**-6 * expected.abs().max().item())


def unpatched_outputs(weights, token_counts):
    block = make_block(weights, "cuda")
    inputs = [tokens(n_tokens, block) for n_tokens in token_counts]
    pairs = [(x, block(x)) for x in inputs]
    compat.patch()
    return block, pairs


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [*WEIGHT_FORMATS, GPT_OSS])
def test_compiled_block_equals_unpatched_eager(weights):
    block, pairs = unpatched_outputs(weights, (48, 64, 2048))
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    compiled(pairs[0][0])
    for x, expected in pairs:
        assert torch.equal(block(x), expected)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_output(compiled(x), expected)


@pytest.mark.gpu
def test_block_replays_as_a_cuda_graph():
    block, pairs = unpatched_outputs(GPT_OSS, [64] * 4 + [48] * 4)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, mode="reduce-overhead")
    counters.clear()
    for x, expected in pairs:
        assert_same_output(compiled(x), expected)
    assert counters["inductor"]["cudagraph_skips"] == 0

    # A replay runs no Python, so it never reaches upstream's host code.
    with pytest.MonkeyPatch.context() as context:
        context.setattr(compat.registration, "_prepare", None)
        assert_same_output(compiled(pairs[0][0]), pairs[0][1])


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("weights", [*WEIGHT_FORMATS, GPT_OSS])
def test_compiled_block_at_an_odd_token_count(weights):
    block, [(x, expected)] = unpatched_outputs(weights, [33])
    assert_same_output(torch.compile(block, fullgraph=True, dynamic=True)(x), expected)
