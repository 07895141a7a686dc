"""Time layers side by side. Each is first compiled, checked and captured in a process that may fail."""

import functools
import importlib
import sys
import time
from typing import NamedTuple

import torch

from . import contender
from .formats import FORMATS
from .layers import Layer, ceilings, n_copies, randn
from .timing import compare_device_us

OURS = "Ours"
MODULES = {
    "Humming": "humming",
    "Marlin": "marlin",
    "Upstream": "upstream",
    "vLLM": "vllm_triton",
    "DeepGEMM": "deepgemm",
    "FlashInfer": "flashinfer",
}
_PADDING = 256  # no peer adds more columns


class Entry(NamedTuple):
    """A contender by name."""

    who: str
    format: str
    options: tuple = ()
    """Further arguments of its `build`. Ours takes a variation."""

    def __str__(self):
        return " ".join(map(str, (self.who, self.format, *self.options)))

    def build(self, layer):
        if self.who == OURS:
            return contender.ours(layer, self.format, *self.options)
        peer = importlib.import_module(f"benchmarks.peers.{MODULES[self.who]}")
        return peer.build(layer, self.format, *self.options)


class Heat(NamedTuple):
    """The entries that are timed in turn, on the same ids."""

    layer: Layer
    n_tokens: int
    trains: bool
    entries: tuple[Entry, ...]

    def inputs(self, ids):
        return randn(len(ids), self.layer.hidden + _PADDING), ids.int(), randn(*ids.shape).float().softmax(1)


def _try_alone(heat):
    (entry,) = heat.entries
    _kept.clear()
    torch.manual_seed(0)
    built, inputs = entry.build(heat.layer), heat.inputs(heat.layer.random_ids(heat.n_tokens))
    built.check(*inputs, heat.trains)
    compare_device_us({entry: [built.call(*inputs, heat.trains)]}, rounds=1, graph_us=0)
    del built, inputs
    torch.cuda.empty_cache()


_kept = {}  # the last heat's contenders, since the next one is mostly the same at another token count


def _time(heat):
    """Each entry's time, and that to read one byte. Sets of ids take turns, and so do copies of a small layer."""
    layer, bits = heat.layer, min(FORMATS[entry.format].bits for entry in heat.entries)
    torch.manual_seed(0)
    id_sets = [ids.int() for ids in layer.rotating_ids(heat.n_tokens, bits)]
    x, _, weights = heat.inputs(id_sets[0])
    copies = n_copies(layer.weight_bytes(torch.arange(layer.n_experts), bits))
    keys = [(layer, entry, copy) for entry in heat.entries for copy in range(copies)]
    for key in _kept.keys() - keys:
        del _kept[key]
    _kept.update({key: key[1].build(layer) for key in keys if key not in _kept})
    turns = [(copy, ids) for ids in id_sets[: -(-len(id_sets) // copies)] for copy in range(copies)]
    calls = {
        entry: [_kept[layer, entry, copy].call(x, ids, weights, heat.trains) for copy, ids in turns]
        for entry in heat.entries
    }
    for entry in heat.entries:
        if tune := _kept[layer, entry, 0].tune:
            tune(calls[entry])
    return compare_device_us(calls, rounds=11), layer.weight_bytes(id_sets[0], 1) / ceilings()[1]


def run_heats(heats, workers):
    """Yield each heat's times by entry, and the time to read one bit of each weight that was hit.

    An entry that fails is left out, and its error is printed.
    """
    start = time.monotonic()
    alone = list(dict.fromkeys(heat._replace(entries=(entry,)) for heat in heats for entry in heat.entries))
    # Neighbours in this order share few kernels, so that few are compiled twice at once.
    alone.sort(key=lambda heat: str(heat.entries))
    jobs, passed = [functools.partial(_try_alone, heat) for heat in alone], set()
    for heat, job, outcome in zip(alone, jobs, list(workers.map(jobs)), strict=True):
        if "out of memory" in (outcome.error or ""):  # the other processes had it
            outcome = workers.run(job)
        if not _complain(heat, outcome):
            passed.add(heat)
    print(f"{len(passed)} of {len(alone)} compiled and checked in {time.monotonic() - start:.0f} s", file=sys.stderr)
    for heat in heats:
        entries = tuple(entry for entry in heat.entries if heat._replace(entries=(entry,)) in passed)
        outcome = workers.run(functools.partial(_time, heat._replace(entries=entries))) if entries else None
        yield ({}, None) if outcome is None or _complain(heat, outcome) else outcome.result


def _complain(heat, outcome):
    if outcome.error:
        what = f"{', '.join(map(str, heat.entries))}; {heat.layer.name}; {heat.n_tokens} tokens"
        print(f"left out {what}: {outcome.error}", file=sys.stderr, flush=True)
    return outcome.error
