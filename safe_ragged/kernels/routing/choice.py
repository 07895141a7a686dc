"""Top-k over each token's logits, and its gradient."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.layouts import Groups
from ..runtime import cdiv, empty, launch, power_of_two, replayed, strides
from ..runtime.dependent import await_inputs
from .ranking import best_experts, log_scores, softmax


@triton.jit
def _load_logits(Row, is_token, expert_stride, FIRST: tl.constexpr, END: tl.constexpr, N_EXPERTS: tl.constexpr):
    experts = tl.arange(FIRST, END)[None, :]
    inside = is_token & (experts < N_EXPERTS)
    return tl.load(Row + experts.to(tl.int64) * expert_stride, mask=inside, other=-float("inf")).to(tl.float32)


@triton.jit
def choose(
    Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, first, n_tokens, stores,
    TOKENS: tl.constexpr, N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, K_GROUPS: tl.constexpr,
    TOP2: tl.constexpr,
):  # fmt: skip
    """Choose for `TOKENS` tokens from `first` on. If `stores`, write their ids and weights.

    Return the ids, with -1 in the padding, and `[TOKENS, E_PADDED]`: whether a token took an expert.
    """
    tokens = first + tl.arange(0, TOKENS)[:, None]
    Row = Logits + tokens.to(tl.int64) * token_stride
    if TOKENS > 1 and E_PADDED == 256 and Row.dtype.element_ty.primitive_bitwidth == 32:
        # Loaded at once, a row would lie in two warps, and each round of the top-k would meet at barriers.
        low = _load_logits(Row, tokens < n_tokens, expert_stride, 0, 128, N_EXPERTS)
        high = _load_logits(Row, tokens < n_tokens, expert_stride, 128, 256, N_EXPERTS)
        logits = tl.reshape(tl.permute(tl.join(low, high), [0, 2, 1]), [TOKENS, E_PADDED])
    else:
        logits = _load_logits(Row, tokens < n_tokens, expert_stride, 0, E_PADDED, N_EXPERTS)
    ids, taken = best_experts(logits, Row, Bias, bias_stride, N_EXPERTS, K, K_PADDED, SIGMOID, GROUP, K_GROUPS, TOP2)

    rank = tl.arange(0, K_PADDED)[None, :]
    is_slot = (tokens < n_tokens) & (rank < K)
    if stores:
        chosen = tl.load(Row + ids.to(tl.int64) * expert_stride, mask=is_slot, other=-float("inf")).to(tl.float32)
        if NORMALIZE:
            weights = softmax(log_scores(chosen, SIGMOID))
        elif SIGMOID:
            weights = tl.sigmoid(chosen)
        else:
            highest = tl.max(logits, 1, keep_dims=True)
            weights = tl.exp(chosen - highest) / tl.sum(tl.exp(logits - highest), 1, keep_dims=True)
        if SCALE != 1:
            weights *= SCALE
        tl.store(Weights + tokens * K + rank, weights, mask=is_slot)
        tl.store(Ids + tokens * K + rank, ids, mask=is_slot)
    return tl.where(is_slot, ids, -1), taken & (tokens < n_tokens)


@triton.jit(do_not_specialize=["n_tokens"])
def topk_kernel(
    Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, n_tokens,
    TOKENS: tl.constexpr, N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, K_GROUPS: tl.constexpr,
    TOP2: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    choose(
        Weights, Ids, Logits, Bias, token_stride, expert_stride, bias_stride, tl.program_id(0) * TOKENS, n_tokens, True,
        TOKENS, N_EXPERTS, E_PADDED, K, K_PADDED, SIGMOID, NORMALIZE, SCALE, GROUP, K_GROUPS, TOP2,
    )  # fmt: skip


class Choice(NamedTuple):
    """A top-k, with the tensors that it fills."""

    weights: Tensor
    ids: Tensor
    logits: Tensor
    bias: Tensor | None
    sigmoid: bool
    normalize: bool
    scale: float
    groups: Groups | None

    @property
    def n_tokens(self) -> int:
        return self.logits.shape[0]

    @property
    def n_experts(self) -> int:
        return int(self.logits.shape[1])

    @property
    def k(self) -> int:
        return int(self.ids.shape[1])

    @property
    def padded_experts(self) -> int:
        return power_of_two(self.n_experts, 32)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """`Weights` to `n_tokens` of the kernels that call `choose`."""
        return *self[:4], *self.logits.stride(), *strides(self.bias, 1), self.n_tokens

    @property
    def constants(self) -> dict[str, Any]:
        """`N_EXPERTS` to `TOP2` of `choose`."""
        size, k_groups, top2 = self.groups or (self.n_experts, 1, False)
        return {
            "N_EXPERTS": self.n_experts, "E_PADDED": self.padded_experts, "K": self.k, "K_PADDED": power_of_two(self.k),
            "SIGMOID": self.sigmoid, "NORMALIZE": self.normalize, "SCALE": self.scale,
            "GROUP": size, "K_GROUPS": k_groups, "TOP2": top2,
        }  # fmt: skip


def new_choice(
    logits: Tensor, k: int, sigmoid: bool, normalize: bool, bias: Tensor | None, scale: float, groups: Groups | None,
    dtype: torch.dtype | None = None,
) -> Choice:  # fmt: skip
    shape = logits.shape[0], int(k)
    return Choice(
        empty(logits, shape, dtype), empty(logits, shape, torch.int32), logits, bias, sigmoid, normalize, scale, groups
    )


def _row_tiles(n_tokens: int, padded_experts: int) -> tuple[int, int]:
    """Tokens and warps for a program. Few tokens get a warp each, which is the shortest wait."""
    tokens = 1 if n_tokens <= 256 else max(2048 // padded_experts, 1)
    return tokens, min(max(tokens * padded_experts // 512, 1), 16)


def launch_topk(choice: Choice, invariant: bool = False) -> None:
    """A row's layout in registers orders its sums, so an `invariant` call keeps that of one token."""
    tokens, warps = _row_tiles(1 if invariant else choice.n_tokens, choice.padded_experts)
    launch(
        topk_kernel, (cdiv(choice.n_tokens, tokens), 1), *choice.arguments,
        TOKENS=tokens, **choice.constants, follows=False, num_warps=warps,
    )  # fmt: skip


@replayed
def topk(
    logits: Tensor,
    k: int,
    sigmoid: bool,
    normalize: bool,
    bias: Tensor | None,
    scale: float,
    groups: Groups | None,
    invariant: bool,
    in_float32: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the weights and int32 ids of each token's best `k` experts, both `[tokens, k]`."""
    choice = new_choice(logits, k, sigmoid, normalize, bias, scale, groups, torch.float32 if in_float32 else None)
    launch_topk(choice, invariant)
    return choice.weights, choice.ids


@triton.jit(do_not_specialize=["n_tokens"])
def topk_backward_kernel(
    Out, Grad, Ids, Logits, token_stride, expert_stride, n_tokens,
    TOKENS: tl.constexpr, N_EXPERTS: tl.constexpr, E_PADDED: tl.constexpr, K: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, SCALE: tl.constexpr,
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
    if SCALE != 1:
        grad *= SCALE

    if SIGMOID and not NORMALIZE:
        result = grad * tl.sigmoid(logits)
    else:
        if NORMALIZE:
            weights = softmax(tl.where(chosen, log_scores(logits, SIGMOID), -float("inf")))
        else:
            weights = softmax(logits)
        result = weights * (grad - tl.sum(grad * weights, 1, keep_dims=True))
    if SIGMOID:
        result *= tl.sigmoid(-logits)
    if SIGMOID or NORMALIZE:
        result = tl.where(chosen, result, 0.0)
    tl.store(Out + tokens * N_EXPERTS + experts, result, mask=inside)


@replayed
def topk_backward(grad: Tensor, logits: Tensor, ids: Tensor, sigmoid: bool, normalize: bool, scale: float) -> Tensor:
    """Return the gradient of the logits from that of the weights."""
    n_tokens, n_experts = logits.shape
    out = empty(logits, logits.shape)
    padded = power_of_two(n_experts, 32)
    tokens, warps = _row_tiles(n_tokens, padded)
    launch(
        topk_backward_kernel, (cdiv(n_tokens, tokens), 1), out, grad.contiguous(), ids.contiguous(), logits,
        *logits.stride(), n_tokens, TOKENS=tokens, N_EXPERTS=n_experts, E_PADDED=padded, K=ids.shape[1],
        SIGMOID=sigmoid, NORMALIZE=normalize, SCALE=scale, num_warps=warps,
    )  # fmt: skip
    return out
