"""Squared ReLU, the fused activation without a gate."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from safe_ragged import MoE, moe_experts, quantize, sorted_experts
from tests.support import oracle
from tests.support.accuracy import assert_as_accurate_as_pytorch
from tests.support.layers import layer_inputs, loop, ours


def relu2(pre):
    return pre.relu().square()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("n_tokens", "dtype", "inner", "transposed", "kernel"),
    [
        (1, torch.bfloat16, 75, True, "token_matmul"),
        (1, torch.float32, 75, False, "slot_matmul"),
        (9, torch.float16, 75, False, "batch_matmul"),
        (65, torch.bfloat16, 72, True, "matmul"),
    ],
)
def test_each_kernel(target, n_tokens, dtype, inner, transposed, kernel):
    ids = torch.randint(-1, 4, (n_tokens, 8 if n_tokens == 1 else 2), device=target.device)
    inputs = layer_inputs(target.device, dtype, *ids.shape, 4, 40, inner, False, transposed)
    assert_as_accurate_as_pytorch(ours(ids, "relu2"), loop(ids, relu2), inputs)
    assert target.log is None or f"{kernel}_kernel" in target.log.launches


@pytest.mark.gpu
@pytest.mark.parametrize(("n_tokens", "transposed"), [(32, True), (300, False), (4096, True)])
def test_model_sizes(n_tokens, transposed):
    ids = torch.rand(n_tokens, 16, device="cuda").argsort(1)[:, :4]
    inputs = layer_inputs("cuda", torch.bfloat16, n_tokens, 4, 16, 1088, 576, False, transposed)
    assert_as_accurate_as_pytorch(ours(ids, "relu2"), loop(ids, relu2), inputs)


def test_nan_stays_in_its_token(target):
    ids, (x, *others) = target.tensor([[0], [0]]), layer_inputs(target.device, torch.float32, 2, 1, gated=False)
    x[0, 0] = torch.nan
    assert ours(ids, "relu2")(x, *others).isnan().sum(1).tolist() == [32, 0]


def test_quantised_matrices_and_sorted_rows(target):
    x, _, w_up, w_down, *_ = layer_inputs(target.device, torch.float32, 6, inner=32, gated=False)
    ids, packed = target.tensor([[0], [0], [2], [3], [3], [3]]), (quantize(w_up, "int4"), quantize(w_down, "int4"))
    dense, ones = [w.dequantize(x.dtype) for w in packed], torch.ones_like(x[:, :1])
    expected = oracle.experts(x, ids, ones, *dense, activation=relu2)
    torch.testing.assert_close(moe_experts(x, ids, ones, *packed, activation="relu2"), expected)
    torch.testing.assert_close(sorted_experts(x, target.tensor([2, 0, 1, 3]), *dense, activation="relu2"), expected)


def test_the_module_with_a_shared_expert_and_its_flops():
    layers = [MoE(16, 8, 4, 2, activation=name, gated=False, shared_inner=4) for name in ("relu2", relu2)]
    layers[1].load_state_dict(layers[0].state_dict())
    x, results = torch.randn(8, 16, requires_grad=True), []
    for layer in layers:
        with FlopCounterMode(display=False) as counter:
            (out := layer(x)).sum().backward()
        results.append([out, [parameter.grad for parameter in layer.parameters()], counter.get_total_flops()])
    torch.testing.assert_close(*results)


def test_errors_name_the_argument():
    x, weights, w_up, w_down, *_ = layer_inputs("cpu", torch.float32)
    with pytest.raises(ValueError, match="gated: expected False"):
        MoE(8, 4, 4, 2, activation="relu2")
    for up, message in ((w_up, "w_up: expected size 16"), (w_up.chunk(2, -1), "w_up: expected one tensor")):
        with pytest.raises(ValueError, match=message):
            moe_experts(x, weights.long(), weights, up, w_down, activation="relu2")
