"""The Triton kernels: the functions of `safe_ragged.reference`, for GPUs.

Every kernel follows these rules.

1. It writes only to whole allocations, and gets each output's offset, row stride and length as arguments.
2. No load or store leaves its tensor, whatever the input values are.
3. The host never waits for the device.
4. No tensor is written through two arguments, and no tuple is an argument.
5. Nothing that varies with the token count is a `constexpr`, beyond a few fixed buckets.
6. It runs on the tensor's device, and address arithmetic that can pass 2^31 is 64-bit.
"""

from .choice import topk, topk_backward
from .few_tokens import decode, suits_decode
from .gates import gate_backward
from .make import make_metadata
from .ragged import gated_matmul, matmul
from .ragged_grad import weight_grad
from .records import replay
from .remap import remap_metadata
from .routing import route, topk_route
from .rows import combine, slice_sum, slot_dots, spread

NAME = "triton"

__all__ = [
    "NAME",
    "combine",
    "decode",
    "gate_backward",
    "gated_matmul",
    "make_metadata",
    "matmul",
    "remap_metadata",
    "replay",
    "route",
    "slice_sum",
    "slot_dots",
    "spread",
    "suits_decode",
    "topk",
    "topk_backward",
    "topk_route",
    "weight_grad",
]
