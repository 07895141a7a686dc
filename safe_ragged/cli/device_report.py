"""The part of `check` that tries a device: drawn cases against a plain loop, and the time of each format."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

from .._ops.backend import backend_for
from ..fuzz import check
from ..fuzz.cases import SCHEMES, Case, draw, tensors_of
from ..moe import moe_experts
from ..weights import FORMATS

_MOST_FAILURES = 3
_BEYOND_CHANCE = 3  # tolerances
# By the name of each format, a scheme whose rows stay in 16 bits.
_TIMED = {"bf16": "dense", **{name: name for name in FORMATS}, "fp8": "fp8, blocks of 128"}
_HIDDEN, _INNER, _K = 2048, 1024, 8  # OLMoE's


class Failure(NamedTuple):
    what: str
    faults: list[str]


def _cases(first_seed: int, small: bool) -> Iterator[list[Case]]:
    """Rounds of one case for each format. A GPU compiles for most cases, so only few fit in a minute."""
    drawn = (draw(seed, small) for seed in itertools.count(first_seed))
    while True:
        yield [next(its for its in drawn if its.n_tokens and SCHEMES[its.up].format == f) for f in (None, *FORMATS)]


def _faults_of(attempt: Callable[[], list[str]]) -> list[str]:
    try:
        return attempt()
    except Exception as error:  # a kernel that this card cannot compile or launch belongs in the report
        return [f"{type(error).__name__}: {str(error).strip()[:400]}"]


def _run(case: Case, device: torch.device) -> list[str]:
    """Rounding alone can take a short row just past its tolerance, and a minute on a CPU has thousands of cases.

    So a small excess counts only if the same call has one with other values too.
    """
    tensors = tensors_of(case, device)
    results = check.ours(case, tensors)
    faults = check.faults(case, tensors, results)
    if not faults or check.faults(case, tensors, results, _BEYOND_CHANCE):
        return faults
    case = dataclasses.replace(case, seed=case.seed + 2**32)
    tensors = tensors_of(case, device)
    return faults if check.faults(case, tensors, check.ours(case, tensors)) else []


def compare(device: torch.device, seconds: float, first_seed: int) -> list[Failure]:
    """Run one case of each format, and more until the time is over. Print how many."""
    start, n_cases, n_trained, failures = time.monotonic(), 0, 0, []
    for case in itertools.chain.from_iterable(_cases(first_seed, small=device.type == "cpu")):
        n_cases, n_trained = n_cases + 1, n_trained + bool(case.trained)
        if faults := _faults_of(functools.partial(_run, case, device)):
            what = f"seed {case.seed}: {case.function} in {case.dtype}, with {case.up} up and {case.down} down"
            failures.append(Failure(what, faults))
        if len(failures) == _MOST_FAILURES or (n_cases > len(FORMATS) and time.monotonic() - start > seconds):
            break
    counts = f"{n_cases - len(failures):,} of {n_cases:,} drawn cases, {n_trained:,} with gradients,"
    print(f"values:   {counts} agree with a float32 loop ({time.monotonic() - start:.0f} s)", flush=True)
    return failures


def _microseconds(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """Of one call, at best. They run in turn, so that none finds its operands in the cache."""

    def run() -> None:
        for call in calls:
            call()

    def wall_seconds() -> float:
        start = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    wall_seconds()
    if device.type == "cuda" and backend_for(torch.empty(0, device=device)).NAME == "triton":
        from triton.testing import do_bench_cudagraph

        return 1e3 * do_bench_cudagraph(run, return_mode="min") / len(calls)
    return 1e6 * min(wall_seconds() for _ in range(3)) / len(calls)


def _bandwidth(device: torch.device) -> float:
    """Bytes read and written in a microsecond. A graph would run `copy_` on the slower copy engine."""
    source, target = torch.rand(2, 2**26, device=device)
    return 2 * source.nbytes / _microseconds([lambda: torch.neg(source, out=target)], device)


class _Timing(NamedTuple):
    microseconds: list[float]
    expert_bytes: int
    faults: list[str]


def _time_layer(scheme: str, n_experts: int, token_counts: Sequence[int], device: torch.device) -> _Timing:
    """All experts hold copies of one, so the loop over that one says what any routing must give."""
    case = Case(
        1, "moe_experts", torch.bfloat16, scheme, scheme, "swiglu", (False, False), (0, 0), "dense", ("out_in",) * 2,
        _HIDDEN, _INNER, 1, _K, max(token_counts), "single", trained=(), invariant=False, hardware="own",
    )  # fmt: skip
    tensors = tensors_of(case, device)
    one = tensors["w_up"], tensors["w_down"]
    # `repeat` would change the order of a dense matrix in memory.
    matrices = pytree.tree_map(
        lambda t: t.new_empty_strided((n_experts, *t.shape[1:]), (t.numel(), *t.stride()[1:])).copy_(t), one
    )
    times, faults = [], []
    for n_tokens in token_counts:
        its = tensors | {name: tensors[name][:n_tokens] for name in ("x", "weights", "grad")}
        slots = torch.arange(n_tokens * _K, device=device).view(n_tokens, _K)
        routings = [(slots + first) % n_experts for first in range(0, n_experts, slots.numel())]
        calls = [functools.partial(moe_experts, its["x"], ids, its["weights"], *matrices) for ids in routings]
        faults += check.faults(dataclasses.replace(case, n_tokens=n_tokens), its, {"output": calls[0]()})
        times.append(_microseconds(calls, device))
    return _Timing(times, sum(tensor.nbytes for tensor in pytree.tree_leaves(one)), faults)


def time_formats(device: torch.device) -> list[Failure]:
    """Print a table. The values that are timed are checked too, since no drawn case is as large."""
    n_experts, token_counts = (64, (1, 64, 1024)) if device.type == "cuda" else (_K, (1, 8))
    bandwidth, timings = _bandwidth(device), {}
    print(f"memory:   {bandwidth / 1e3:,.0f} GB/s, measured")
    print(f"speed:    microseconds (and over bf16) for {_K} of {n_experts} experts, {_HIDDEN} x {_INNER}\n")
    print("format", *(f"{f'{n:,} token' + 's' * (n > 1):>18}" for n in token_counts), " of GB/s, at 1")

    def print_row(name: str) -> list[str]:
        its = timings[name] = _time_layer(_TIMED[name], n_experts, token_counts, device)
        pairs = zip(its.microseconds, timings["bf16"].microseconds, strict=True)
        share = _K * its.expert_bytes / its.microseconds[0] / bandwidth
        print(
            f"{name:<6}", *(f"{us:>10,.0f} ({us / dense:4.2f}x)" for us, dense in pairs), f"{share:>14.0%}", flush=True
        )
        return its.faults

    failures = []
    for name in _TIMED:
        if faults := _faults_of(functools.partial(print_row, name)):
            failures.append(Failure(f"the timed layer in {name}", faults))
        if "bf16" not in timings:
            break
    return failures
