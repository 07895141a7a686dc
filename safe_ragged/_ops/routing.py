"""The choice of each token's experts, and the sort of the slots by expert."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.layouts import Groups, RoutingTensors, empty_routing
from .backend import backend_for
from .registration import define, define_backward


def route(expert_ids: Tensor, n_experts: int, expert_map: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return backend_for(expert_ids).route(expert_ids, n_experts, expert_map)


def _route_fake(expert_ids: Tensor, n_experts: int) -> RoutingTensors:
    return empty_routing(expert_ids.shape[0], expert_ids.shape[1], n_experts, expert_ids.new_empty)


define("route", route, _route_fake)


def _groups(logits: Tensor, n_groups: int, k_groups: int, group_score: str) -> Groups | None:
    if k_groups == n_groups:
        return None
    size = logits.shape[1] // n_groups
    return Groups(size, k_groups, group_score == "top2" and size > 1)


def topk(
    logits: Tensor, k: int, score: str, normalize: bool, bias: Tensor | None,
    scale: float = 1.0, n_groups: int = 1, k_groups: int = 1, group_score: str = "top2",
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    groups = _groups(logits, n_groups, k_groups, group_score)
    return backend_for(logits).topk(logits, k, score == "sigmoid", normalize, bias, scale, groups, batch_invariant)


def _topk_fake(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return logits.new_empty((logits.shape[0], k)), logits.new_empty((logits.shape[0], k), dtype=torch.int32)


def topk_route(
    logits: Tensor, k: int, score: str, normalize: bool, bias: Tensor | None,
    scale: float = 1.0, n_groups: int = 1, k_groups: int = 1, group_score: str = "top2",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the results of `topk`, then those of `route`."""
    groups = _groups(logits, n_groups, k_groups, group_score)
    return backend_for(logits).topk_route(logits, k, score == "sigmoid", normalize, bias, scale, groups)


def _topk_route_fake(logits: Tensor, k: int) -> tuple[Tensor, ...]:
    return *_topk_fake(logits, k), *empty_routing(logits.shape[0], k, logits.shape[1], logits.new_empty)


def _topk_backward(
    grad: Tensor, logits: Tensor, expert_ids: Tensor, score: str, normalize: bool, scale: float = 1.0
) -> Tensor:
    return backend_for(logits).topk_backward(grad, logits, expert_ids, score == "sigmoid", normalize, scale)


_BACKWARD = define_backward(
    "topk_backward", _topk_backward, ("logits",), fake=lambda logits: logits.new_empty(logits.shape)
)
define("topk", topk, _topk_fake, backward=_BACKWARD, outputs=("weights", "expert_ids"))
define("topk_route", topk_route, _topk_route_fake, backward=_BACKWARD, outputs=("weights", "expert_ids"))
