"""Routing in vectorised PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from .._core.layouts import Groups, RoutingTensors
from .._core.rows import upcast
from .metadata import make_metadata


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


def _biased_scores(logits: Tensor, sigmoid: bool, bias: Tensor | None) -> Tensor:
    """-inf where the logit is: no bias lifts a masked expert."""
    scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    return torch.where(logits == -torch.inf, logits, scores if bias is None else scores + bias.to(logits.dtype))


def _best(ranking: Tensor, k: int) -> Tensor:
    """The columns of each row's `k` highest. Ties go to the lower, and NaN is highest."""
    # A GPU sorts by bits, where the signs of NaN and of zero would count.
    ranking = torch.where(ranking.isnan(), torch.nan, ranking + 0.0)
    return ranking.argsort(dim=1, descending=True, stable=True)[:, :k].contiguous()


def _in_best_groups(values: Tensor, groups: Groups) -> Tensor:
    """`[tokens, groups.k * groups.size]`: the ids, in rising order, of the experts in each token's best groups."""
    members = torch.where(values.isnan(), torch.inf, values).unflatten(1, (-1, groups.size))
    best = members.topk(1 + groups.top2).values
    scores = best[..., 0]
    if groups.top2:
        scores = scores + best[..., 1].masked_fill(best[..., 1] == -torch.inf, 0)  # a masked expert adds nothing
    first = _best(scores, groups.k).sort().values * groups.size
    return (first[:, :, None] + torch.arange(groups.size, device=values.device)).flatten(1)


def topk(
    logits: Tensor,
    k: int,
    sigmoid: bool,
    normalize: bool,
    bias: Tensor | None,
    scale: float,
    groups: Groups | None,
    invariant: bool,
    in_float32: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the weights, by default in the logits' dtype, and int32 ids of each token's best `k` experts."""
    logits = logits.float() if in_float32 else logits
    if invariant and len(logits) > 1:  # PyTorch rounds the last elements of a tensor differently from the others
        all_weights, all_ids = zip(
            *(topk(row, k, sigmoid, normalize, bias, scale, groups, True) for row in logits.split(1)), strict=True
        )
        return torch.cat(all_weights), torch.cat(all_ids)
    values = upcast(logits)
    ranking = values if bias is None else _biased_scores(values, sigmoid, bias)
    if groups is None:
        ids = _best(ranking, k)
    else:
        allowed = _in_best_groups(_biased_scores(values, sigmoid, bias) if groups.top2 else ranking, groups)
        ids = allowed.gather(1, _best(ranking.gather(1, allowed), k))
    weights = _weights(values, ids, sigmoid, normalize)
    return (weights if scale == 1 else weights * scale).to(logits.dtype), ids.int()


def topk_route(
    logits: Tensor, k: int, sigmoid: bool, normalize: bool, bias: Tensor | None, scale: float, groups: Groups | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the results of `topk`, then those of `route`."""
    weights, ids = topk(logits, k, sigmoid, normalize, bias, scale, groups, False)
    return weights, ids, *route(ids, logits.shape[1], None)


def topk_backward(grad: Tensor, logits: Tensor, ids: Tensor, sigmoid: bool, normalize: bool, scale: float) -> Tensor:
    """Return the gradient of the logits from that of the weights."""
    values, ids = upcast(logits), ids.long()
    weights = _weights(values, ids, sigmoid, normalize)
    chosen = upcast(grad) * scale * weights  # the gradient of the weights' logarithms
    total = chosen.sum(1, keepdim=True)
    if normalize:
        chosen = chosen - weights * total
    if sigmoid:
        chosen = chosen * (-values.gather(1, ids)).sigmoid()
    result = values.new_zeros(values.shape).scatter_(1, ids, chosen)
    if not normalize and not sigmoid:
        result -= values.softmax(1) * total
    return result.to(logits.dtype)
