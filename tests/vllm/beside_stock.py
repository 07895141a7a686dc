"""On a GPU: our log-probabilities must be as near to the dequantised model's as those of stock vLLM.

    python -m tests.vllm.beside_stock [CASE...]

Each engine has a process of its own, and all start at once. It also fails if a kernel of ours compiles after the start.
"""

import argparse
import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

from tests.support.vllm_checkpoints import CASES
from tests.support.vllm_engine import (
    N_PROMPT,
    Scored,
    deadline,
    engine,
    errors,
    experts_of,
    generate,
    our_compilations,
    plugins,
)

USUAL = ["dense", "fp8 by block", "mxfp4, gpt-oss", "int4", "nvfp4"]
# The prompts of each call. A batch of three is padded to a graph of four.
BATCHES = {"alone": [[seed] for seed in range(24)], "batched": [range(seed, seed + 3) for seed in range(24, 60, 3)]}
MARGIN = 1.1
"""For the noise of a median: most of either error is the rounding of the other layers."""


def score(path, ours):
    """The name of the experts' kernel, and the results for each kind of batch."""
    with deadline(), plugins(ours), engine(path) as llm, our_compilations() as late:
        results = {kind: [it for seeds in calls for it in generate(llm, *seeds)] for kind, calls in BATCHES.items()}
        kernel = experts_of(llm).quant_method.experts_cls.__name__
    assert (kernel == "SafeRaggedExperts") == ours, kernel
    assert not late, f"compiled after the start: {late}"
    return kernel, {kind: [(it.tokens, it.logprobs.numpy()) for it in each] for kind, each in results.items()}


def score_apart(path, ours):
    """A pool breaks when one of its processes dies, so each has its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as own:
        return own.submit(score, path, ours).result()


def paired_errors(ours, stock, model):
    """`[2, positions]`, up to the first token in which the two part ways."""
    same = (torch.tensor(ours[0]) == torch.tensor(stock[0])).cumprod(0)[:-1].bool()
    return torch.stack([errors(Scored(tokens, torch.tensor(rows)), model)[same] for tokens, rows in (ours, stock)])


def compare(ours, stock, model):
    """Our errors and stock vLLM's on the same tokens, in prefill and in each kind of decoding."""
    parts = {"prefill": []}
    for kind in BATCHES:
        pairs = [paired_errors(*pair, model) for pair in zip(ours[kind], stock[kind], strict=True)]
        parts["prefill"] += [pair[:, :N_PROMPT] for pair in pairs]
        parts[f"decoding {kind}"] = [pair[:, N_PROMPT:] for pair in pairs]
    return {part: torch.cat(pairs, 1) for part, pairs in parts.items()}


def is_as_near(pair, tolerance):
    """In the median. Far off, where rounding has given a token other experts, ours may be 5% of the tokens more."""
    ours, stock = pair
    if len(ours) < 40 or not ours.isfinite().all() or ours.median() > tolerance:  # stock vLLM may be wrong too
        return False
    our_share, their_share = (pair > 4 * stock.median()).float().mean(1)
    return bool(ours.median() <= MARGIN * stock.median() and our_share <= their_share + 0.05)


def check(names, folder):
    """Yield a line, and whether it passed, for each part of each case."""
    models, jobs = {}, {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for index, name in enumerate(names):
            torch.manual_seed(0)
            models[name] = CASES[name][0](path := folder / str(index))
            jobs[name] = [pool.submit(score_apart, path, ours) for ours in (True, False)]
        for name in names:
            try:
                (_, ours), (kernel, stock) = (job.result() for job in jobs[name])
            except Exception:  # the other cases are still worth their time
                yield f"{name}: {traceback.format_exc()}", False
                continue
            for part, pair in compare(ours, stock, models[name]).items():
                medians = f"ours {pair[0].median():.4f}, {kernel} {pair[1].median():.4f}"
                line = f"{name}, {part}: median error of {pair.shape[1]} tokens: {medians}"
                yield line, is_as_near(pair, CASES[name][2])


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.vllm.beside_stock", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", default=USUAL, help=f"all, or any of: {'; '.join(CASES)}")
    names = parser.parse_args(arguments).names
    if unknown := set(names := list(CASES) if names == ["all"] else names) - set(CASES):
        parser.error(f"unknown case: {'; '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        results = list(check(names, Path(folder)))  # after the engines' own output
    for line, passed in results:
        print("passed" if passed else "FAILED", line)
    return int(not all(passed for _, passed in results))


if __name__ == "__main__":
    raise SystemExit(main())
