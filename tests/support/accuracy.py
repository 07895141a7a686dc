"""Measures of accuracy: no more than twice PyTorch's own error against float64, and agreement with a peer."""

import torch


def outputs_and_gradients(function, inputs, grad, dtype=None):
    leaves = [(tensor if dtype is None else tensor.to(dtype)).detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def error(got, exact):
    return (got.double() - exact).norm().item()


def assert_as_accurate_as_pytorch(ours, plain, inputs):
    """Compare the output and every gradient of `ours` with those of `plain`, which must also run in float64."""
    with torch.no_grad():
        inference = ours(*inputs)
    grad = torch.randn_like(inference)
    exact = outputs_and_gradients(plain, inputs, grad, torch.float64)
    peer = outputs_and_gradients(plain, inputs, grad)
    results = outputs_and_gradients(ours, inputs, grad)
    for position, got in [(0, inference), *enumerate(results)]:
        assert (got.shape, got.dtype) == (peer[position].shape, peer[position].dtype)
        mine, theirs = error(got, exact[position]), error(peer[position], exact[position])
        assert mine <= 2 * theirs, f"result {position} (0 is the output) has error {mine}, and PyTorch's has {theirs}"


def assert_agree(ours, theirs, within=0.01):
    """For the benchmarks: what is timed side by side computes the same thing."""
    assert (ours.float() - theirs.float()).norm() < within * theirs.float().norm(), "wrong result"
