"""Find the kernels that calls need at any token count, and compile them in parallel."""

import contextvars
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import triton

from .runtime.launching import requests

Call = Callable[[int], object]
Kernels = Callable[[int], tuple[int, ...]]


def _with_launcher(compile: Callable[[], Any]) -> Any:
    """Triton 3.6 has a C compiler build each kernel's launcher. At their launches, one would wait for the other."""
    binary = compile()
    triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)
    return binary


class _Compilers(ThreadPoolExecutor):
    def submit(self, compile: Callable[[], Any]) -> Future[Any]:  # type: ignore[override]
        return super().submit(_with_launcher, compile)


def _kernels(call: Call, n_tokens: int) -> tuple[int, ...]:
    """Start to compile what the call would launch, and identify that."""
    kernels: list[object] = []
    token = requests.set(kernels)
    try:
        call(n_tokens)
    finally:
        requests.reset(token)
    return tuple(map(id, kernels))


def _bisect(kernels: Kernels, low: int, high: int) -> list[int]:
    """The counts above `low` at which the kernels change."""
    if kernels(low) == kernels(high):
        return []
    middle = (low + high) // 2
    return [high] if middle == low else _bisect(kernels, low, middle) + _bisect(kernels, middle, high)


def _changes(kernels: Kernels, max_tokens: int) -> list[int]:
    """Kernels follow buckets of the count. Two buckets may share them, so no bisection spans a whole one."""
    counts = [1]
    while counts[-1] < max_tokens:
        counts.append(min(counts[-1] + 1 + counts[-1] // 2, max_tokens))
    return [1, *(count for low, high in itertools.pairwise(counts) for count in _bisect(kernels, low, high))]


def _compile(calls: Mapping[Call, Hashable], max_tokens: int) -> list[tuple[Call, list[int]]]:
    """Of the calls that have the same value, and the same kernels at both ends of the range, one stands for all."""
    counts: dict[Hashable, tuple[Call, list[int]]] = {}
    with _Compilers() as pool, triton.AsyncCompileMode(pool):
        for call, geometry in calls.items():
            kernels = functools.cache(functools.partial(_kernels, call))
            if (kind := (geometry, kernels(1), kernels(max_tokens))) not in counts:
                counts[kind] = call, _changes(kernels, max_tokens)
    return list(counts.values())


def warm_up(calls: Mapping[Call, Hashable], max_tokens: int) -> None:
    # If a compilation fails, Triton leaves its mode on, with a pool that is closed. A copy of the context contains it.
    for call, counts in contextvars.copy_context().run(_compile, calls, max_tokens):
        for n_tokens in counts:  # only a launch loads a kernel
            call(n_tokens)
