"""The Triton back end.

Every kernel follows these rules.

1. It writes only to whole allocations. Where one holds padded outputs, it gets their offsets and row strides.
   The one exception is the counter in `Slices.block_offs`, which lives inside an opaque operator.
2. No load or store leaves its tensor, whatever the input values are.
3. The host never waits for the device.
4. No tensor is written through two arguments. A kernel that a compiler sees, as the metadata's, takes no tuple.
5. Nothing that varies with the token count is a `constexpr`, beyond a few fixed buckets.
6. Address arithmetic that can pass 2^31 is 64-bit.
7. Its launcher uses `runtime.empty` and `runtime.launch`, and no other PyTorch operation, so that it can be replayed.
   It depends only on the geometry of its arguments and on the TF32 setting.
"""

from .experts import experts, experts_backward, sorted_experts, sorted_experts_backward
from .matmul import invariant_linear, ragged_matmul, ragged_matmul_backward
from .metadata.make import make_metadata
from .metadata.remap import remap_metadata
from .routing import route, topk_route
from .routing.choice import topk, topk_backward
from .rows import combine, slot_dots, spread, sum_into_sources
from .warming import warm_up

NAME = "triton"

__all__ = [
    "NAME",
    "combine",
    "experts",
    "experts_backward",
    "invariant_linear",
    "make_metadata",
    "ragged_matmul",
    "ragged_matmul_backward",
    "remap_metadata",
    "route",
    "slot_dots",
    "sorted_experts",
    "sorted_experts_backward",
    "spread",
    "sum_into_sources",
    "topk",
    "topk_backward",
    "topk_route",
    "warm_up",
]
