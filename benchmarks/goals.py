"""The speed targets on Hopper: which layers are timed beside which, and what their ratio should be."""

from collections.abc import Callable
from typing import NamedTuple

from .comparing import OURS, Entry
from .contender import VARIATIONS, formats_of
from .formats import fits
from .layers import DEEPSEEK_V2_LITE, LAYERS, MIXTRAL, OLMOE, Layer

QWEN, GPT_OSS, _ = LAYERS
TOKENS = (1, 16, 64, 1024, 8192)
REAL = (QWEN, GPT_OSS, OLMOE, DEEPSEEK_V2_LITE)
SHARDS = (QWEN.shard(8), QWEN.shard(4), OLMOE.shard(4), QWEN.shard(2))
DOWNLOADED = ("bf16", "fp8", "mxfp4", "nvfp4", "int4")

PEERS = {
    "bf16": ("FlashInfer", "vLLM", "Upstream"),
    "nvfp4": ("Humming", "Marlin"),
    "mxfp4": ("Humming", "Marlin", "Upstream"),
    "int4": ("Humming", "Marlin"),
    **dict.fromkeys(("mxfp4-token", "mxfp4-128", "int4-token", "int4-128"), ("Humming",)),
    "fp8": ("Humming", "vLLM", "DeepGEMM"),
    **dict.fromkeys(("fp8-channel", "fp8-tensor"), ("Humming", "vLLM")),
}
SETTINGS = ("tiles", "grouped_contiguous", "default", "atomic")
"""Those that a short run can go without."""


def _settings(who, format, layer, n_tokens):
    """Of a peer, as further arguments of its `build`. Its column shows the fastest."""
    if who == "Humming":
        paddings = ("layer",) if layer.hidden % 256 == layer.inner % 128 == 0 else ("layer", "tiles")
        return [(padding, "indexed") for padding in paddings] + [("layer", "grouped_contiguous")] * (n_tokens > 64)
    if who == "Upstream" and format == "mxfp4":
        return [(4,), (8,)]
    return {"vLLM": [("tuned",), ("default",)], "FlashInfer": [("atomic",), ("ordered",)]}.get(who, [()])


def _peers(ours, layer, n_tokens):
    format = ours.format
    return [Entry(who, format, its) for who in PEERS.get(format, ()) for its in _settings(who, format, layer, n_tokens)]


def _plain(ours, layer, n_tokens):
    """The projection up has two thirds of the weights."""
    up, down = formats_of(ours.format, *ours.options)
    return [Entry(OURS, up), Entry(OURS, up), Entry(OURS, down)]


def _fp8_then_bf16(ours, layer, n_tokens):
    return [Entry(OURS, "fp8" if n_tokens <= 64 else "bf16")]


def _bf16(ours, layer, n_tokens):
    return [ours._replace(format="bf16")]


def first_that_fit(count):
    return lambda format: [layer for layer in REAL if fits(format, layer)][:count]


class Target(NamedTuple):
    formats: tuple[str, ...]
    layers: Callable[[str], list[Layer]]
    """For a format."""
    beside: Callable[[Entry, Layer, int], list[Entry]] = _peers
    """For our entry, a layer and a token count. Of peers the fastest counts, and of our own layers the mean."""
    mean: float | None = None
    least: float | None = None
    """Of the speed-up on the peers: in the geometric mean, and in every row."""
    most: float | None = None
    most_at_one_token: float | None = None
    """Of our time over that of our own layers beside it."""
    variations: tuple[str, ...] = ("",)
    tokens: tuple[int, ...] = TOKENS
    trains: bool = False


TARGETS = {
    "nvfp4": Target(("nvfp4",), first_that_fit(3), mean=1.15, least=0.95),
    "fp8-rows": Target(("mxfp4-token", "mxfp4-128", "int4-token", "int4-128"), first_that_fit(3), mean=1.05, least=0.9),
    "fp8-by-token": Target(("fp8-channel", "fp8-tensor"), first_that_fit(3), mean=1.1),
    "eight-bit": Target(
        ("fp8-unrounded", "fp8-channel-unrounded", "mxfp8", "int8"), first_that_fit(1), _fp8_then_bf16, most=1.15
    ),
    "variations": Target(DOWNLOADED, first_that_fit(1), _plain, most=1.1, variations=VARIATIONS),
    "shards": Target(
        ("bf16", "fp8-channel", "fp8", "mxfp4"), lambda format: [it for it in SHARDS if fits(format, it)], mean=1.1
    ),
    "lora": Target(DOWNLOADED, first_that_fit(1), _plain, most=1.35, most_at_one_token=2, variations=("LoRA",)),
    "training": Target(
        DOWNLOADED[1:], first_that_fit(2), _bf16, most=1.2, variations=("", "LoRA"), tokens=TOKENS[3:], trains=True
    ),
    "bf16": Target(("bf16",), first_that_fit(3), mean=1.05),
    "quantized": Target(
        ("mxfp4", "int4", "fp8"), lambda format: {"mxfp4": [GPT_OSS], "fp8": [QWEN, MIXTRAL]}.get(format, [QWEN])
    ),
}
