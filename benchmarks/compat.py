"""A gpt-oss-20b-shaped block written for upstream: unpatched in eager mode, against patched and compiled."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.timing import compare_device_us, compare_wall_us
from tests.support.accuracy import assert_agree
from tests.support.upstream import load_upstream

WEIGHTS = ("bf16", "mxfp4")
TOKENS = (1, 64, 8192)


def _block(weights: str) -> Any:
    if load_upstream() is None:
        raise ImportError("this benchmark needs upstream: install the `test` extra")
    from tests.support.upstream_block import UpstreamBlock

    torch.compiler.reset()
    torch.manual_seed(0)
    return UpstreamBlock(weights, "cuda")


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    from safe_ragged import compat  # after `load_upstream`, whose shims upstream needs to import

    compat.patch()
    try:
        yield
    finally:
        compat.unpatch()


def _calls(block: Any, n_tokens: int) -> list[Callable[[], Any]]:
    """The block on one input: as it is, compiled, and compiled with CUDA graphs."""
    x = torch.randn(n_tokens, len(block.router), dtype=torch.bfloat16, device="cuda")
    compiled = [torch.compile(block, fullgraph=True, dynamic=True, mode=mode) for mode in (None, "reduce-overhead")]
    return [functools.partial(function, x) for function in (block, *compiled)]


@torch.no_grad()
def warm_up(make_block: Callable[[], Any], n_tokens: int) -> None:
    """Fill the compilers' caches for `measure`."""
    eager, compiled, replayed = _calls(make_block(), n_tokens)
    eager()
    with _patched():
        compiled()
        replayed()
    torch.cuda.synchronize()


def warm_up_jobs() -> list[Callable[[], None]]:
    """Independent jobs that fill the compilers' caches for `run`."""
    return [functools.partial(warm_up, functools.partial(_block, w), n) for w in WEIGHTS for n in TOKENS]


def measure(block: Any, n_tokens: int) -> dict[str, float]:
    """The times of `block`, which has a `router` of `[hidden, experts]`, in microseconds."""
    eager, compiled, replayed = _calls(block, n_tokens)
    expected = eager()
    assert_agree(_patched()(compiled)(), expected)
    device = compare_device_us({"upstream": [eager], "compat": [_patched()(compiled)]})
    upstream_device, compat_device = device["upstream"], device["compat"]
    with _patched():
        compat_wall = compare_wall_us({"compat": replayed})["compat"]
    upstream_wall = compare_wall_us({"upstream": eager})["upstream"]
    return {
        "Upstream, device": upstream_device,
        "Compiled, device": compat_device,
        "Device speed-up": upstream_device / compat_device,
        "Upstream, wall": upstream_wall,
        "Reduce-overhead, wall": compat_wall,
        "Wall speed-up": upstream_wall / compat_wall,
    }


@torch.no_grad()
def run() -> list[dict[str, Any]]:
    """One row for each weight format and token count. Times are in microseconds."""
    rows = []
    for weights in WEIGHTS:
        block = _block(weights)
        rows += [{"Weights": weights, "Tokens": f"{n:,}", **measure(block, n)} for n in TOKENS]
    torch.compiler.reset()
    return rows
