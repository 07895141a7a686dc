"""A bound, and no layer: the layer's bare products as batched matmuls, on slices of equal length."""

import torch

from ..layers import randn


def bare_products(n_slots, w_up, w_down, *, backward=False):
    """A call that makes the two products of the forward pass, and with `backward` the four of that too."""
    n_experts, pairs = len(w_up), []
    for w in (w_up, w_down):
        x, grad = (randn(n_experts, n_slots // n_experts, width) for width in w.shape[1:])
        pairs += [(x, w), (grad, w.mT), (grad.mT, x)] if backward else [(x, w)]

    def call():
        for left, right in pairs:
            torch.bmm(left, right)

    return call
