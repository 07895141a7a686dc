"""The host's time for an eager call of the Qwen3 layer, at a token count that is new and at one that is repeated."""

import functools
import random
import statistics
import time

import torch

from safe_ragged import moe_experts

from .layers import LAYERS, randn, random_weights

LAYER = LAYERS[0]
# The first pass compiles and records each bucket. The second meets none of its token counts.
SEEN = range(256, 4100, 64)
NEW = random.Random(0).sample([count for count in range(257, 4096) if count not in SEEN], 60)
CALLS = {"First call": slice(0, 1), "Second call": slice(1, 2), "Repeated": slice(3, 6)}


def host_us(call):
    """The device is idle, so the host waits for nothing."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    return 1e6 * (time.perf_counter() - start), result


def _calls(n_tokens, matrices):
    """Return a function that times each pass once."""
    x, ids, weights = randn(n_tokens, LAYER.hidden), LAYER.random_ids(n_tokens), randn(n_tokens, LAYER.k)
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weights, *matrices)]
    inference = functools.partial(moe_experts, x, ids, weights, *matrices)
    training = functools.partial(moe_experts, leaves[0], ids, *leaves[1:])

    def timed():
        forward_us, out = host_us(training)
        backward_us, _ = host_us(functools.partial(torch.autograd.grad, out, leaves, x))
        return {"Inference": host_us(inference)[0], "Forward, with gradients": forward_us, "Backward": backward_us}

    return timed


def _matrices():
    shapes = (LAYER.hidden, 2 * LAYER.inner), (LAYER.inner, LAYER.hidden)
    return [random_weights(LAYER.n_experts, *shape) for shape in shapes]


def _warm_up(n_tokens):
    _calls(n_tokens, _matrices())()


def warm_up_jobs():
    return [functools.partial(_warm_up, n_tokens) for n_tokens in (256, 512, 1024, 2048, 4096)]


def run():
    matrices = _matrices()
    for n_tokens in SEEN:
        _calls(n_tokens, matrices)()
    # Each sample starts with a known count, as a model's layer follows other calls. That warms the processor's caches.
    known, rows = _calls(SEEN[0], matrices), []
    samples = [[call() for call in (known, *[_calls(n_tokens, matrices)] * 6)][1:] for n_tokens in NEW]
    for name in samples[0][0]:
        row = {column: statistics.median(t[name] for s in samples for t in s[calls]) for column, calls in CALLS.items()}
        rows.append({"Pass": name, **row, "First over repeated": row["First call"] / row["Repeated"]})
    return rows
