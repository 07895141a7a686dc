"""The forward pass without a sort: the choice of kernels by size."""

from torch import Tensor

from ...formats import Gate
from ..rows import combine
from . import few_tokens, small_batch


def suits_decode(expert_ids: Tensor, w_up: Tensor) -> bool:
    """The projection down relies on the wait of the one up, so that must not be empty."""
    return w_up.shape[2] > 0 and (few_tokens.suits(expert_ids, w_up) or small_batch.suits(expert_ids, w_up))


def decode(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    expert_map: Tensor | None,
    gate: Gate,
) -> Tensor:
    """The whole forward pass, in two or three launches."""
    project = few_tokens.slot_matmul if few_tokens.suits(expert_ids, w_up) else small_batch.batch_matmul
    hidden, _ = project(x, w_up, b_up, expert_ids, expert_map, gate)
    if few_tokens.suits_token(expert_ids, w_down):
        return few_tokens.token_matmul(hidden, w_down, b_down, weights, expert_ids, expert_map)
    return combine(*project(hidden, w_down, b_down, expert_ids, expert_map, None), weights)
