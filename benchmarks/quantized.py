"""The quantised expert layer's forward pass with SwiGLU, from given ids, beside the peers with the same arithmetic."""

import contextlib
import functools
import importlib
import sys
import traceback

import torch

from safe_ragged import moe_experts, quantize

from .layers import LAYERS, MIXTRAL, ceilings, randn
from .peers.contender import ROUNDED_ROWS, Contender, dense_weights
from .report import mean_row, print_row
from .timing import compare_device_us

QWEN, GPT_OSS = LAYERS[:2]
CASES = [("mxfp4", GPT_OSS), ("int4", QWEN), ("fp8", QWEN), ("fp8", MIXTRAL)]
TOKENS = (1, 16, 64, 1024, 8192)
CHECKED_TOKENS = 64
NAMES = {"mxfp4": "MXFP4", "int4": "int4", "fp8": "FP8"}
BITS = {"mxfp4": 4 + 8 / 32, "int4": 4 + 16 / 128, "fp8": 8 + 32 / 128**2}  # of a weight, with its share of a scale
OPTIONS = {"mxfp4": {}, "int4": {"group_size": 128}, "fp8": {"quantize_input": True}}

# A contender is its column, then any further arguments of its `build`. A column shows its fastest contender.
OURS = ("Ours",)
CONTENDERS = {
    "mxfp4": [OURS, ("Humming",), ("Marlin",), ("Upstream", 4), ("Upstream", 8)],
    "int4": [OURS, ("Humming",), ("Marlin",)],
    "fp8": [OURS, ("Humming",), ("vLLM",), ("DeepGEMM",)],
}
PEERS = {
    "Humming": "humming",
    "Marlin": "marlin",
    "Upstream": "upstream",
    "vLLM": "vllm_triton",
    "DeepGEMM": "deepgemm",
}


def _ours(layer, format):
    packed = [quantize(w.mT, format, **OPTIONS[format]) for w in dense_weights(layer)]
    contender = Contender(
        lambda x, ids, weights: moe_experts(x, ids, weights, *packed),
        layer.hidden,
        lambda: [w.dequantize(torch.bfloat16).mT for w in packed],
    )
    return contender._replace(tolerance=ROUNDED_ROWS) if format == "fp8" else contender


def _build(key, format, layer):
    column, *arguments = key
    build = _ours if key == OURS else importlib.import_module(f"benchmarks.peers.{PEERS[column]}").build
    return build(layer, format, *arguments)


def _arguments(contender, layer, n_tokens):
    ids = layer.random_ids(n_tokens).int()
    return randn(n_tokens, contender.hidden), ids, randn(*ids.shape).float().softmax(1)


@contextlib.contextmanager
def _left_out_on_error(*what):
    """One failure must not cost the other figures."""
    try:
        yield
    except Exception as error:
        trace = "" if isinstance(error, ImportError) else traceback.format_exc(-2)[-800:]
        print("left out", *what, f"({type(error).__name__}: {str(error)[:200]})", trace, file=sys.stderr, flush=True)


@torch.no_grad()
def _warm_up(key, format, layer, token_counts):
    contender = _build(key, format, layer)
    for n_tokens in token_counts:
        contender.forward(*_arguments(contender, layer, n_tokens))


def warm_up_jobs():
    return [
        functools.partial(_warm_up, key, format, layer, token_counts)
        for format, layer in CASES
        for key in CONTENDERS[format]
        # Marlin comes compiled.
        for token_counts in ([TOKENS] if key == ("Marlin",) else [TOKENS[:1], TOKENS[1:3], TOKENS[3:]])
    ]


def checked_contenders(format, layer):
    contenders = {}
    for key in CONTENDERS[format]:
        with _left_out_on_error(*key, format, layer.name):
            contender = _build(key, format, layer)
            contender.check(*_arguments(contender, layer, CHECKED_TOKENS))
            contenders[key] = contender
    return contenders


def measure(format, layer, n_tokens, contenders):
    id_sets = [ids.int() for ids in layer.rotating_ids(n_tokens, BITS[format])]
    weights = randn(n_tokens, layer.k).float().softmax(1)
    xs = {width: randn(n_tokens, width) for width in {contender.hidden for contender in contenders.values()}}
    calls = {}
    for key, contender in contenders.items():
        with _left_out_on_error(*key, format, layer.name, n_tokens):
            its_calls = [functools.partial(contender.forward, xs[contender.hidden], ids, weights) for ids in id_sets]
            its_calls[0]()
            calls[key] = its_calls
    times = compare_device_us(calls, rounds=21 if n_tokens < 8192 else 9) if calls else {}
    best = {name: min((t for key, t in times.items() if key[0] == name), default=None) for name in ("Ours", *PEERS)}
    fastest = min((best[peer] for peer in PEERS if best[peer]), default=None)
    return {
        "Format": NAMES[format],
        "Layer": layer.name,
        "Tokens": f"{n_tokens:,}",
        "Read": layer.weight_bytes(id_sets[0], BITS[format]) / ceilings()[1],
        **best,
        "Speed-up": fastest / best["Ours"] if fastest and best["Ours"] else None,
    }


def _mean(format, rows):
    """Empty unless every row of the format has a speed-up."""
    own = [row for row in rows if row["Format"] == NAMES[format]]
    whole = len(own) == len(TOKENS) * sum(case[0] == format for case in CASES)
    return mean_row(own, ["Speed-up"] if whole else [], Format=NAMES[format], Layer="Geometric mean")


@torch.no_grad()
def run():
    rows = []
    for format, layer in CASES:
        contenders = checked_contenders(format, layer)
        for n_tokens in TOKENS:
            with _left_out_on_error(format, layer.name, n_tokens):
                rows.append(measure(format, layer, n_tokens, contenders))
                print_row(rows[-1])
    return [*rows, *(_mean(format, rows) for format in NAMES)]
