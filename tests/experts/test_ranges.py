"""Values at the edge: float16's range in the backward pass, unused rows, and metadata that contradicts itself."""

import dataclasses

import pytest
import torch

from safe_ragged import make_ragged_tensor_metadata, moe_experts, ragged_matmul
from tests.support import oracle
from tests.support.accuracy import error, outputs_and_gradients
from tests.support.layers import layer_inputs, loop, ours


@pytest.mark.parametrize("activation", ["swiglu", oracle.swiglu])
def test_a_large_float16_gradient_does_not_overflow_before_its_weight(target, activation):
    inputs = [target.tensor(v, torch.float16) for v in ([[1]], [[0.125]], [[[0.5, 0.5]]], [[[4]]])]
    ids, grad = target.tensor([[0]]), target.tensor([[32768]], torch.float16)
    got = outputs_and_gradients(ours(ids, activation), inputs, grad)
    assert got[1].item() == pytest.approx(5580, rel=2e-3)
    exact = outputs_and_gradients(loop(ids), inputs, grad, torch.float64)
    torch.testing.assert_close(got, [tensor.half() for tensor in exact], rtol=2e-3, atol=0)


@pytest.mark.sanitize
@pytest.mark.parametrize(("weight", "loss_scale", "down"), [(1e-5, 1024, 1), (2**-10, 2**13, 16), (2**10, 2**-14, 1)])
def test_float16_gradients_keep_the_range_of_a_loop(target, weight, loss_scale, down):
    ids = torch.randint(0, 4, (40, 2), device=target.device)
    inputs = layer_inputs(target.device, torch.float16, 40)
    inputs[1] *= weight
    inputs[3] *= down
    grad = (loss_scale * torch.randn_like(inputs[0], dtype=torch.float32)).half()
    got, peer = (outputs_and_gradients(layer(ids), inputs, grad) for layer in (ours, loop))
    exact = outputs_and_gradients(loop(ids), inputs, grad, torch.float64)
    compared = [i for i in range(1, 7) if peer[i].isfinite().all()]
    assert {1, 3, 4} <= set(compared)
    for i in compared:
        assert error(got[i], exact[i]) <= 2 * error(peer[i], exact[i]), f"gradient {i}"


@pytest.mark.parametrize(("ids", "expected"), [([[0, -1]], [0.6, 0.8]), ([[-1, -1]], [0.0, 0.0])])
def test_a_dropped_slot_reaches_no_parameter_of_the_activation(target, ids, expected):
    gain, eye = torch.ones(2, device=target.device, requires_grad=True), torch.eye(2, device=target.device)[None]
    x = target.tensor([[3, 4]], torch.float32).requires_grad_()
    out = moe_experts(
        x, target.tensor(ids), torch.ones_like(x), eye, eye, activation=lambda p: gain * p / p.norm(dim=1, keepdim=True)
    )
    out.sum().backward()
    assert gain.grad.tolist() == pytest.approx(expected) and x.grad.isfinite().all()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("sizes", "offs", "owners"),
    [
        ([32, 32], [0, 32, 64], [1] * 32 + [2] * 32),
        ([32, 32], [0, 0, 64], [2] * 32 + [0] * 32),
        ([40, 24], [8, 20, 64], [0] * 8 + [1] * 12 + [2] * 24 + [0] * 20),
        ([4, 2**31 - 1], [60, 10, 0], [0] * 10 + [2] * 50 + [1] * 4),
        ([-5, 9], [3, -1, 0], [0] * 64),
    ],
)
def test_every_row_is_a_product_or_zeros_whatever_the_metadata(target, sizes, offs, owners):
    """The schedule stays that of `[64, 0]`. Where slices overlap, one ends where the next starts."""
    metadata = make_ragged_tensor_metadata(target.tensor([64, 0]), 64)
    metadata = dataclasses.replace(metadata, slice_sizes=target.tensor(sizes), slice_offs=target.tensor(offs))
    x, w = torch.ones(64, 1, device=target.device), target.tensor([[[1]], [[2]]], torch.float32)
    out, d_x, d_w = outputs_and_gradients(lambda x, w: ragged_matmul(x, w, metadata), (x, w), x)
    assert out.flatten().tolist() == d_x.flatten().tolist() == owners
    assert d_w.flatten().tolist() == [owners.count(1), owners.count(2)]
