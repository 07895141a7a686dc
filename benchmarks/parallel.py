"""Run jobs in other processes: to compile on every core, and to outlive a kernel that crashes or hangs."""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import queue
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

Job = Callable[[], object]
"""It must pickle, and so must its result."""

N_WORKERS = max(min((os.cpu_count() or 2) - 1, 15), 1)


class Outcome(NamedTuple):
    result: Any = None
    error: str | None = None


def attempt(job: Job) -> Outcome:
    try:
        result = job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return Outcome(result)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = str(error) if len(str(error)) < 600 else f"{str(error)[:200]} ... {str(error)[-400:]}"
        return Outcome(error=f"{type(error).__name__}: {text} ({os.path.basename(place.filename)}:{place.lineno})")


def _attempt_within(job: Job, seconds: float) -> Outcome:
    faulthandler.dump_traceback_later(seconds, exit=True)
    outcome = attempt(job)
    faulthandler.cancel_dump_traceback_later()
    return outcome


def _new_process() -> ProcessPoolExecutor:
    """It starts with its first job. Each has a pool of its own, since a pool breaks when one of its processes dies."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Workers:
    """A process is replaced if it dies, takes over `seconds` for a job, or gets an error from CUDA, which may last."""

    def __init__(self, count: int = N_WORKERS, seconds: float = 600) -> None:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        self.count, self.seconds = count, seconds
        self.idle: queue.LifoQueue[ProcessPoolExecutor] = queue.LifoQueue()
        for _ in range(count):
            self.idle.put(_new_process())

    def run(self, job: Job) -> Outcome:
        """Jobs that are run one after another go to the same process, and so can share what it keeps."""
        process = self.idle.get()
        try:
            outcome = process.submit(_attempt_within, job, self.seconds).result()
            is_lost = "cuda" in (outcome.error or "").lower()
        except BrokenExecutor:
            outcome, is_lost = Outcome(error=f"its process died, or took over {self.seconds} s"), True
        if is_lost:
            process.shutdown()
        self.idle.put(_new_process() if is_lost else process)
        return outcome

    def map(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        with ThreadPoolExecutor(self.count) as threads:
            yield from threads.map(self.run, jobs)

    def close(self) -> None:
        with ThreadPoolExecutor(self.count) as threads:
            threads.map(ProcessPoolExecutor.shutdown, self.idle.queue)


def _warm_up(job: Job) -> None:
    job()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def run_in_processes(jobs: Sequence[Job]) -> list[bool]:
    """Fill the compilers' caches on disk. Return which of the jobs succeeded. Failures are printed."""
    with contextlib.closing(Workers()) as workers:
        outcomes = list(workers.map([functools.partial(_warm_up, job) for job in jobs]))
    for job, (_, error) in zip(jobs, outcomes, strict=True):
        if error:
            print(f"failed: {getattr(job, 'args', job)}: {error}", file=sys.stderr)
    return [error is None for _, error in outcomes]
