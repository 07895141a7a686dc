"""Quantised matrices in compiled graphs, exported programs and CUDA graphs."""

import io

import pytest
import torch

from safe_ragged import QuantizedWeights, moe_experts
from tests.support import oracle
from tests.support.accuracy import outputs_and_gradients
from tests.support.layers import layer_inputs
from tests.support.packed import packed


def tokens(device, n_tokens):
    x, weights = layer_inputs(device, torch.bfloat16, n_tokens)[:2]
    return x, torch.randint(-1, 4, (n_tokens, 2), device=device), weights


def matrices(device, up, down):
    w_up, w_down = layer_inputs(device, torch.bfloat16, inner=32)[2:4]
    return packed(w_up, up), packed(w_down, down)


def again(w):
    """The same weights from their constructor."""
    if w.format == "mxfp4":
        return QuantizedWeights.from_mxfp4(w.values.unflatten(2, (-1, 16)), w.scales)
    if w.format == "nvfp4":
        return QuantizedWeights.from_nvfp4(w.values, w.scales, w.factors[:, 0])
    if w.format == "int8":
        return QuantizedWeights.from_int8(w.values, w.scales, zero_points=w.zero_points)
    if w.format == "fp8":
        return QuantizedWeights.from_fp8(w.values, w.scales, block=(32, 64), quantize_input=True)
    return QuantizedWeights.from_int4(w.values, w.scales, zero_points=w.zero_points)


class Experts(torch.nn.Module):
    """Its matrices are attributes, or inputs of the graph, and may be built again inside it."""

    def __init__(self, w_up, w_down, place, activation="swiglu"):
        super().__init__()
        self.w_up, self.w_down, self.place, self.activation = w_up, w_down, place, activation
        self.inputs = () if place == "attribute" else (w_up, w_down)

    def forward(self, x, ids, weights, w_up=None, w_down=None):
        if self.place == "attribute":
            w_up, w_down = self.w_up, self.w_down
        elif self.place == "inside":
            w_up, w_down = again(w_up), again(w_down)
        return moe_experts(x, ids, weights, w_up, w_down, activation=self.activation)


def assert_same_results(got, module, device, n_tokens):
    x, ids, weights = tokens(device, n_tokens)
    results = [
        outputs_and_gradients(lambda x, weights, run=run: run(x, ids, weights, *module.inputs), [x, weights], x)
        for run in (got, module)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


CASES = [
    ("input", "int4_zero_points", "mxfp4"),
    ("attribute", "fp8_rounded", "dense"),
    ("inside", "mxfp4", "int4_zero_points"),
    ("inside", "fp8_rounded", "fp8_rounded"),
    ("inside", "nvfp4", "int8_zero_points"),
]


@pytest.mark.parametrize(("place", "up", "down"), CASES)
def test_one_graph_serves_every_token_count(target, place, up, down):
    module = Experts(*matrices(target.device, up, down), place)
    compiled = target.compile(module, dynamic=True)
    assert_same_results(compiled, module, target.device, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_results(compiled, module, target.device, 19)


def test_a_callable_activation_and_another_scheme_of_the_same_shapes(device):
    compiled = torch.compile(Experts(None, None, "input", oracle.swiglu), fullgraph=True, backend="aot_eager")
    for name in ("mxfp4", "mxfp4_rounded"):
        assert_same_results(compiled, Experts(*matrices(device, name, name), "input", oracle.swiglu), device, 5)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("place", "up", "down"), [*CASES, ("input", "nvfp4", "int4_by_token")])
def test_export_save_and_load(device, place, up, down, strict):
    module, file = Experts(*matrices(device, up, down), place), io.BytesIO()
    inputs, shapes, n_tokens = tokens(device, 5), torch.export.ShapesCollection(), torch.export.Dim("tokens")
    for tensor in inputs:
        shapes[tensor] = {0: n_tokens}
    program = torch.export.export(module, (*inputs, *module.inputs), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    assert_same_results(torch.export.load(io.BytesIO(file.getvalue())).module(), module, device, 19)


@pytest.mark.gpu
@pytest.mark.parametrize("n_tokens", [1, 16, 300])
@pytest.mark.parametrize("name", ["mxfp4", "fp8", "fp8_rounded", "int4_zero_points"])
def test_a_cuda_graph_follows_new_routing(name, n_tokens):
    """The capture also shows that nothing waits for the GPU."""
    module, inputs = Experts(*matrices("cuda", name, name), "attribute"), tokens("cuda", n_tokens)
    module(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = module(*inputs)
    for _ in range(2):
        for tensor, values in zip(inputs, tokens("cuda", n_tokens), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert torch.equal(out, module(*inputs))
