"""The expert layer at one token on the CPU, with packed matrices beside dense ones. It needs no GPU."""

import argparse
import functools
import platform
import re
import time
from pathlib import Path

import torch

from safe_ragged import moe_experts, quantize

from . import report
from .formats import repeated
from .layers import LAYERS

FORMATS = {
    "MXFP4": ("mxfp4", {}),
    "NVFP4": ("nvfp4", {}),
    "int4": ("int4", {}),
    "int4, zero points": ("int4", {"group_size": 64, "zero_points": True}),
    "FP8": ("fp8", {}),
    "int8": ("int8", {}),
}
_ROUNDS = 20


def _seconds(call):
    """Of the processor, which other programs on the machine change less than the wall time."""
    start = time.process_time()
    call()
    return time.process_time() - start


def measure(layer, dtype):
    """The contenders take turns, which keeps each one's weights out of the cache. Each figure is a minimum."""
    shapes = (2 * layer.inner, layer.hidden), (layer.hidden, layer.inner)
    dense = [(torch.randn(1, *shape) * shape[1] ** -0.5).to(dtype) for shape in shapes]
    matrices = {"dense": [repeated(w, layer.k).mT for w in dense]}
    for name, (format, options) in FORMATS.items():
        matrices[name] = [repeated(quantize(w.mT, format, **options), layer.k) for w in dense]
    token = torch.randn(1, layer.hidden, dtype=dtype), torch.arange(layer.k)[None], torch.rand(1, layer.k, dtype=dtype)
    calls = {name: functools.partial(moe_experts, *token, *its) for name, its in matrices.items()}
    samples = [{name: _seconds(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    best = {name: min(sample[name] for sample in samples) for name in calls}
    labels = {"Layer": layer.name, "Dtype": str(dtype).removeprefix("torch."), "Dense, ms": 1000 * best["dense"]}
    return labels | {name: best[name] / best["dense"] for name in FORMATS}


def _machine():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{name[1] if name else platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{cpu}, threads: {torch.get_num_threads()}, torch {torch.__version__}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--docs", action="store_true", help="put the table into docs/")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rows = [measure(layer, dtype) for layer in LAYERS for dtype in (torch.bfloat16, torch.float32)]
    result = {"rows": rows, "machine": _machine()}
    print(report.table(result))
    if arguments.docs:
        report.update_manual({"cpu": result})


if __name__ == "__main__":
    main()
