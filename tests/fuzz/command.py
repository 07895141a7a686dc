"""Hold the expert layer to a plain float32 loop, forward and backward, on drawn cases.

cover     On a GPU: reach every tile of every kernel, with each kind of loop. It fails if one was not reached.
compile   Compile those cases, and look for faults of ptxas in their machine code. Without a GPU, it is for Hopper.
search    Run the cases of one seed after another, on the GPU or else on the PyTorch path.
"""

import argparse
import itertools
import multiprocessing
import os
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch

from safe_ragged.kernels.runtime import hardware
from tests.support.ahead_of_time import compile_only
from tests.support.machine_code import listing, unwritten_reads
from tests.support.products import HOPPER, on_hardware, watching

from . import check, running
from .cases import draw
from .coverage import cover, hardware_for, unfilled_tensors

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Cases with the tiles that they choose themselves, beside those that the coverage needs.
N_UNAIMED = 32


def _own_hardware():
    return hardware(torch.empty(0, device=DEVICE)) if DEVICE == "cuda" else HOPPER


def _compile(case):
    """No kernel runs."""
    with (
        compile_only(None if DEVICE == "cuda" else "sm_90") as compiled,
        on_hardware(hardware_for(case, _own_hardware())),
        watching(case.tiles),
    ):
        check.ours(case, unfilled_tensors(case, DEVICE))
    products = {kernel.hash: kernel for kernel in compiled if "wgmma" in kernel.asm.get("ptx", "")}.values()
    return [f"{kernel.name} runs {read}" for kernel in products for read in unwritten_reads(listing(kernel))], set()


def _attempt(action, case):
    try:
        return _compile(case) if action == "compile" else running.run(case, DEVICE)
    except Exception:
        return [traceback.format_exc(-4)[-1500:]], set()


def _batches(arguments):
    """Yield lists of cases, each with what it must reach."""
    if arguments.action != "search":
        cases, targets = cover(_own_hardware(), arguments.seed)
        yield [*cases, *map(draw, range(arguments.seed, arguments.seed + N_UNAIMED))], targets
        return
    end = time.monotonic() + arguments.seconds
    for first in itertools.count(arguments.seed, size := 4 * arguments.jobs):
        yield [draw(seed, DEVICE == "cpu") for seed in range(first, first + size)], set()
        if time.monotonic() > end:
            return


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["cover", "compile", "search"])
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--seconds", type=float, default=60, help="how long to search")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the number of processes")
    arguments = parser.parse_args()
    if arguments.action == "cover" and DEVICE == "cpu":
        parser.error("cover needs a GPU")
    n_cases, n_failed, n_targets, missing = 0, 0, 0, set()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, [1]) as pool:
        pool.map(abs, range(arguments.jobs))  # the workers start while the cases are planned
        for cases, targets in _batches(arguments):
            n_targets, missing = len(targets), set(targets)
            for case, (faults, reached) in zip(
                cases, pool.map(_attempt, [arguments.action] * len(cases), cases), strict=True
            ):
                n_cases, n_failed, missing = n_cases + 1, n_failed + bool(faults), missing - reached
                if faults:
                    print(case, *faults, sep="\n    ", flush=True)
    if arguments.action == "cover":
        print(*(f"not reached: {target}\n" for target in sorted(missing)), sep="", end="")
        print(f"reached {n_targets - len(missing)} of {n_targets} tiles and loops")
    print(f"{n_cases - n_failed} passed, {n_failed} failed")
    return n_failed > 0 or (arguments.action == "cover" and len(missing) > 0)
