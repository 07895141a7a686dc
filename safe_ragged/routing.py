"""From router logits or expert ids to everything that a ragged matmul needs."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ._core.checks import INTEGERS, check_count, check_devices, check_size, check_tensor, floats_for
from ._core.dispatch import can_skip_operator
from ._core.limits import MAX_SLICES, MAX_SLOTS, MAX_TOPK_EXPERTS
from ._ops import routing as operators
from .metadata import RaggedTensorMetadata, metadata_from_base

Score = Literal["softmax", "sigmoid"]
GroupScore = Literal["top2", "max"]


@dataclass
class Routing:
    """The slots of a batch, sorted by expert. All is int32.

    A slot is `token * k + j`. A row is a kept slot's place in the sorted order; the sort is stable.

    >>> routing = route(torch.tensor([[0, -1], [3, 1], [-1, -1]]), 4)
    >>> routing.metadata.slice_sizes.tolist()
    [1, 1, 0, 1]
    >>> routing.scatter_indx.tolist(), routing.gather_indx.tolist()
    ([0, 3, 2, -1, -1, -1], [0, 1, 1, -1, -1, -1])
    >>> routing.row_indx.tolist()
    [[0, -1], [2, 1], [-1, -1]]
    """

    metadata: RaggedTensorMetadata
    """One slice for each expert, in `tokens * k` rows."""
    scatter_indx: Tensor
    """`[tokens * k]`: each row's slot, and -1 after the last kept row."""
    gather_indx: Tensor
    """`[tokens * k]`: each row's token, and -1 after the last kept row."""
    row_indx: Tensor
    """`[tokens, k]`: each slot's row, or -1 if it is dropped."""


torch.export.register_dataclass(Routing, serialized_type_name="safe_ragged.Routing")


def _routing(n_experts: int, base: Tensor, scatter_indx: Tensor, gather_indx: Tensor, row_indx: Tensor) -> Routing:
    metadata = metadata_from_base(base, n_experts, row_indx.shape[0] * row_indx.shape[1])
    return Routing(metadata, scatter_indx, gather_indx, row_indx)


def _check_slots(n_tokens: int, k: int) -> None:
    check_count("tokens * k", n_tokens * k, 0, MAX_SLOTS)


def check_route_arguments(expert_ids: Tensor, expert_map: Tensor | None) -> None:
    """Check the ids and the map, as `route` takes them."""
    check_tensor("expert_ids", expert_ids, ("tokens", "k"), INTEGERS)
    _check_slots(*expert_ids.shape)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, ("global experts",), INTEGERS)
        check_devices("expert_ids", expert_ids, expert_map=expert_map)


def route(expert_ids: Tensor, n_experts: int, *, expert_map: Tensor | None = None) -> Routing:
    """Sort the slots by expert.

    Args:
        expert_ids: `[tokens, k]`, of any integer dtype and strides. An id outside `[0, n_experts)` drops its slot.
            An expert may repeat within a token.
        n_experts: From 1 to 65,535. With `expert_map`, the local count.
        expert_map: `[global experts]`: the local id of each global one, or -1. An id outside the map is dropped.
    """
    check_route_arguments(expert_ids, expert_map)
    n_experts = check_count("n_experts", n_experts, 1, MAX_SLICES)
    run = operators.route if can_skip_operator(expert_ids, expert_map) else torch.ops.safe_ragged.route
    return _routing(n_experts, *run(expert_ids, n_experts, expert_map))


def check_score(score: str) -> None:
    """Require the name of a score function."""
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"score: expected 'softmax' or 'sigmoid', got {score!r}")


def check_groups_and_scale(
    n_experts: int, k: int, n_groups: int, k_groups: int | None, group_score: str, scale: float
) -> tuple[float, int, int, str]:
    """Return these options as the operators take them."""
    if type(scale) is float and (scale, n_groups, k_groups, group_score) == (1.0, 1, None, "top2"):  # the defaults
        return 1.0, 1, 1, "top2"
    n_groups = check_count("n_groups", n_groups, 1, n_experts)
    if n_experts % n_groups:
        raise ValueError(f"n_groups: expected a divisor of the {n_experts} experts, got {n_groups}")
    k_groups = n_groups if k_groups is None else check_count("k_groups", k_groups, 1, n_groups)
    if k_groups * (n_experts // n_groups) < k:
        raise ValueError(
            f"k_groups: expected groups that hold k = {k} experts, got {k_groups} of {n_experts // n_groups}"
        )
    if group_score not in ("top2", "max"):
        raise ValueError(f"group_score: expected 'top2' or 'max', got {group_score!r}")
    if isinstance(scale, bool) or not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"scale: expected a number, got {type(scale).__name__}")
    if not 0 < scale < 1e38:
        raise ValueError(f"scale: expected a positive, finite number, got {scale}")
    return float(scale), n_groups, k_groups, group_score


def _check_topk(logits: Tensor, k: int, score: str, bias: Tensor | None) -> tuple[int, int]:
    """Return the expert count and `k`."""
    check_tensor("logits", logits, ("tokens", "experts"), floats_for(logits))
    n_experts = check_count("logits.shape[1], the expert count", logits.shape[1], 1, MAX_TOPK_EXPERTS)
    k = check_count("k", k, 1, n_experts)
    _check_slots(logits.shape[0], k)
    check_score(score)
    if bias is not None:
        check_tensor("bias", bias, ("experts",), floats_for(bias))
        check_size("bias", bias, 0, n_experts, "the expert count")
        check_devices("logits", logits, bias=bias)
    return n_experts, k


def choose_experts(
    logits: Tensor,
    k: int,
    *,
    score: Score = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    n_groups: int = 1,
    k_groups: int | None = None,
    group_score: GroupScore = "top2",
    scale: float = 1.0,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """`topk_route` without the sort."""
    n_experts, k = _check_topk(logits, k, score, bias)
    options = check_groups_and_scale(n_experts, k, n_groups, k_groups, group_score, scale)
    bias = None if bias is None else bias.detach()
    run = operators.topk if can_skip_operator(logits, bias) else torch.ops.safe_ragged.topk
    return run(logits, k, score, bool(normalize), bias, *options, bool(batch_invariant))


def topk_route(
    logits: Tensor,
    k: int,
    *,
    score: Score = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    n_groups: int = 1,
    k_groups: int | None = None,
    group_score: GroupScore = "top2",
    scale: float = 1.0,
) -> tuple[Tensor, Tensor, Routing]:
    """Choose each token's best `k` experts, and sort the slots by expert.

    Args:
        logits: `[tokens, experts]` in float32, float16 or bfloat16, with at most 16,384 experts.
        k: From 1 to the expert count.
        score: The function from logits to scores, computed in float32 over all experts.
        normalize: Scale each token's weights so that they sum to 1.
        bias: `[experts]`, added to the scores for the choice but not for the weights. It gets no gradient,
            and an expert whose logit is -inf comes last whatever its bias.
        n_groups: Split the experts into this many groups of consecutive ids. It must divide the expert count.
        k_groups: Choose only within each token's best `k_groups` groups. By default, within all.
        group_score: What ranks the groups: the sum of a group's two best scores, or its best. `bias` counts.
        scale: Multiply the weights by this, after `normalize`.

    Returns:
        The weights, `[tokens, k]` in the logits' dtype and differentiable in them; the int32 expert ids,
        `[tokens, k]`; and their `Routing`. The best expert is first, ties go to the lower id, and NaN ranks highest.

    >>> weights, expert_ids, routing = topk_route(torch.tensor([[0.0, 1, 2, 3, 4]]), 2)
    >>> weights, expert_ids.tolist()
    (tensor([[0.7311, 0.2689]]), [[4, 3]])
    """
    n_experts, k = _check_topk(logits, k, score, bias)
    options = check_groups_and_scale(n_experts, k, n_groups, k_groups, group_score, scale)
    bias = None if bias is None else bias.detach()
    run = operators.topk_route if can_skip_operator(logits, bias) else torch.ops.safe_ragged.topk_route
    weights, expert_ids, *tensors = run(logits, k, score, bool(normalize), bias, *options)
    return weights, expert_ids, _routing(logits.shape[1], *tensors)
