"""Routing in vectorised PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ..formats import RoutingTensors
from .metadata import make_metadata
from .rows import wide


def local_ids(expert_ids: Tensor, n_experts: int, expert_map: Tensor | None) -> Tensor:
    """Return int64 ids in `[0, n_experts)`, and -1 for each dropped slot."""
    ids = expert_ids.long()
    if expert_map is not None:
        n_global = expert_map.shape[0]
        ids = pad(expert_map.long(), (0, 1), value=-1)[torch.where((ids >= 0) & (ids < n_global), ids, n_global)]
    return torch.where((ids >= 0) & (ids < n_experts), ids, -1)


def route(expert_ids: Tensor, n_experts: int, expert_map: Tensor | None) -> RoutingTensors:
    """Sort the slots of `expert_ids`, `[tokens, k]`, by expert."""
    n_tokens, k = expert_ids.shape
    ids = local_ids(expert_ids, n_experts, expert_map).flatten()
    keys, slots = torch.where(ids < 0, n_experts, ids).sort(stable=True)
    offs = torch.searchsorted(keys, torch.arange(n_experts + 1, device=ids.device))
    kept = keys < n_experts
    rows = torch.where(kept, torch.arange(n_tokens * k, device=ids.device), -1).int()
    row_indx = rows.new_empty((n_tokens, k))
    row_indx.view(-1).scatter_(0, slots, rows)
    return (
        make_metadata(offs[1:] - offs[:-1], n_tokens * k),
        torch.where(kept, slots, -1).int(),
        torch.where(kept, slots // max(k, 1), -1).int(),
        row_indx,
    )


def _weights(logits: Tensor, ids: Tensor, sigmoid: bool, normalize: bool) -> Tensor:
    if normalize:
        # In logarithms, so that scores too small for float32 still sum to 1.
        chosen = logits.gather(1, ids)
        return (logsigmoid(chosen) if sigmoid else chosen).softmax(1)
    return (logits.sigmoid() if sigmoid else logits.softmax(1)).gather(1, ids)


def topk(logits: Tensor, k: int, sigmoid: bool, normalize: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the weights and int32 ids of each token's best `k` experts, both `[tokens, k]`."""
    values = ranking = wide(logits)
    if bias is not None:
        ranking = (values.sigmoid() if sigmoid else values.softmax(1)) + bias.to(values.dtype)
        ranking = torch.where(values == -torch.inf, values, ranking)  # no bias lifts a masked expert
    # A GPU sorts by bits, where the signs of NaN and of zero would count.
    ranking = torch.where(ranking.isnan(), torch.nan, ranking + 0.0)
    ids = ranking.argsort(dim=1, descending=True, stable=True)[:, :k].contiguous()
    return _weights(values, ids, sigmoid, normalize).to(logits.dtype), ids.int()


def topk_route(
    logits: Tensor, k: int, sigmoid: bool, normalize: bool, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the results of `topk`, then those of `route`."""
    weights, ids = topk(logits, k, sigmoid, normalize, bias)
    return weights, ids, *route(ids, logits.shape[1], None)


def topk_backward(grad: Tensor, logits: Tensor, ids: Tensor, sigmoid: bool, normalize: bool) -> Tensor:
    """Return the gradient of the logits from that of the weights."""
    values, ids = wide(logits), ids.long()
    weights = _weights(values, ids, sigmoid, normalize)
    chosen = wide(grad) * weights  # the gradient of the weights' logarithms
    total = chosen.sum(1, keepdim=True)
    if normalize:
        chosen = chosen - weights * total
    if sigmoid:
        chosen = chosen * (-values.gather(1, ids)).sigmoid()
    result = values.new_zeros(values.shape).scatter_(1, ids, chosen)
    if not normalize and not sigmoid:
        result -= values.softmax(1) * total
    return result.to(logits.dtype)
