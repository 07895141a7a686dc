"""Top-k over each token's logits, and its gradient. A token's row lives in registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, cdiv, launch, overlap, power_of_two, strides

# A float16 or bfloat16 value leaves these low bits of a float32 free, and the expert's id goes there.
_ID_MASK = tl.constexpr(2**13 - 1)


@triton.jit
def _softmax(x):
    exponentials = tl.exp(x - tl.max(x, 1, keep_dims=True))
    return exponentials / tl.sum(exponentials, 1, keep_dims=True)


@triton.jit
def _log_scores(x, SIGMOID: tl.constexpr):
    """Up to a constant. Normalising in logarithms lets scores too small for float32 still sum to 1."""
    if SIGMOID:
        x = tl.where(x > 0, 0.0, x) - tl.log(1 + tl.exp(-tl.abs(x)))
    return x


@triton.jit
def _ordered(x):
    """Unsigned keys in the order of `x`, all above 0. The two zeros tie, and NaN is highest."""
    bits = x.to(tl.uint32, bitcast=True)
    keys = tl.where(x < 0, 0x80000000 - (bits & 0x7FFFFFFF), bits | 0x80000000)
    return tl.where(x != x, 0xFFFFE000, keys).to(tl.uint32)


@triton.jit
def _best_ids(ranking, N_EXPERTS: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr, PACKED: tl.constexpr):
    """`[tokens, K_PADDED]`: the ids of each row's `K` highest, in `K` rounds."""
    ids = tl.arange(0, ranking.shape[1])[None, :]
    rank = tl.arange(0, K_PADDED)[None, :]
    keys = _ordered(ranking)
    if PACKED:
        keys |= (ids ^ _ID_MASK).to(tl.uint32)
    keys = tl.where(ids < N_EXPERTS, keys, 0)
    best = tl.zeros([ranking.shape[0], 1], tl.uint32)
    chosen = tl.zeros([ranking.shape[0], K_PADDED], tl.int32)
    for j in tl.range(0, K, loop_unroll_factor=min(K, 8)):
        if PACKED:
            # The keys differ. Subtraction wraps those below the last winner round to the top, so none is erased.
            step = tl.max(tl.sub(keys, best, sanitize_overflow=False), 1, keep_dims=True)
            best = tl.add(best, step, sanitize_overflow=False)
            winner = (best & _ID_MASK).to(tl.int32) ^ _ID_MASK
        else:
            winner = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), ids, N_EXPERTS), 1, keep_dims=True)
            keys = tl.where(ids == winner, 0, keys)
        chosen = tl.where(rank == j, winner, chosen)
    return chosen


@triton.jit
def choose(
    Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, first, n_tokens, stores,
    TOKENS: tl.constexpr, N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    """Return the ids of `TOKENS` tokens from `first` on, -1 in the padding. If `stores`, write them and the weights."""
    tokens = first + tl.arange(0, TOKENS)[:, None]
    experts = tl.arange(0, E_PADDED)[None, :]
    Row = Logits + tokens.to(tl.int64) * token_stride
    inside = (tokens < n_tokens) & (experts < N_EXPERTS)
    logits = tl.load(Row + experts.to(tl.int64) * expert_stride, mask=inside, other=-float("inf")).to(tl.float32)
    if Bias is None:
        # Both scores rise with the logit, which also tells apart scores that round to the same float.
        PACKED: tl.constexpr = Logits.dtype.element_ty.primitive_bitwidth == 16 and E_PADDED <= _ID_MASK + 1
        ids = _best_ids(logits, N_EXPERTS, K, K_PADDED, PACKED)
    else:
        bias = tl.load(Bias + experts.to(tl.int64) * bias_stride, mask=experts < N_EXPERTS, other=0).to(tl.float32)
        if SIGMOID:
            scores = tl.sigmoid(logits)
        else:
            scores = _softmax(logits)
        ids = _best_ids(scores + bias, N_EXPERTS, K, K_PADDED, False)

    rank = tl.arange(0, K_PADDED)[None, :]
    is_slot = (tokens < n_tokens) & (rank < K)
    if stores:
        chosen = tl.load(Row + ids.to(tl.int64) * expert_stride, mask=is_slot, other=-float("inf")).to(tl.float32)
        if NORMALIZE:
            weights = _softmax(_log_scores(chosen, SIGMOID))
        elif SIGMOID:
            weights = tl.sigmoid(chosen)
        else:
            highest = tl.max(logits, 1, keep_dims=True)
            weights = tl.exp(chosen - highest) / tl.sum(tl.exp(logits - highest), 1, keep_dims=True)
        tl.store(Weights + tokens * K + rank, weights, mask=is_slot)
        tl.store(Ids + tokens * K + rank, ids, mask=is_slot)
    return tl.where(is_slot, ids, -1)


@triton.jit(do_not_specialize=["n_tokens"])
def topk_kernel(
    Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, n_tokens,
    TOKENS: tl.constexpr, N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    choose(
        Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, tl.program_id(0) * TOKENS, n_tokens, True,
        TOKENS, N_EXPERTS, E_PADDED, K, K_PADDED, SIGMOID, NORMALIZE,
    )  # fmt: skip


def prepare(
    logits: Tensor, k: int, sigmoid: bool, normalize: bool, bias: Tensor | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments and constants of `choose`. The first two arguments are the new weights and ids."""
    n_tokens, n_experts = logits.shape
    weights = torch.empty((n_tokens, k), dtype=logits.dtype, device=logits.device)
    ids = torch.empty((n_tokens, k), dtype=torch.int32, device=logits.device)
    constants = {
        "N_EXPERTS": n_experts,
        "E_PADDED": power_of_two(n_experts, 32),
        "K": k,
        "K_PADDED": power_of_two(k),
        "SIGMOID": sigmoid,
        "NORMALIZE": normalize,
    }
    return (weights, ids, logits, bias, *logits.stride(), *strides(bias, 1), n_tokens), constants


def _row_tiles(n_tokens: int, padded_experts: int) -> tuple[int, int]:
    """Tokens and warps for a program. Few tokens get a warp each, which is the shortest wait."""
    tokens = 1 if n_tokens <= 256 else max(2048 // padded_experts, 1)
    return tokens, min(max(tokens * padded_experts // 512, 1), 16)


def topk(logits: Tensor, k: int, sigmoid: bool, normalize: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the weights and int32 ids of each token's best `k` experts, both `[tokens, k]`."""
    arguments, constants = prepare(logits, k, sigmoid, normalize, bias)
    tokens, warps = _row_tiles(logits.shape[0], constants["E_PADDED"])
    launch(
        topk_kernel, (cdiv(logits.shape[0], tokens), 1), *arguments,
        TOKENS=tokens, **constants, **overlap(logits.device, follows=False), num_warps=warps,
    )  # fmt: skip
    return arguments[0], arguments[1]


@triton.jit(do_not_specialize=["n_tokens"])
def topk_backward_kernel(
    Out, Grad, Ids, Logits, token_stride, expert_stride, n_tokens,
    TOKENS: tl.constexpr, N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    experts = tl.arange(0, E_PADDED)[None, :]
    inside = (tokens < n_tokens) & (experts < N_EXPERTS)
    at = tokens * token_stride + experts.to(tl.int64) * expert_stride
    logits = tl.load(Logits + at, mask=inside, other=-float("inf")).to(tl.float32)
    grad = tl.zeros([TOKENS, E_PADDED], tl.float32)
    chosen = tl.zeros([TOKENS, E_PADDED], tl.int1)
    for j in tl.range(0, K, loop_unroll_factor=min(K, 8)):
        hit = experts == tl.load(Ids + tokens * K + j, mask=tokens < n_tokens, other=0)
        grad = tl.where(hit, tl.load(Grad + tokens * K + j, mask=tokens < n_tokens, other=0).to(tl.float32), grad)
        chosen |= hit

    if SIGMOID and not NORMALIZE:
        result = grad * tl.sigmoid(logits)
    else:
        if NORMALIZE:
            weights = _softmax(tl.where(chosen, _log_scores(logits, SIGMOID), -float("inf")))
        else:
            weights = _softmax(logits)
        result = weights * (grad - tl.sum(grad * weights, 1, keep_dims=True))
    if SIGMOID:
        result *= tl.sigmoid(-logits)
    if SIGMOID or NORMALIZE:
        result = tl.where(chosen, result, 0.0)
    tl.store(Out + tokens * N_EXPERTS + experts, result, mask=inside)


def topk_backward(grad: Tensor, logits: Tensor, ids: Tensor, sigmoid: bool, normalize: bool) -> Tensor:
    """Return the gradient of the logits from that of the weights."""
    n_tokens, n_experts = logits.shape
    out = torch.empty(logits.shape, dtype=logits.dtype, device=logits.device)
    padded = power_of_two(n_experts, 32)
    tokens, warps = _row_tiles(n_tokens, padded)
    launch(
        topk_backward_kernel, (cdiv(n_tokens, tokens), 1), out, grad.contiguous(), ids.contiguous(), logits,
        *logits.stride(), n_tokens, TOKENS=tokens, N_EXPERTS=n_experts, E_PADDED=padded, K=ids.shape[1],
        SIGMOID=sigmoid, NORMALIZE=normalize, num_warps=warps,
    )  # fmt: skip
    return out
