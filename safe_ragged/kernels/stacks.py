"""How a kernel addresses a tensor that has a part for each expert."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Stack(NamedTuple):
    """One array for each expert, indexed by an output of the projection, `n`, and an input, `k`."""

    start: Tensor
    expert_stride: int
    k_stride: int
    n_stride: int


@triton.jit
def column_pointers(stack, expert, columns):
    """To input 0 of `columns`, which is 64-bit."""
    return stack.start + expert.to(tl.int64) * stack.expert_stride + columns * stack.n_stride


@triton.jit
def load_stack(stack, expert, ks, columns, mask):
    """The elements at indices that broadcast together, and 0 where `mask` is false."""
    return tl.load(column_pointers(stack, expert, columns) + ks.to(tl.int64) * stack.k_stride, mask=mask, other=0)
