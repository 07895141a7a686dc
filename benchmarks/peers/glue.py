"""The steps between the peers' matmuls: vLLM's sort and sum, and one kernel in place of its large `_C` library."""

import math
from pathlib import Path

import torch
import triton
import triton.language as tl
import vllm_moe

from ..layers import DEVICE

torch.ops.load_library(str(Path(vllm_moe.__file__).with_name("_moe_C_stable_libtorch.abi3.so")))
moe_ops = torch.ops._moe_C


def new(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


@triton.jit
def _glue(
    X, Y, S, groups, G: tl.constexpr, W: tl.constexpr, SWIGLU: tl.constexpr, FP8: tl.constexpr, B: tl.constexpr,
    PADDED: tl.constexpr,
):  # fmt: skip
    """A row of `Y` has `G` groups of `W` columns, and a program takes `B` groups."""
    group, columns = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B), tl.arange(0, PADDED)[None, :]
    live = (group < groups)[:, None] & (columns < W)
    if SWIGLU:
        at = X + (group // G * (2 * G) + group % G)[:, None] * W + columns
        values = tl.load(at, live, 0.0).to(tl.float32)
        values = values * tl.sigmoid(values) * tl.load(at + G * W, live, 0.0).to(tl.float32)
    else:
        values = tl.load(X + group[:, None] * W + columns, live, 0.0).to(tl.float32)
    if FP8:
        scales = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) * (1 / 448)
        tl.store(S + group, scales, group < groups)
        values = tl.clamp(values * (1 / scales)[:, None], -448.0, 448.0)
    tl.store(Y + group[:, None] * W + columns, values.to(Y.dtype.element_ty), live)


def glue(x, *, swiglu=False, fp8=False):
    """SwiGLU of the two halves, then rounding to e4m3 as by `quantize_input`, in one pass. Returns rows and scales."""
    n_rows, width = len(x), x.shape[1] // (2 if swiglu else 1)
    if not (swiglu or fp8):
        return x, None
    group = width if fp8 == "token" else 128 if fp8 else math.gcd(width, 128)
    assert width % group == 0
    rows = new(n_rows, width, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16)
    scales = new(n_rows, width // group, dtype=torch.float32) if fp8 else None
    groups, padded = n_rows * width // group, triton.next_power_of_2(group)
    each = triton.cdiv(2048, padded)
    _glue[(triton.cdiv(groups, each),)](x, rows, scales, groups, width // group, group, swiglu, bool(fp8), each, padded)
    return rows, scales


def align(ids, block, n_experts):
    """The slots sorted by expert and padded to blocks, each block's expert, and the padded count."""
    size = ids.numel() + n_experts * (block - 1)
    if ids.numel() < n_experts:
        size = min(ids.numel() * block, size)
    order = [new(length, dtype=torch.int32) for length in (size, triton.cdiv(size, block), 1)]
    moe_ops.moe_align_block_size(ids, n_experts, block, *order, None)
    return order


def sum_slots(rows):
    """`[tokens, k, hidden]` to `[tokens, hidden]`."""
    out = new(rows.shape[0], rows.shape[2])
    moe_ops.moe_sum(rows, out)
    return out
