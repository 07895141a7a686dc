"""Routing: the choice of kernels by size."""

import functools

from torch import Tensor

from ..._core.layouts import Groups, RoutingTensors, empty_routing
from ..runtime import empty, replayed
from . import sort_bits, sort_large, sort_small
from .choice import launch_topk, new_choice


def _sort(outputs: RoutingTensors, ids: Tensor, n_experts: int, expert_map: Tensor | None, follows: bool) -> None:
    sort = sort_small.sort if sort_small.suits(ids.numel(), n_experts) else sort_large.sort
    sort(outputs, ids, n_experts, expert_map, follows)


@replayed
def route(expert_ids: Tensor, n_experts: int, expert_map: Tensor | None) -> RoutingTensors:
    """Sort the slots of `expert_ids`, `[tokens, k]`, by expert."""
    (n_tokens, k), n_experts = expert_ids.shape, int(n_experts)
    outputs = empty_routing(n_tokens, int(k), n_experts, functools.partial(empty, expert_ids))
    _sort(outputs, expert_ids, n_experts, expert_map, False)
    return outputs


@replayed
def topk_route(
    logits: Tensor, k: int, sigmoid: bool, normalize: bool, bias: Tensor | None, scale: float, groups: Groups | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the results of `topk`, then those of `route`."""
    choice = new_choice(logits, k, sigmoid, normalize, bias, scale, groups)
    outputs = empty_routing(choice.n_tokens, choice.k, choice.n_experts, functools.partial(empty, logits))
    if sort_small.suits_fused(choice):
        sort_small.choose_and_sort(outputs, choice)
    elif sort_bits.suits(choice) and not sort_small.suits(choice.ids.numel(), choice.n_experts):
        sort_bits.choose_and_sort(outputs, choice)
    else:
        launch_topk(choice)
        _sort(outputs, choice.ids, choice.n_experts, None, True)
    return choice.weights, choice.ids, *outputs
