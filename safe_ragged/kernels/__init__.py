"""The Triton kernels: the functions of `safe_ragged.reference`, for GPUs, and some shortcuts that it lacks.

Every kernel follows these rules.

1. It writes only to whole allocations, and gets each output's offset, row stride and length as arguments.
2. No load or store leaves its tensor, whatever the input values are.
3. The host never waits for the device.
4. No tensor is written through two arguments, and no tuple is an argument.
5. Nothing that varies with the token count is a `constexpr`, beyond a few fixed buckets.
6. It runs on the tensor's device, and address arithmetic that can pass 2^31 is 64-bit.
7. Its launch depends only on the arguments' layout and the TF32 setting, so that `replay` can repeat it.
"""

from .decoding import decode, suits_decode
from .gates import gate_backward
from .gemm.ragged import gated_matmul, matmul
from .gemm.weight_grad import weight_grad
from .metadata.make import make_metadata
from .metadata.remap import remap_metadata
from .routing import route, topk_route
from .routing.topk import topk, topk_backward
from .rows import combine, slice_sum, slot_dots, spread, spread_tokens
from .runtime.dependent import side_by_side
from .runtime.records import replay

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
    "side_by_side",
    "slice_sum",
    "slot_dots",
    "spread",
    "spread_tokens",
    "suits_decode",
    "topk",
    "topk_backward",
    "topk_route",
    "weight_grad",
]
