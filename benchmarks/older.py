"""Time the code that an A100 or an RTX card gets against its speed targets, on a Hopper GPU.

Times are in microseconds. They compare kernels that use the same instructions, and are not those of the older card.
"""

import argparse
import contextlib
import functools
from pathlib import Path

import torch

from tests.support.older_gpu import SHARED_KIB, run_as

from . import report, targets
from .comparing import OURS, Entry
from .goals import TOKENS, Target, first_that_fit
from .parallel import N_WORKERS, Workers
from .peers import bundle

FOUR_BIT, EIGHT_BIT = ("int4", "mxfp4", "nvfp4"), ("fp8-unrounded", "int8")
_layers = first_that_fit(3)


def _beside(who, format=None):
    """With no `format`, in that of our entry."""
    return lambda ours, layer, n_tokens: [Entry(who, format or ours.format)]


TARGETS = {
    "marlin": Target(FOUR_BIT, _layers, _beside("Marlin"), mean=1.1, least=0.85),
    "eight-bit": Target(EIGHT_BIT, _layers, _beside(OURS, "bf16"), most=0.7, tokens=TOKENS[:3]),
    "lora": Target(FOUR_BIT + EIGHT_BIT, _layers, _beside(OURS), most=1.5, variations=("LoRA",), tokens=TOKENS[2:]),
    "training": Target(FOUR_BIT + EIGHT_BIT, _layers, _beside(OURS, "bf16"), most=1.3, tokens=TOKENS[3:], trains=True),
}


@functools.cache
def _become(capability):
    run_as(capability)


def _as_gpu(capability, job):
    _become(capability)
    return job()


class OlderWorkers(Workers):
    def __init__(self, capability, count):
        super().__init__(count, seconds=120)
        self.capability = capability

    def run(self, job):
        return super().run(functools.partial(_as_gpu, self.capability, job))


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.older", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--sm", nargs="+", type=int, choices=SHARED_KIB, default=(80, 89), help="80 and 89 by default")
    for name, choices in {"formats": FOUR_BIT + EIGHT_BIT, "layers": targets.NAMED_LAYERS}.items():
        text = f"in place of a target's own: any of {', '.join(choices)}"
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=(), metavar="NAME", help=text)
    parser.add_argument("--tokens", nargs="+", type=int, default=(), metavar="N", help="in place of a target's own")
    parser.add_argument("--peers", type=Path, metavar="DIR", help="what benchmarks.peers.pack wrote; else no Marlin")
    parser.add_argument("--jobs", type=int, default=N_WORKERS, help="the processes that compile; each holds one layer")
    parser.add_argument("--docs", action="store_true", help="put the verdicts into docs/")
    return parser


def measure(arguments, capability, workers):
    layers, peers = [targets.NAMED_LAYERS[name] for name in arguments.layers], ["Marlin"] if arguments.peers else []
    chosen = arguments.formats, layers, arguments.tokens
    plans = {name: targets.plan(TARGETS[name], peers, *chosen) for name in arguments.targets or TARGETS}
    for row in targets.measure(plans, workers):
        report.print_row({"As": f"sm_{capability}"} | row)
        yield row


def verdicts(capability, rows):
    return [{"As": f"sm_{capability}"} | verdict for verdict in targets.verdicts(rows, TARGETS)]


def main():
    parser = _parser()
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"unknown target: {', '.join(sorted(unknown))}")
    if min([arguments.jobs, *arguments.tokens]) <= 0:
        parser.error("--jobs and --tokens: expected positive numbers")
    if arguments.peers and not bundle.found_in(arguments.peers):
        parser.error(f"--peers: expected a folder that benchmarks.peers.pack wrote, got {arguments.peers}")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        parser.error("this benchmark needs a Hopper GPU")
    if arguments.peers:
        bundle.install(arguments.peers)
    result, is_whole = {"rows": [], "machine": report.machine()}, True
    for capability in arguments.sm:
        with contextlib.closing(OlderWorkers(capability, arguments.jobs)) as workers:
            rows = list(measure(arguments, capability, workers))
        result["rows"] += verdicts(capability, rows)
        is_whole = is_whole and bool(rows) and all(row["Ours"] for row in rows)
    print(f"\n{report.table(result)}")
    if arguments.docs:
        report.update_manual({"older": result})
    return 0 if is_whole else 1


if __name__ == "__main__":
    raise SystemExit(main())
