"""Routing: the choice of kernels by size."""

from torch import Tensor

from ..formats import RoutingTensors
from . import sort_large, sort_small
from .choice import topk


def route(expert_ids: Tensor, n_experts: int, expert_map: Tensor | None, *, follows: bool = False) -> RoutingTensors:
    """Sort the slots of `expert_ids`, `[tokens, k]`, by expert."""
    sort = sort_small.sort if sort_small.suits(expert_ids.numel(), n_experts) else sort_large.sort
    return sort(expert_ids, n_experts, expert_map, follows=follows)


def topk_route(logits: Tensor, k: int, sigmoid: bool, normalize: bool, bias: Tensor | None) -> tuple[Tensor, ...]:
    """Return the results of `topk`, then those of `route`."""
    n_tokens, n_experts = logits.shape
    if sort_small.suits_fused(n_tokens, n_experts, k):
        return sort_small.topk_sort(logits, k, sigmoid, normalize, bias)
    if not sort_small.suits(n_tokens * k, n_experts) and sort_large.suits_fused(n_experts, k):
        return sort_large.topk_sort(logits, k, sigmoid, normalize, bias)
    weights, ids = topk(logits, k, sigmoid, normalize, bias)
    return weights, ids, *route(ids, n_experts, None, follows=True)
