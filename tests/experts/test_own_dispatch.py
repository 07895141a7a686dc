"""For models that dispatch for themselves: `sorted_experts` and `weighted_sum`."""

import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from safe_ragged import quantize, route, sorted_experts, weighted_sum
from tests.support import oracle
from tests.support.accuracy import assert_as_accurate_as_pytorch, outputs_and_gradients
from tests.support.layers import ACTIVATIONS, layer_inputs, loop
from tests.support.models import OperatorLog


def ours(counts, activation="swiglu"):
    def run(x, w_up, w_down, b_up=None, b_down=None):
        return sorted_experts(x, counts, w_up, w_down, b_up=b_up, b_down=b_down, activation=activation)

    return run


def plain(sizes, activation=oracle.swiglu):
    def run(x, *parameters):
        ids = [expert for expert, size in enumerate(sizes) for _ in range(size)]
        ids = torch.tensor(ids + [-1] * (len(x) - len(ids)), device=x.device).view(-1, 1)
        return oracle.experts(x, ids, torch.ones_like(x[:, :1]), *parameters, activation=activation)

    return run


def sorted_inputs(device, dtype, n_rows=20, **options):
    x, _, *parameters = layer_inputs(device, dtype, n_rows, **options)
    return [x, *parameters]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("swiglu", torch.bfloat16), ("clamped_offset", torch.float16), ("gated_callable", torch.float32)],
)
def test_sorted_rows_are_accurate(target, name, dtype):
    (activation, its_twin), sizes = ACTIVATIONS[name], [35, 0, 1, 20]
    inputs = sorted_inputs(target.device, dtype, 60, hidden=40, inner=24)
    assert_as_accurate_as_pytorch(ours(target.tensor(sizes), activation), plain(sizes, its_twin), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_sorted_rows_at_a_models_size_and_replayed(transposed):
    for sizes in ([900, 0, 1500, 600], [1000, 1, 700, 1400]):
        inputs = sorted_inputs("cuda", torch.bfloat16, sum(sizes) + 40, hidden=512, inner=256, transposed=transposed)
        assert_as_accurate_as_pytorch(ours(torch.tensor(sizes, device="cuda")), plain(sizes), inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", ["swiglu", oracle.swiglu])
@pytest.mark.parametrize(
    ("n_rows", "counts", "sizes"), [(9, [2, -5, 3, 0], [2, 0, 3, 0]), (9, [4, 2**40, 1, 1], [4, 5]), (0, [1] * 4, [])]
)
def test_bad_counts_and_unused_rows_of_nan(target, activation, n_rows, counts, sizes):
    inputs = sorted_inputs(target.device, torch.float32, n_rows)
    inputs[0][sum(sizes) :] = torch.nan
    got = outputs_and_gradients(ours(target.tensor(counts, torch.int64), activation), inputs, inputs[0])
    torch.testing.assert_close(got, outputs_and_gradients(plain(sizes), inputs, inputs[0]))


@pytest.mark.parametrize(("wanted", "flops"), [(0, 12288), (1, 12288), (2, 4096), (3, 4096), (4, 0)])
def test_one_gradient_alone(target, wanted, flops):
    inputs, sizes = sorted_inputs(target.device, torch.float32, 16, hidden=16, inner=8), [3, 0, 9, 4]
    expected = outputs_and_gradients(plain(sizes), inputs, inputs[0])[1 + wanted]
    with FlopCounterMode(display=False) as counter:
        out = ours(target.tensor(sizes))(*[tensor.requires_grad_(i == wanted) for i, tensor in enumerate(inputs)])
        torch.testing.assert_close(torch.autograd.grad(out, inputs[wanted], inputs[0].detach())[0], expected)
    assert counter.get_total_flops() == 12288 + flops


@pytest.mark.parametrize(("mode", "is_up_packed"), [("eager", True), ("compiled", True), ("exported", False)])
def test_sorted_rows_through_quantised_matrices_are_fused(target, mode, is_up_packed):
    x, w_up, w_down, *biases = sorted_inputs(target.device, torch.float32, inner=32)
    w_up, w_down, sizes = quantize(w_up, "int4", zero_points=True), quantize(w_down, "mxfp4"), [3, 0, 9, 4]
    dense, counts = (w_up.dequantize(x.dtype), w_down.dequantize(x.dtype)), target.tensor(sizes)
    expected = outputs_and_gradients(lambda x, *biases: plain(sizes)(x, *dense, *biases), [x, *biases], x)

    class Sorted(torch.nn.Module):
        def forward(self, x, b_up, b_down):
            return sorted_experts(x, counts, w_up if is_up_packed else dense[0], w_down, b_up=b_up, b_down=b_down)

    run = Sorted()
    with OperatorLog() as log:
        run(x, *biases)
    assert list(log.calls) == ["sorted_experts"]
    torch.testing.assert_close(run(x, *biases), expected[0])
    if mode == "compiled":
        run = target.compile(run, backend="aot_eager")
    elif mode == "exported":
        run = torch.export.export(run, (x, *biases)).module()
    torch.testing.assert_close(outputs_and_gradients(run, [x, *biases], x), expected)


class OwnDispatch(torch.nn.Module):
    def forward(self, ids, x, weights, w_up, w_down):
        routing = route(ids, len(w_up))
        rows = sorted_experts(x[routing.gather_indx], routing.metadata.slice_sizes, w_up, w_down)
        return weighted_sum(rows, weights, routing)


@pytest.mark.parametrize("mode", ["eager", "compiled", "exported"])
def test_the_three_steps_equal_the_layer(target, mode):
    ids, inputs = torch.randint(-1, 4, (20, 2), device=target.device), layer_inputs(target.device, torch.float32)[:4]
    run = OwnDispatch()
    if mode != "eager":
        compiled = mode == "compiled"
        run = (
            target.compile(run, backend="aot_eager") if compiled else torch.export.export(run, (ids, *inputs)).module()
        )
    got = outputs_and_gradients(lambda *tensors: run(ids, *tensors), inputs, inputs[0])
    torch.testing.assert_close(got, outputs_and_gradients(loop(ids), inputs, inputs[0]))


def test_the_two_tensors_are_not_copied_and_follow_autocast(device):
    x, w_up, w_down, *_ = sorted_inputs(device, torch.float32)
    pair, run = tuple(part.clone() for part in w_up.chunk(2, -1)), ours(torch.tensor([3, 0, 9, 4], device=device))
    with OperatorLog() as log:
        got = run(x, pair, w_down)
    assert [call[1].data_ptr() for call in log.calls["ragged_matmul"]] == [w.data_ptr() for w in (*pair, w_down)]
    torch.testing.assert_close(got, run(x, w_up, w_down))
    with torch.autocast(device, torch.bfloat16):
        got = torch.compile(run, fullgraph=True, backend="aot_eager")(x, pair, w_down)
    torch.testing.assert_close(got, run(x.bfloat16(), tuple(part.bfloat16() for part in pair), w_down.bfloat16()))


def test_errors_name_the_argument():
    x, w_up, w_down, b_up, _ = sorted_inputs("cpu", torch.float32)
    counts, pair, routing = torch.ones(4).int(), w_up.chunk(2, -1), route(torch.zeros(10, 2).int(), 4)
    short = dataclasses.replace(routing, gather_indx=routing.gather_indx[1:])
    for call, error, message in (
        (lambda: sorted_experts(x, counts[:3], w_up, w_down), ValueError, "counts: expected size 4"),
        (lambda: sorted_experts(x, counts.float(), w_up, w_down), TypeError, "counts: expected an integer"),
        (lambda: sorted_experts(x, counts, pair * 2, w_down), ValueError, "w_up: expected the pair"),
        (lambda: sorted_experts(x, counts, pair, w_down, b_up=b_up), ValueError, "a pair or None as b_up"),
        (lambda: sorted_experts(x, counts, (pair[0], w_up), w_down), ValueError, r"w_up\[1\]: expected size 16"),
        (lambda: weighted_sum(x[1:], x[:10, :2], routing), ValueError, "rows: expected size 20"),
        (lambda: weighted_sum(x, x[:10, :3], routing), ValueError, "weights: expected size 2"),
        (lambda: weighted_sum(x, x[:10, :2], routing.row_indx), TypeError, "routing: expected a Routing"),
        (lambda: weighted_sum(x, x[:10, :2], short), ValueError, "routing.gather_indx: expected size 20"),
    ):
        with pytest.raises(error, match=message):
            call()
