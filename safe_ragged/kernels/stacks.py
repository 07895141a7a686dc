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


class PairedStack(NamedTuple):
    """A `Stack` whose outputs from `half` on lie in a second tensor with the same strides."""

    start: Tensor
    expert_stride: int
    k_stride: int
    n_stride: int
    second: Tensor
    half: int
    misaligned: int
    """0 if both start on a boundary of 16 bytes, which Triton sees as a multiple of 16, and otherwise 1."""


@triton.jit
def start_of(stack, columns):
    """The address from which the strides lead to these columns."""
    if len(stack) == 4:
        return stack.start
    else:
        # From a `where` of the two pointers, Triton 3.9 would load single elements.
        SIZE: tl.constexpr = stack.start.dtype.element_ty.primitive_bitwidth // 8
        gap = (stack.second.to(tl.int64) - stack.start.to(tl.int64)) // SIZE
        gap = tl.multiple_of(gap & -(16 // SIZE), 16 // SIZE) + (gap & (16 // SIZE - 1)) * stack.misaligned
        gap -= tl.cast(stack.half, tl.int64) * stack.n_stride
        return stack.start + (columns >= stack.half).to(tl.int64) * gap


@triton.jit
def column_pointers(stack, expert, columns):
    """To input 0 of `columns`, which is 64-bit."""
    return start_of(stack, columns) + expert.to(tl.int64) * stack.expert_stride + columns * stack.n_stride


@triton.jit
def load_stack(stack, expert, ks, columns, mask):
    """The elements at indices that broadcast together, and 0 where `mask` is false."""
    return tl.load(column_pointers(stack, expert, columns) + ks.to(tl.int64) * stack.k_stride, mask=mask, other=0)
