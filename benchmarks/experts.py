"""The expert layer's forward pass in bfloat16 with SwiGLU, from given ids, beside its peers and the roofline."""

import functools
import math
import sys

from safe_ragged import ClampedSwiGLU, moe_experts
from tests.support import data
from tests.support.accuracy import assert_agree

from .layers import LAYERS, n_copies, randn, random_weights
from .peers.transformers import transformers_batched, transformers_grouped
from .peers.upstream import upstream_layer
from .timing import compare_device_us

CASES = [(layer, n_tokens) for layer in LAYERS for n_tokens in (1, 64, 1024, 8192)]
REAL_CASES = [(LAYERS[2], name) for name in data.LAYERS]


def ids_for(layer, tokens):
    return data.real_routing(tokens).long().cuda() if tokens in data.LAYERS else layer.random_ids(tokens)


def _runs(key, call):
    """Upstream's split-K does not compile on every Triton."""
    try:
        call()
    except Exception as error:
        print(f"left out {key}: {type(error).__name__}: {str(error)[-200:]}", file=sys.stderr)
        return False
    return True


def contenders(layer, ids, copies):
    """Lists of calls by (contender, variant), one call for each set of weights."""
    x, weights = randn(len(ids), layer.hidden), randn(*ids.shape).softmax(1)
    upstream = functools.partial(upstream_layer, logits=randn(len(ids), layer.n_experts))
    calls = {}
    for k_major in (True, False):
        shapes = (layer.hidden, 2 * layer.inner), (layer.inner, layer.hidden)
        sets = [[random_weights(layer.n_experts, *shape, k_major) for shape in shapes] for _ in range(copies)]
        functions = {("ours", k_major): (moe_experts, ids)}
        for split_k in (1, 4, None) if len(ids) == 1 else (1, None):  # None leaves it to upstream
            variant = functools.partial(upstream, constraints={"split_k": split_k})
            functions["upstream", k_major, split_k] = variant, ids.int()
        if k_major:
            functions["transformers", "grouped_mm"] = transformers_grouped, ids
            if len(ids) == 1:
                functions["transformers", "batched_mm"] = transformers_batched, ids
        for key, (function, its_ids) in functions.items():
            calls[key] = [functools.partial(function, x, its_ids, weights, *matrices) for matrices in sets]
            if key[0] == "upstream" and key[2] != 1 and not _runs(key, calls[key][0]):
                del calls[key]
    ours = calls["ours", True][0]
    assert_agree(ours(), calls["transformers", "grouped_mm"][0]())
    assert_agree(ours(activation=ClampedSwiGLU(alpha=1.0, limit=math.inf)), calls["upstream", True, 1][0]())
    return calls


def _warm_up(layer, tokens):
    for calls in contenders(layer, ids_for(layer, tokens), 1).values():
        calls[0]()


def warm_up_jobs():
    return [functools.partial(_warm_up, *case) for case in CASES]


def measure(layer, tokens):
    ids = ids_for(layer, tokens)
    times = compare_device_us(contenders(layer, ids, n_copies(layer.weight_bytes(ids))))
    ours = times["ours", True]
    best = {peer: min(t for key, t in times.items() if key[0] == peer) for peer in ("upstream", "transformers")}
    return {
        "Layer": layer.name,
        "Tokens": f"8,192, real {tokens}" if tokens in data.LAYERS else f"{tokens:,}",
        "Roofline": layer.roofline_us(ids),
        "Ours": ours,
        "Ours, untransposed": times["ours", False],
        "Upstream": best["upstream"],
        "transformers": best["transformers"],
        "Speed-up on upstream": best["upstream"] / ours,
        "Speed-up on transformers": best["transformers"] / ours,
    }


def run():
    return [measure(*case) for case in (*CASES, *REAL_CASES)]
