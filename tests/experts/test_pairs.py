"""`w_up` as two tensors, the gate's matrices and the linear half's."""

import dataclasses

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from safe_ragged import moe_experts, quantize
from safe_ragged.fuzz import check
from safe_ragged.fuzz.cases import Case, draw, tensors_of
from tests.support.accuracy import assert_as_accurate_as_pytorch, outputs_and_gradients
from tests.support.layers import ACTIVATIONS, layer_inputs, loop, ours
from tests.support.models import OperatorLog


class Paired(torch.nn.Module):
    def __init__(self, ids, name="swiglu"):
        super().__init__()
        self.ids, self.name = ids, name

    def apart(self, tensor):
        parts = (tensor[..., 0::2], tensor[..., 1::2]) if self.name == "clamped" else tensor.chunk(2, -1)
        return tuple(part.contiguous() for part in parts)

    def forward(self, x, weights, w_up, w_down, b_up, b_down):
        run = ours(self.ids, ACTIVATIONS[self.name][0])
        return run(x, weights, self.apart(w_up), w_down, self.apart(b_up), b_down)


@pytest.mark.parametrize("name", ["swiglu", "clamped", "gated_callable"])
def test_with_gradients(target, name):
    ids = torch.randint(-1, 4, (20, 2), device=target.device)
    inputs = layer_inputs(target.device, torch.bfloat16)
    assert_as_accurate_as_pytorch(Paired(ids, name), loop(ids, ACTIVATIONS[name][1]), inputs)


@pytest.mark.parametrize("name", ["clamped", "swiglu"])
def test_without_gradients_it_is_one_operator(device, name):
    ids, inputs = torch.randint(-1, 4, (20, 2), device=device), layer_inputs(device, torch.float32)
    paired, joined = Paired(ids, name), ours(ids, ACTIVATIONS[name][0])
    with OperatorLog() as log, FlopCounterMode(display=False) as counter:
        got = paired(*inputs)
    assert list(log.calls) == ["paired_experts"] and counter.get_total_flops() == 40 * 6 * 32 * 16
    torch.testing.assert_close(got, joined(*inputs))
    torch.library.opcheck(torch.ops.safe_ragged.paired_experts, log.calls["paired_experts"][0])
    with torch.autocast(device, torch.bfloat16):
        got = torch.compile(paired, fullgraph=True, backend="aot_eager")(*inputs)
        torch.testing.assert_close(got, joined(*inputs))


def mapped(layer):
    def run(x, *others):
        return torch.vmap(lambda own: layer(own, *(its.detach() for its in others)))(x[None])[0]

    return run


@pytest.mark.parametrize("compiled", [False, True])
def test_vmap_keeps_the_gradient(compiled):
    ids, (x, *others) = torch.randint(-1, 4, (20, 2)), layer_inputs("cpu", torch.float32)
    run = torch.compile(mapped(Paired(ids)), backend="aot_eager") if compiled else mapped(Paired(ids))
    got, expected = (torch.autograd.grad(it(x.requires_grad_(), *others).sum(), x) for it in (run, loop(ids)))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("tracer", ["export", "make_fx"])
def test_a_program_that_was_traced_without_gradients_has_them(tracer):
    ids, inputs = torch.randint(-1, 4, (20, 2)), layer_inputs("cpu", torch.float32)
    with torch.no_grad():
        layer = Paired(ids)
        program = torch.export.export(layer, tuple(inputs)).module() if tracer == "export" else make_fx(layer)(*inputs)
    got, expected = (outputs_and_gradients(run, inputs, inputs[0]) for run in (program, loop(ids)))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("unlike", ["strides", "formats", "one bias", "a partial block"])
def test_unlike_halves_take_a_matmul_each(unlike):
    (x, weights, w_up, w_down, b_up, _), ids = layer_inputs("cpu", torch.float32), torch.randint(4, (20, 2))
    (gating, linear), biases = check.halves(w_up), (b_up[:, :16] if unlike == "one bias" else None, None)
    pair = {
        "strides": (gating, linear.mT.contiguous().mT),
        "formats": (quantize(gating, "fp8", block=(8, 32)), quantize(linear, "fp8", block=(16, 32))),
        "a partial block": (quantize(gating, "fp8", block=(12, 32)), quantize(linear, "fp8", block=(12, 32))),
    }.get(unlike, (gating, linear))
    with OperatorLog() as log:
        got = moe_experts(x, ids, weights, pair, w_down, b_up=biases)
    assert len(log.calls["ragged_matmul"]) == 3
    joined = torch.cat([w if torch.is_tensor(w) else w.dequantize(torch.float32) for w in pair], 2)
    b_up = torch.cat([torch.zeros(4, 16) if its is None else its for its in biases], 1)
    torch.testing.assert_close(got, loop(ids)(x, weights, joined, w_down, b_up, None))


def test_a_pair_takes_the_kernels_of_joined_matrices():
    products_of = pytest.importorskip("tests.fuzz.coverage").products_of
    cases = [case for case in map(draw, range(900)) if case.is_pair]
    for case in cases:
        paired, joined = (products_of(dataclasses.replace(case, wants_pair=wants)) for wants in (True, False))
        assert [product[:2] for product in paired] == [product[:2] for product in joined], case
    assert len(cases) > 50


CASE = Case(
    0, "moe_experts", torch.bfloat16, "dense", "dense", "swiglu", (True, False), (0, 0), "dense", ("out_in",) * 2,
    128, 192, 8, 2, 1, "dropped", trained=(), invariant=False, hardware="own", wants_pair=True,
)  # fmt: skip


@pytest.mark.hopper
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("scheme", "n_tokens"), [*(("dense", n) for n in (1, 16, 100, 400)), ("nvfp4", 400), ("mxfp4, rounded rows", 400)]
)
def test_on_hopper(scheme, n_tokens):
    case = dataclasses.replace(CASE, up=scheme, n_tokens=n_tokens)
    tensors = tensors_of(case, "cuda")
    assert check.faults(case, tensors, check.ours(case, tensors)) == []


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("scheme", "n_tokens"), [("dense", 1), ("dense", 70), ("nvfp4", 9), ("int4, zero points", 70), ("mxfp4", 600)]
)
def test_the_portable_kernels_give_the_bits_of_joined_matrices(kernels, scheme, n_tokens):
    case = dataclasses.replace(CASE, up=scheme, n_tokens=n_tokens, hidden=64, inner=24)
    tensors = tensors_of(case, "cpu")
    paired, joined = (check.ours(dataclasses.replace(case, wants_pair=wants), tensors) for wants in (True, False))
    assert case.is_pair and torch.equal(paired["output"], joined["output"])


@pytest.mark.sanitize
def test_a_half_may_start_anywhere(kernels):
    x, weights, w_up, w_down, *_ = layer_inputs(kernels.device, torch.float16)
    (gating, linear), ids = check.halves(w_up), torch.randint(4, (20, 2), device=kernels.device)
    linear = torch.cat([linear.new_zeros(3), linear.flatten()])[3:].view(linear.shape)
    got = moe_experts(x, ids, weights, (gating, linear), w_down)
    torch.testing.assert_close(got, moe_experts(x, ids, weights, w_up, w_down))
