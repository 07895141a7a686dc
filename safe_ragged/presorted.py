"""The experts on rows that a model has sorted itself."""

from __future__ import annotations

from torch import Tensor

from ._core.checks import INTEGERS, check_count, check_devices, check_size, check_tensor
from ._core.limits import MAX_SLOTS
from ._ops import presorted as operators
from .activations import Activation
from .metadata import make_ragged_tensor_metadata
from .moe import Bias, Matrices, Up, check_experts, unfused_experts


def sorted_experts(
    x: Tensor,
    counts: Tensor,
    w_up: Up,
    w_down: Matrices,
    *,
    b_up: Bias = None,
    b_down: Tensor | None = None,
    activation: Activation = "swiglu",
) -> Tensor:
    """Send the first `counts[0]` rows through expert 0, the next `counts[1]` through expert 1, and so on.

    The other arguments are those of `moe_experts`, and the same activations are fused.

    Args:
        x: `[rows, hidden]`.
        counts: `[experts]`, of any integer dtype. A negative count is 0, and counts are cut at the last row.

    Returns:
        `[rows, hidden]`. Rows after the counts' sum are zeros, and reach no gradient even if they are NaN.

    >>> import torch
    >>> x, w_up, w_down = torch.ones(4, 1), torch.ones(2, 1, 1), torch.tensor([[[10.0]], [[20.0]]])
    >>> sorted_experts(x, torch.tensor([1, 2]), w_up, w_down, activation=torch.relu).tolist()
    [[10.0], [20.0], [20.0], [0.0]]
    """
    x, ups, down, gate = check_experts(x, "rows", w_up, w_down, b_up, b_down, activation)
    check_count("len(x)", x.shape[0], 0, MAX_SLOTS)
    check_tensor("counts", counts, ("experts",), INTEGERS)
    check_size("counts", counts, 0, down.shape[0], "the experts of w_up")
    check_devices("x", x, counts=counts)
    if gate is None or len(ups) == 2:
        return unfused_experts(x, ups, down, activation, make_ragged_tensor_metadata(counts, x.shape[0]))
    return operators.sorted_experts(x, counts, ups[0], down, gate)
