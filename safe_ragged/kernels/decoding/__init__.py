"""The forward pass without a sort: the choice of kernels by size."""

from torch import Tensor

from ...formats import Gate
from ...weights import Projection
from ..rows import combine
from . import few_tokens, small_batch


def suits_decode(x: Tensor, expert_ids: Tensor, up: Projection, down: Projection, invariant: bool) -> bool:
    """The projection down relies on the wait of the one up, so that must not be empty."""
    by_slot = not invariant and few_tokens.suits(expert_ids, up, down)
    return up.shape[2] > 0 and (by_slot or small_batch.suits(x, expert_ids, up))


def decode(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    gate: Gate,
    invariant: bool,
) -> Tensor:
    """The whole forward pass, in two or three launches, and one more for each rounding of rows."""
    by_slot = not invariant and few_tokens.suits(expert_ids, up, down)
    project = few_tokens.slot_matmul if by_slot else small_batch.batch_matmul
    hidden, _ = project(x, up, expert_ids, expert_map, gate)
    if by_slot and few_tokens.suits_token(expert_ids, down):
        return few_tokens.token_matmul(hidden, down, weights, expert_ids, expert_map)
    return combine(*project(hidden, down, expert_ids, expert_map, None), weights)
