"""Time the expert layer beside that of another checkout, such as the last release, in one process.

The other one is copied under another name, because operators cannot be registered twice. A ratio is our time over its.
"""

import argparse
import functools
import importlib
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from .formats import FORMATS
from .goals import TARGETS, TOKENS
from .host import host_us
from .layers import LAYERS, MIXTRAL, Layer, randn, random_weights
from .parallel import run_in_processes
from .report import print_row
from .timing import compare_device_us

PACKAGES = ("safe_ragged", "other_ragged")
CASES = [(format, layer) for format in TARGETS["quantized"].formats for layer in TARGETS["quantized"].layers(format)]


class Row(NamedTuple):
    layer: Layer
    format: str | None
    n_tokens: int
    trained: str = ""
    """What gets gradients beside the input and the routing weights: "matrices", "LoRA" or "frozen" for nothing."""


ROWS = [
    *(Row(layer, None, n_tokens) for layer in (*LAYERS, MIXTRAL) for n_tokens in (1, 64, 1024, 2048, 8192)),
    *(Row(layer, None, 8192, "matrices") for layer in (*LAYERS, MIXTRAL)),
    *(Row(LAYERS[0], None, n_tokens, "LoRA") for n_tokens in (1024, 8192)),
    *(Row(layer, format, n_tokens) for format, layer in CASES for n_tokens in TOKENS),
    *(Row(layer, format, n_tokens, "frozen") for format, layer in CASES[:3] for n_tokens in (1024, 8192)),
]
HOST_ROWS = [Row(LAYERS[0], format, 1024, trained) for format in (None, "int4") for trained in ("", "frozen")]


def _copy_renamed(checkout, folder):
    copy = shutil.copytree(checkout / PACKAGES[0], folder / PACKAGES[1], ignore=shutil.ignore_patterns("__pycache__"))
    for path in copy.rglob("*.py"):
        path.write_text(path.read_text().replace(*PACKAGES))


@functools.lru_cache(maxsize=2)
def _matrices(package, layer, format):
    torch.manual_seed(0)
    shapes = (layer.hidden, 2 * layer.inner), (layer.inner, layer.hidden)
    matrices = [random_weights(layer.n_experts, *shape) for shape in shapes]
    if format:
        return [package.quantize(w, format, **FORMATS[format].options(*w.shape[1:])) for w in matrices]
    return matrices


def _calls(name, row):
    """One for each set of ids. Both packages get the same values."""
    package, layer = importlib.import_module(name), row.layer
    matrices = _matrices(package, layer, row.format)
    torch.manual_seed(1)
    leaves, options = [randn(row.n_tokens, layer.hidden), randn(row.n_tokens, layer.k).softmax(1)], {}
    if row.trained == "matrices":
        leaves += (matrices := [w.detach() for w in matrices])
    for side, w in zip(("lora_up", "lora_down"), matrices, strict=True) if row.trained == "LoRA" else ():
        leaves += [random_weights(len(w), *shape, False).float() for shape in ((w.shape[1], 16), (16, w.shape[2]))]
        options[side] = package.LoRA(*leaves[-2:])
    x, weights, *_ = [leaf.requires_grad_(bool(row.trained)) for leaf in leaves]

    def call(ids):
        out = package.moe_experts(x, ids, weights, *matrices, **options)
        return torch.autograd.grad(out, leaves, x.detach())[0] if row.trained else out

    return [
        functools.partial(call, ids) for ids in layer.rotating_ids(row.n_tokens, FORMATS[row.format or "bf16"].bits)
    ]


def _warm_up(name, row):
    _calls(name, row)[0]()


def _report(row, clock, ours, theirs):
    labels = {"Layer": row.layer.name, "Format": row.format or "bf16", "Tokens": row.n_tokens, "Trained": row.trained}
    print_row(labels | {"Clock": clock, "Ours": ours, "Other": theirs, "Ratio": f"{ours / theirs:.3f}"})
    return ours / theirs


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root of the other checkout")
    with tempfile.TemporaryDirectory() as folder:
        _copy_renamed(parser.parse_args().checkout, Path(folder))
        sys.path.append(folder)
        # Mixtral in every process at once would not fit. A quarter of its experts and tokens takes the same kernels.
        cut = [row._replace(layer=MIXTRAL._replace(n_experts=2), n_tokens=row.n_tokens // 4) for row in ROWS]
        light = [its if row.layer is MIXTRAL and row.n_tokens > 64 else row for row, its in zip(ROWS, cut, strict=True)]
        run_in_processes([functools.partial(_warm_up, name, row) for row in reversed(light) for name in PACKAGES])
        ratios = []
        for row in ROWS:
            calls = {name: _calls(name, row) for name in PACKAGES}
            ours, theirs = (its[0]().float() for its in calls.values())
            if not (ours - theirs).norm() < 0.05 * theirs.norm():
                print("the results differ:", row)
            ratios.append(_report(row, "device", *compare_device_us(calls, rounds=45).values()))
        for row in HOST_ROWS:
            calls = [_calls(name, row)[0] for name in PACKAGES]
            samples = [[host_us(call)[0] for call in calls] for _ in range(200)]
            _report(row, "host", *map(statistics.median, zip(*samples, strict=True)))
    print(f"device: {statistics.geometric_mean(ratios):.3f} in the mean, from {min(ratios):.3f} to {max(ratios):.3f}")


if __name__ == "__main__":
    main()
