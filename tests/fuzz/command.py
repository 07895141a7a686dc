"""Hold the expert layer to a plain float32 loop, forward and backward, on drawn cases.

cover     On a GPU: reach every tile of every kernel, with each kind of loop. It fails if one was not reached.
share     Run a share of those cases in this process, for a sanitizer. SAFE_RAGGED_SHARE=2/16 names the third of 16.
compile   Compile those cases, and look for faults of ptxas in their machine code. Without a GPU, it is for Hopper.
search    Run the cases of one seed after another, on the GPU or else on the PyTorch path.
"""

import argparse
import contextlib
import faulthandler
import itertools
import multiprocessing
import os
import pickle
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from safe_ragged.fuzz import check
from safe_ragged.fuzz.cases import draw
from safe_ragged.kernels.runtime import hardware
from tests.support.ahead_of_time import compile_only
from tests.support.machine_code import wgmma_faults
from tests.support.older_gpu import SHARED_KIB, run_as
from tests.support.products import HOPPER, on_hardware, watching
from tests.support.shares import own_share

from . import running
from .coverage import cover, formats, hardware_for, kernels_of, paths, unfilled_tensors

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _own_hardware():
    return hardware(torch.empty(0, device=DEVICE)) if DEVICE == "cuda" else HOPPER


def _start_process(capability):
    torch.set_num_threads(1)
    if capability:
        run_as(capability)


def _compile(case):
    """No kernel runs."""
    with (
        compile_only(None if DEVICE == "cuda" else "sm_90") as compiled,
        on_hardware(hardware_for(case, _own_hardware())),
        watching(case.tiles),
    ):
        check.ours(case, unfilled_tensors(case, DEVICE))
    products = {kernel.hash: kernel for kernel in compiled if "wgmma" in kernel.asm.get("ptx", "")}.values()
    return [f"{kernel.name} runs {fault}" for kernel in products for fault in wgmma_faults(kernel)], set()


def _attempt(action, case):
    """A kernel that hangs ends the process, and with it the run. An illegal access leaves it without a GPU."""
    faulthandler.dump_traceback_later(300 if action == "compile" else 100, exit=True)
    try:
        return _compile(case) if action == "compile" else running.run(case, DEVICE)
    except Exception as error:
        if "CUDA" in str(error):
            print(case, error, sep="\n    ", flush=True)
            os._exit(1)
        return [traceback.format_exc(-4)[-1500:]], set()
    finally:
        faulthandler.cancel_dump_traceback_later()


def _plan(seed):
    own = _own_hardware()
    cases, targets = cover(own, seed)
    if unmet := kernels_of(own) - {name for name, _, _ in targets}:
        raise SystemExit(f"no case takes {', '.join(unmet)}")
    return [*cases, *(paths(own, seed, cases) if own.table == "sm90" else formats(own, seed))], targets


def _batches(arguments):
    """Yield lists of cases, each with what it must reach."""
    if arguments.action != "search":
        plan = pickle.loads(arguments.load.read_bytes()) if arguments.load else _plan(arguments.seed)
        if arguments.save:
            arguments.save.write_bytes(pickle.dumps(plan))
        yield (own_share(plan[0]), set()) if arguments.action == "share" else plan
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
    parser.add_argument("action", choices=["cover", "share", "compile", "search"])
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--seconds", type=float, default=60, help="how long to search")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the number of processes")
    parser.add_argument("--save", type=Path, help="write the cases to this file, since finding them takes a while")
    parser.add_argument("--load", type=Path, help="take them from such a file")
    parser.add_argument("--as-sm", type=int, choices=SHARED_KIB, help="on a Hopper GPU, run an older one's code")
    arguments = parser.parse_args()
    if (arguments.action == "cover" or arguments.as_sm) and DEVICE == "cpu":
        parser.error("cover and --as-sm need a GPU")
    _start_process(arguments.as_sm)
    n_cases, n_failed, n_targets, missing = 0, 0, 0, set()
    with contextlib.ExitStack() as stack:
        each = map
        if arguments.action != "share":
            pool = ProcessPoolExecutor(
                arguments.jobs, multiprocessing.get_context("spawn"), _start_process, [arguments.as_sm]
            )
            each = stack.enter_context(pool).map
            each(abs, range(arguments.jobs))  # the workers start while the cases are planned
        for cases, targets in _batches(arguments):
            n_targets, missing = len(targets), set(targets)
            for case, (faults, reached) in zip(
                cases, each(_attempt, [arguments.action] * len(cases), cases), strict=True
            ):
                n_cases, n_failed, missing = n_cases + 1, n_failed + bool(faults), missing - reached
                if faults:
                    print(case, *faults, sep="\n    ", flush=True)
    if arguments.action == "cover":
        print(*(f"not reached: {target}\n" for target in sorted(missing)), sep="", end="")
        print(f"reached {n_targets - len(missing)} of {n_targets} tiles and loops")
    print(f"{n_cases - n_failed} passed, {n_failed} failed")
    return n_failed > 0 or (arguments.action == "cover" and len(missing) > 0)
