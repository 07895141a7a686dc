"""What a layer routed, and the losses that keep the experts' load even.

Nothing is kept in a module during its forward pass, so a pass that checkpointing repeats counts no token twice.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ._core.checks import INTEGERS, check_devices, check_size, check_tensor
from ._core.rows import upcast
from .reference.routing import local_ids

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def check_counts(counts: Tensor, n_experts: int, like: Tensor) -> Tensor:
    """Require an integer for each expert, and return them as int64."""
    check_tensor("counts", counts, ("experts",), INTEGERS)
    check_size("counts", counts, 0, n_experts, "the expert count")
    check_devices("the router", like, counts=counts)
    return counts.long()


def sum_over(group: ProcessGroup | None, counts: Tensor) -> Tensor:
    """The sum of the ranks' `counts`, which are left as they are."""
    if group is not None:
        counts = counts.clone()
        torch.distributed.all_reduce(counts, group=group)
    return counts


@dataclass
class Routed:
    """What `MoE` returns beside its output when given `return_routed=True`. A router of your own can make one too.

    Both losses take the same two options, and neither makes the host wait.

    - `counts`: the sum of `counts` over the micro-batches of a step. Their losses then add up to the whole batch's,
      as long as each token keeps all of its slots or none.
    - `group`: the process group over which gradients are averaged. The mean of its losses is then that of all tokens.

    >>> routed = Routed(torch.zeros(2, 2), torch.tensor([[0], [1]]), torch.tensor([1, 1]))
    >>> routed.balance_loss(), routed.z_loss()
    (tensor(1.), tensor(0.4805))
    """

    logits: Tensor
    """`[..., experts]`. Zeros for a masked token."""
    expert_ids: Tensor
    """`[..., k]`. -1 for a masked token. A token without any id in range is in neither loss."""
    counts: Tensor
    """`[experts]`: the tokens that each expert got."""
    sigmoid: bool = False
    """Whether the scores are sigmoids, and no softmax."""
    _is_cut_off = False  # no field: true if it was made in the pass that a reentrant checkpoint does not record

    def balance_loss(self, *, counts: Tensor | None = None, group: ProcessGroup | None = None) -> Tensor:
        """The Switch Transformer's loss, which is 1 for an even load.

        It is the expert count times the sum, over the experts, of their share of the slots times their mean score.
        A token's sigmoid scores are first scaled to sum to 1, as DeepSeek-V3 does.
        """
        logits, is_real, total, per_token = self._terms(counts, group)
        scores = (logsigmoid(logits) if self.sigmoid else logits).softmax(1)
        shares = total.to(logits.dtype) / total.sum().clamp(min=1)
        return ((scores * is_real).sum(0) * shares).sum() * (logits.shape[1] * per_token)

    def z_loss(self, *, counts: Tensor | None = None, group: ProcessGroup | None = None) -> Tensor:
        """ST-MoE's loss, which keeps the logits small: the mean square of each token's logsumexp."""
        logits, is_real, _, per_token = self._terms(counts, group)
        return (logits.logsumexp(1, keepdim=True).square() * is_real).sum() * per_token

    def _terms(self, counts: Tensor | None, group: ProcessGroup | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The logits as a matrix, its rows that count, the whole batch's counts, and one token's part in a mean."""
        if self._is_cut_off and torch.is_grad_enabled():
            raise RuntimeError(
                "routed: expected logits with a gradient, got ones from inside a reentrant checkpoint. Take the loss "
                "in the checkpointed function, pass use_reentrant=False, or, for its value alone, use torch.no_grad()"
            )
        n_experts, k = self.logits.shape[-1], self.expert_ids.shape[-1]
        check_tensor("expert_ids", self.expert_ids, [*["tokens"] * (self.logits.dim() - 1), "k"], INTEGERS)
        for dim in range(self.logits.dim() - 1):
            check_size("expert_ids", self.expert_ids, dim, self.logits.shape[dim], "as in logits")
        is_real = (local_ids(self.expert_ids.reshape(-1, k), n_experts, None) >= 0).any(1, keepdim=True)
        own = check_counts(self.counts if counts is None else counts, n_experts, self.logits)
        n_slots = k * is_real.sum() if counts is None else own.sum()  # a router may have dropped some of a token's
        total = sum_over(group, torch.cat([own, n_slots[None]]))
        logits = torch.where(is_real, upcast(self.logits.reshape(-1, n_experts)), 0)
        n_ranks = 1 if group is None else torch.distributed.get_world_size(group)
        return logits, is_real, total[:-1], n_ranks * k / total[-1].clamp(min=1).to(logits.dtype)


torch.export.register_dataclass(Routed, serialized_type_name="safe_ragged.Routed")
