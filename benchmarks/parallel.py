"""Compile in several processes first. The caches on disk then make the timed process start at once."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch


def _attempt(job: Callable[[], object]) -> str | None:
    try:
        job()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[-400:]}"
    return None


def run_in_processes(jobs: Sequence[Callable[[], object]]) -> list[bool]:
    """Run picklable jobs, and return which of them succeeded. Failures are printed."""
    if not jobs:
        return []
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    n_workers = max(min(len(jobs), (os.cpu_count() or 2) - 1, 15), 1)
    with ProcessPoolExecutor(n_workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_attempt, job) for job in jobs]
        errors = [future.exception() or future.result() for future in futures]  # native code can kill its process
    for job, error in zip(jobs, errors, strict=True):
        if error:
            print(f"failed: {getattr(job, 'args', job)}: {error}", file=sys.stderr)
    return [error is None for error in errors]
