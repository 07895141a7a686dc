"""Reading expert ids: what the sorts and the kernel for few tokens share."""

import triton
import triton.language as tl
from torch import Tensor


def id_scalars(expert_ids: Tensor, expert_map: Tensor | None) -> tuple[int, ...]:
    """`token_stride` to `map_length` of `load_experts`."""
    return *expert_ids.stride(), *((0, 0) if expert_map is None else (expert_map.stride(0), expert_map.shape[0]))


@triton.jit
def load_experts(Ids, Map, token_stride, rank_stride, map_stride, map_length, slots, mask, n_experts, K: tl.constexpr):
    """The local expert of each slot, and -1 where it is dropped or masked."""
    at = (slots // K).to(tl.int64) * token_stride + (slots % K).to(tl.int64) * rank_stride
    ids = tl.load(Ids + at, mask=mask, other=0).to(tl.int64)
    if Map is not None:
        mask = mask & (ids >= 0) & (ids < map_length)
        ids = tl.load(Map + ids * map_stride, mask=mask, other=0).to(tl.int64)
    return tl.where(mask & (ids >= 0) & (ids < n_experts), ids, -1).to(tl.int32)


@triton.jit
def count_experts(experts, BINS: tl.constexpr):
    """`[BINS]`: how often each id below `BINS` occurs in `experts`, a vector that was loaded as one.

    Never pass a reshaped tile. A thread can then hold an element twice, and `tl.histogram` counts it twice.
    """
    if experts.numel < 128:
        counts = tl.sum((experts[:, None] == tl.arange(0, BINS)[None, :]).to(tl.int32), 0)
    else:
        counted = (experts >= 0) & (experts < BINS)
        counts = tl.histogram(tl.where(counted, experts, 0), BINS, mask=counted)
    return counts


@triton.jit
def count_lower(keys, others):
    """For each of `keys`, how many of `others` are lower: its place in their sorted order."""
    return tl.sum((others[:, None] < keys[None, :]).to(tl.int32), 0)
