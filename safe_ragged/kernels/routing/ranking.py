"""The device functions that score a token's experts, and find the best. A token's row lives in registers."""

import triton
import triton.language as tl

# A float16 or bfloat16 value leaves these low bits of a float32 free, and the expert's id goes there.
_ID_MASK = tl.constexpr(2**13 - 1)


@triton.constexpr_function
def _power_of_two(count):
    return 1 << (count - 1).bit_length()


@triton.jit
def softmax(x):
    exponentials = tl.exp(x - tl.max(x, 1, keep_dims=True))
    return exponentials / tl.sum(exponentials, 1, keep_dims=True)


@triton.jit
def log_scores(x, SIGMOID: tl.constexpr):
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
def _best_ids(keys, N_EXPERTS: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr, PACKED: tl.constexpr):
    """Each row's `K` highest, found in `K` rounds: their ids, `[tokens, K_PADDED]`, and their mask in `keys`."""
    ids = tl.arange(0, keys.shape[1])[None, :]
    rank = tl.arange(0, K_PADDED)[None, :]
    if PACKED:
        keys |= (ids ^ _ID_MASK).to(tl.uint32)
    keys = tl.where(ids < N_EXPERTS, keys, 0)
    best = tl.zeros([keys.shape[0], 1], tl.uint32)
    chosen = tl.zeros([keys.shape[0], K_PADDED], tl.int32)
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
    if PACKED:
        taken = keys >= best
    else:
        taken = (keys == 0) & (ids < N_EXPERTS)
    return chosen, taken


@triton.jit
def _biased_scores(logits, Bias, bias_stride, experts, exists, SIGMOID: tl.constexpr):
    """-inf where the logit is: no bias lifts a masked expert."""
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = softmax(logits)
    if Bias is not None:
        scores += tl.load(Bias + experts.to(tl.int64) * bias_stride, mask=exists, other=0).to(tl.float32)
    return tl.where(logits == -float("inf"), logits, scores)


@triton.jit
def _group_scores(values, GROUP_PADDED: tl.constexpr, TOP2: tl.constexpr):
    """`[tokens, groups * GROUP_PADDED]`, with -inf in the padding, to `[tokens, groups]`."""
    values = tl.where(values != values, float("inf"), values)
    members = tl.reshape(values, [values.shape[0], values.shape[1] // GROUP_PADDED, GROUP_PADDED])
    best = tl.max(members, 2)
    if TOP2:
        is_best = members == best[:, :, None]
        others = tl.max(tl.where(is_best, -float("inf"), members), 2)
        second = tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, best, others)
        best += tl.where(second == -float("inf"), 0.0, second)  # a masked expert adds nothing
    return best


@triton.jit
def _in_best_groups(
    ranking, IS_SCORE: tl.constexpr, N_EXPERTS: tl.constexpr, SIGMOID: tl.constexpr, GROUP: tl.constexpr,
    K_GROUPS: tl.constexpr, TOP2: tl.constexpr,
):  # fmt: skip
    """A mask for `ranking`, logits or scores: the experts of each token's best `K_GROUPS` groups of `GROUP`."""
    N_GROUPS: tl.constexpr = N_EXPERTS // GROUP
    GROUP_PADDED: tl.constexpr = _power_of_two(GROUP)
    values = ranking
    if TOP2 and not IS_SCORE:
        values = _biased_scores(ranking, None, 0, None, None, SIGMOID)
    if GROUP != GROUP_PADDED:  # put padding behind each group
        lanes = tl.arange(0, _power_of_two(N_GROUPS) * GROUP_PADDED)[None, :]
        exists = (lanes % GROUP_PADDED < GROUP) & (lanes // GROUP_PADDED < N_GROUPS)
        members = tl.where(exists, lanes // GROUP_PADDED * GROUP + lanes % GROUP_PADDED, 0)
        values = tl.gather(values, tl.broadcast_to(members, [values.shape[0], members.shape[1]]), 1)
        values = tl.where(exists, values, -float("inf"))
    keys = _ordered(_group_scores(values, GROUP_PADDED, TOP2))
    groups = tl.arange(0, keys.shape[1])[None, :]
    group_of = tl.arange(0, ranking.shape[1])[None, :] // GROUP
    if N_GROUPS <= 32:  # all groups rank at once, and a word says which have won
        own, other = keys[:, :, None], keys[:, None, :]
        is_ahead = (other > own) | ((other == own) & (groups[:, None, :] < groups[:, :, None]))
        has_won = (tl.sum(is_ahead.to(tl.int32), 2) < K_GROUPS) & (groups < N_GROUPS)
        word = tl.sum(has_won.to(tl.uint32) << (groups % 32).to(tl.uint32), 1, keep_dims=True)
        allowed = (word >> (group_of % 32).to(tl.uint32)) & 1 == 1
    else:
        allowed = tl.zeros(ranking.shape, tl.int1)
        for _ in range(K_GROUPS):
            winner = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), groups, N_GROUPS), 1, keep_dims=True)
            keys = tl.where(groups == winner, 0, keys)
            allowed |= group_of == winner
    return allowed


@triton.jit
def best_experts(
    logits, Row, Bias, bias_stride,
    N_EXPERTS: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr, SIGMOID: tl.constexpr,
    GROUP: tl.constexpr, K_GROUPS: tl.constexpr, TOP2: tl.constexpr,
):  # fmt: skip
    """The results of `_best_ids` for `logits`, which were loaded from `Row` and are -inf in the padding."""
    PACKED: tl.constexpr = (
        Bias is None and Row.dtype.element_ty.primitive_bitwidth == 16 and logits.shape[1] <= _ID_MASK + 1
    )
    # Both scores rise with the logit, which also tells apart scores that round to the same float.
    ranking = logits
    if Bias is not None:
        experts = tl.arange(0, logits.shape[1])[None, :]
        ranking = _biased_scores(logits, Bias, bias_stride, experts, experts < N_EXPERTS, SIGMOID)
    keys = _ordered(ranking)
    if GROUP * K_GROUPS < N_EXPERTS:
        allowed = _in_best_groups(ranking, Bias is not None, N_EXPERTS, SIGMOID, GROUP, K_GROUPS, TOP2)
        keys = tl.where(allowed, keys, _ID_MASK + 1)  # below the key of -inf
    return _best_ids(keys, N_EXPERTS, K, K_PADDED, PACKED)
