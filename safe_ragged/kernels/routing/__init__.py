"""Routing: the choice of kernels by size."""

import functools
from collections.abc import Callable

from torch import Tensor

from ...formats import CACHED_PLANS, RoutingTensors, empty_routing
from ..runtime.plans import allocator
from . import sort_bits, sort_large, sort_small
from .slots import id_scalars
from .topk import Choice, plan_topk, prepare


@functools.lru_cache(maxsize=CACHED_PLANS)
def _plan_route(n_tokens: int, k: int, n_experts: int, scalars: tuple[int, ...], follows: bool) -> Callable[..., None]:
    plan = sort_small.plan if sort_small.suits(n_tokens * k, n_experts) else sort_large.plan
    return plan(n_tokens, k, n_experts, scalars, follows)


def route(expert_ids: Tensor, n_experts: int, expert_map: Tensor | None) -> RoutingTensors:
    """Sort the slots of `expert_ids`, `[tokens, k]`, by expert."""
    n_tokens, k = expert_ids.shape
    outputs = empty_routing(n_tokens, k, n_experts, allocator(expert_ids))
    _plan_route(n_tokens, k, n_experts, id_scalars(expert_ids, expert_map), False)(*outputs, expert_ids, expert_map)
    return outputs


@functools.lru_cache(maxsize=CACHED_PLANS)
def _plan_topk_route(choice: Choice) -> Callable[..., None]:
    if sort_small.suits_fused(choice):
        return sort_small.plan_fused(choice)
    if sort_bits.suits(choice) and not sort_small.suits(choice.n_tokens * choice.k, choice.n_experts):
        return sort_bits.plan(choice)
    topk, sort = plan_topk(choice), _plan_route(choice.n_tokens, choice.k, choice.n_experts, (choice.k, 1, 0, 0), True)

    def run(
        base: Tensor, scatter: Tensor, gather: Tensor, row_of: Tensor, weights: Tensor, ids: Tensor, *inputs: Tensor
    ) -> None:
        topk(weights, ids, *inputs)
        sort(base, scatter, gather, row_of, ids, None)

    return run


def topk_route(logits: Tensor, k: int, sigmoid: bool, normalize: bool, bias: Tensor | None) -> tuple[Tensor, ...]:
    """Return the results of `topk`, then those of `route`."""
    choice, tensors = prepare(logits, k, sigmoid, normalize, bias)
    outputs = empty_routing(choice.n_tokens, k, choice.n_experts, allocator(logits))
    _plan_topk_route(choice)(*outputs, *tensors)
    return tensors[:2] + outputs
