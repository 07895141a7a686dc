"""Two clocks: the device's, through a replayed CUDA graph, and the host's."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

Call = Callable[[], object]
Key = TypeVar("Key")

_MOST_CALLS = 200


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _elapsed_us(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()  # keeps the device busy while the timed call is queued
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)


def _capture(calls: Sequence[Call], pool: tuple[int, int]) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` would collect garbage and empty the allocator's cache each time.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


def paired_medians(samples: Sequence[Mapping[Key, float]]) -> dict[Key, float]:
    """Each contender's median share of its round, times the median round.

    If the clock steps midway, plain medians can fall on either side of the step.
    """
    levels = [statistics.geometric_mean(sample.values()) for sample in samples]
    return {
        key: statistics.median(levels)
        * statistics.median(its[key] / level for its, level in zip(samples, levels, strict=True))
        for key in samples[0]
    }


def compare_device_us(
    contenders: Mapping[Key, Sequence[Call]], rounds: int = 21, graph_us: float = 1500
) -> dict[Key, float]:
    """The median time of one call of each contender, as its share of a replayed CUDA graph.

    A contender's calls run in turn, which is how they rotate their weights out of L2. The contenders alternate in a new
    order each round, because a power-hungry kernel lowers the clock for the one after it.
    """
    torch.cuda.synchronize()
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    with torch.cuda.stream(_stream()):
        for key, calls in contenders.items():
            for call in (calls[0], *calls):
                call()
            graph = _capture(calls, pool)
            repeats = max(min(int(graph_us / _elapsed_us(graph.replay)), _MOST_CALLS // len(calls)), 1)
            graphs[key] = graph if repeats == 1 else _capture([*calls] * repeats, pool), len(calls) * repeats
        orders = (random.Random(seed).sample(list(graphs), len(graphs)) for seed in range(rounds))
        samples = [{key: _elapsed_us(graphs[key][0].replay) / graphs[key][1] for key in order} for order in orders]
    del graphs, graph
    if torch.cuda.memory_reserved() > torch.cuda.memory_allocated() + 2**34:
        torch.cuda.empty_cache()  # the pools of finished graphs
    medians = paired_medians(samples)
    return {key: medians[key] for key in contenders}


def device_us(call: Call) -> float:
    """One call's share of a replayed CUDA graph."""
    return compare_device_us({0: [call]})[0]


def _batch_us(call: Call, n_calls: int) -> float:
    call()  # whatever a change of contender costs is not timed
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(n_calls):
        call()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / n_calls


def compare_wall_us(contenders: Mapping[Key, Call], rounds: int = 21, batch_us: float = 4000) -> dict[Key, float]:
    """The median time of one call from Python, over batches that each end when the device has finished.

    The contenders alternate, because a host's speed drifts by a factor of two.
    """
    counts = {key: max(int(batch_us / _batch_us(call, 2)), 1) for key, call in contenders.items()}
    samples = [{key: _batch_us(call, counts[key]) for key, call in contenders.items()} for _ in range(rounds)]
    return {key: statistics.median(sample[key] for sample in samples) for key in contenders}


def _cold_us(call: Call, ballast: torch.Tensor) -> float:
    """The device's time for one eager call. Clearing `ballast` empties L2, and gives the host time to queue it."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(3):
        ballast.zero_()
        start.record()
        call()
        end.record()
        device_waited = start.query()  # as when the call had to load its kernel
        end.synchronize()
        if not device_waited:
            break
    return 1000 * start.elapsed_time(end)


def fastest(candidates: Mapping[Key, Call]) -> Key:
    """Time each candidate once, drop the slower half, and repeat. One that raises is dropped, unless it is the last."""
    ballast = torch.empty(2**29, dtype=torch.int32, device="cuda")
    totals = dict.fromkeys(candidates, 0.0)
    while len(totals) > 1:
        for key in random.Random(len(totals)).sample(list(totals), len(totals)):
            try:
                totals[key] += _cold_us(candidates[key], ballast)
            except Exception:
                totals[key] = math.inf
        totals = {key: totals[key] for key in sorted(totals, key=totals.get)[: (len(totals) + 1) // 2]}
    return next(iter(totals))
