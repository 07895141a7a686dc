"""The expert layer's forward pass in bfloat16 with SwiGLU, from given ids, beside its peers and the roofline."""

import functools
import math
import sys

from safe_ragged import ClampedSwiGLU, moe_experts
from tests.support import data
from tests.support.accuracy import assert_agree

from .layers import LAYERS, MIXTRAL, n_copies, randn, random_weights
from .peers import sonic
from .peers.cublas import bare_products
from .peers.transformers import transformers_batched, transformers_grouped
from .peers.upstream import upstream_layer
from .report import mean_row, print_row
from .timing import compare_device_us

ALL_LAYERS, LARGE = (*LAYERS, MIXTRAL), (1024, 2048, 8192)
CASES = [(layer, n_tokens) for layer in ALL_LAYERS for n_tokens in (1, 64, *LARGE)]
REAL_CASES = [(LAYERS[2], name) for name in data.LAYERS]
PEERS = ("upstream", "SonicMoE", "transformers", "cuBLAS")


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


def contenders(layer, ids, copies, with_sonic):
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
        if k_major and len(ids) in LARGE:
            calls["cuBLAS",] = [bare_products(ids.numel(), *matrices) for matrices in sets]
            if with_sonic:
                its_layer = functools.partial(sonic.sonic_layer, x, ids.int(), weights.float())
                calls["SonicMoE",] = [functools.partial(its_layer, sonic.interleaved(up), down) for up, down in sets]
                assert_agree(calls["ours", True][0](), calls["SonicMoE",][0]())
    ours = calls["ours", True][0]
    assert_agree(ours(), calls["transformers", "grouped_mm"][0]())
    assert_agree(ours(activation=ClampedSwiGLU(alpha=1.0, limit=math.inf)), calls["upstream", True, 1][0]())
    return calls


def _warm_up(layer, tokens):
    for calls in contenders(layer, ids_for(layer, tokens), 1, False).values():
        calls[0]()


def warm_up_jobs():
    return sonic.warm_up_jobs(sonic.FORWARD, ALL_LAYERS, LARGE) + [functools.partial(_warm_up, *case) for case in CASES]


def measure(layer, tokens):
    ids = ids_for(layer, tokens)
    times = compare_device_us(contenders(layer, ids, n_copies(layer.weight_bytes(ids)), sonic.installed()), rounds=15)
    ours = times["ours", True]
    best = {peer: min((t for key, t in times.items() if key[0] == peer), default=None) for peer in PEERS}
    row = {
        "Layer": layer.name,
        "Tokens": f"8,192, real {tokens}" if tokens in data.LAYERS else f"{tokens:,}",
        "Roofline": layer.roofline_us(ids),
        "Ours": ours,
        "Ours, untransposed": times["ours", False],
        "Upstream": best.pop("upstream"),
        **best,
    }
    row["Speed-up"] = min(row["Upstream"], row["SonicMoE"] or math.inf) / ours
    row["Speed-up on transformers"] = row["transformers"] / ours
    row["Ours over cuBLAS"] = row["cuBLAS"] and ours / row["cuBLAS"]
    print_row(row)
    return row


def run():
    rows = [measure(*case) for case in (*CASES, *REAL_CASES)]
    largest = [row for row in rows if row["Tokens"].startswith("8,192")]
    return [*rows, mean_row(largest, list(rows[0])[-3:], Layer="Geometric mean", Tokens="8,192")]
