"""A vector kernel leaves its rows in the order that the staging kernel would give them."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from safe_ragged.kernels.gemm.handover import places_of  # noqa: E402
from safe_ragged.kernels.gemm.sm90.packed.staging import reorder  # noqa: E402


@triton.jit
def both_orders(Out, BITS: tl.constexpr):
    columns = tl.arange(0, 128)
    tl.store(Out + places_of(columns, BITS), columns)
    tl.store(Out + 128 + columns[None, :], reorder(columns[None, :], BITS, 16))


@pytest.mark.cpu
@pytest.mark.parametrize("bits", [4, 8])
def test_the_two_orders_are_the_same(kernels, bits):
    out = torch.full((2, 128), -1, dtype=torch.int32)
    both_orders[(1,)](out, bits)
    assert out[0].tolist() == out[1].tolist() != list(range(128))
