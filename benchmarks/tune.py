"""Make the tile table for this GPU, safe_ragged/kernels/gemm/portable/tiles.json, in two minutes on 16 cores.

Every candidate is compiled and checked against the PyTorch path in parallel processes. Then the candidates for each
problem are timed in turn, and the fastest is kept.
"""

import argparse
import functools
import json
from pathlib import Path

import torch

from safe_ragged import reference, route
from safe_ragged._core.gates import Gate, apply_gate
from safe_ragged._core.layouts import Slices
from safe_ragged.kernels.gemm import Problem, Rows, Sorted, Unsorted
from safe_ragged.kernels.gemm.kernel import Tiles
from safe_ragged.kernels.gemm.portable import batch, ragged, table, vector, weight_grad
from safe_ragged.kernels.gemm.portable.table import Key
from safe_ragged.kernels.runtime import hardware
from safe_ragged.weights import Projection
from tests.support.accuracy import assert_agree

from .layers import LAYERS, n_copies, randn, random_weights
from .parallel import run_in_processes
from .timing import compare_device_us

SWIGLU = Gate("swiglu")
# Rows in an average slice: one for each of `table.ROW_BUCKETS`.
ROWS = (6, 16, 32, 64, 128, 256, 512, 1024)

SHORT = [
    Tiles(16, 64, 128, 4, 4),
    Tiles(16, 64, 128, 4, 4, tma=1),
    Tiles(16, 128, 128, 4, 3, tma=1),
    Tiles(16, 128, 64, 4, 5, tma=1),
    Tiles(16, 128, 128, 4, 3, 2, tma=1, flatten=True),
    Tiles(32, 128, 64, 4, 5, tma=1),
    Tiles(32, 64, 128, 4, 4, tma=1),
]
MEDIUM = [
    Tiles(64, 64, 64, 4, 4, tma=1),
    Tiles(64, 128, 64, 4, 4, tma=1),
    Tiles(64, 128, 64, 4, 3, tma=2),
    Tiles(64, 128, 64, 4, 4, 2, tma=2, flatten=True),
    Tiles(64, 256, 64, 8, 4, 1, tma=2, flatten=True),
]
TALL = [
    Tiles(128, 256, 64, 8, 4, 1, tma=2, flatten=True),
    Tiles(128, 256, 64, 8, 4, 1, 16, tma=2, flatten=True),
    Tiles(128, 256, 64, 8, 3, 1, tma=2, flatten=True),
    Tiles(128, 256, 64, 8, 4, 1, tma=1, flatten=True),
    Tiles(128, 256, 64, 8, 4, 1, tma=2),
    Tiles(128, 256, 64, 8, 4, tma=2),
    Tiles(128, 128, 64, 4, 3, tma=2),
    Tiles(128, 128, 64, 8, 3, tma=2),
    Tiles(128, 128, 64, 4, 3, 2, tma=2, flatten=True),
    Tiles(128, 128, 64, 8, 6, 1, tma=2, flatten=True),
]
# A tile grows to the token count, so `m` is only its least height.
BATCH = [
    Tiles(*choice, tma=1)
    for choice in [(16, 64, 128, 4, 3), (16, 64, 128, 4, 4), (16, 128, 128, 4, 3), (16, 128, 64, 4, 5),
                   (64, 128, 64, 4, 3), (64, 128, 64, 4, 4), (64, 128, 128, 4, 4), (64, 256, 64, 8, 5)]
]  # fmt: skip
VECTOR = {
    True: [(4, 1024, 4, 1), (8, 512, 4, 1), (8, 1024, 8, 1), (16, 256, 4, 1), (16, 512, 8, 1),
           (8, 256, 2, 3), (8, 512, 4, 3), (16, 256, 4, 3), (4, 256, 1, 1)],
    False: [(32, 128, 4, 1), (32, 256, 4, 1), (64, 128, 4, 1), (64, 256, 8, 1), (32, 128, 4, 4),
            (64, 64, 4, 4), (64, 128, 8, 4), (128, 64, 8, 4), (16, 256, 4, 3)],
}  # fmt: skip


# These replace what is measured. The tuner times a kernel alone, in short bursts, and in a whole training step the
# three narrowest of the large weight gradients run faster with tiles that are not persistent. The others are
# for the narrow shards of tensor parallelism, on short slices, where they take 3 to 8% off a layer.
OVERRIDES = {
    "sm90": {
        **{
            Key("weight_grad", "dense16", False, 1536, *widths): Tiles(128, 256, 64, 8, 4, tma=2)
            for widths in ((512, 1024), (1024, 512), (1024, 1024))
        },
        Key("gated_batch", "dense16", True, 24, 2048, 384): Tiles(16, 64, 256, 4, 3, tma=1),
        Key("gated", "dense16", True, 8, 2048, 384): Tiles(16, 64, 256, 4, 3, tma=1),
        Key("batch", "dense16", True, 24, 128, 2048): Tiles(16, 128, 64, 4, 3, tma=1),
        Key("matmul", "dense16", True, 8, 128, 2048): Tiles(16, 128, 64, 4, 3, tma=1),
    }
}


def candidates(problem):
    if problem.kernel.endswith("decode"):
        return [Tiles(1, *choice) for choice in VECTOR[problem.k_major]]
    if problem.kernel.endswith("batch"):
        return BATCH
    if problem.kernel == "weight_grad":
        return [*TALL, Tiles(256, 128, 64, 8, 4, 1, tma=2, flatten=True), Tiles(128, 128, 32, 4, 4, tma=2)]
    return SHORT + MEDIUM if problem.rows <= 32 else MEDIUM + TALL if problem.rows <= 256 else TALL


def _dense(kernel, *fields):
    return Key(kernel, "dense16", *fields)


def problems(layer):
    """`rows` is the real count here, not yet its bucket."""
    up, down = (layer.hidden, 2 * layer.inner), (layer.inner, layer.hidden)
    for k_major in (True, False):
        yield _dense("gated_decode", k_major, 1, *up)
        yield _dense("decode", k_major, 1, *down)
        for n_tokens in (16, 32, 64):
            yield _dense("gated_batch", k_major, n_tokens, *up)
            yield _dense("batch", k_major, n_tokens, *down)
        for rows in ROWS:
            yield _dense("gated", k_major, rows, *up)
            yield _dense("matmul", k_major, rows, *down)
            yield _dense("gathered", k_major, rows, *reversed(down))  # the backward pass
        for rows in ROWS[-2:]:
            yield from (_dense("matmul", k_major, rows, *reversed(shape)) for shape in (up, down))
    for rows in (ROWS[3], *ROWS[-2:]):
        yield from (_dense("weight_grad", False, rows, *shape) for shape in (up, up[::-1], down, down[::-1]))


def prepare(layer, problem, skew=0.0):
    """Return `call(w, tiles)` and `expected(w)`, and the bytes of weights that the problem's slots read."""
    kernel, _, _, rows, n_in, n_out = problem
    is_sorted, gate = not kernel.endswith(("decode", "batch")), SWIGLU if kernel.startswith("gated") else None
    ids = layer.random_ids(rows * layer.n_experts // layer.k if is_sorted else rows, skew)
    routing = route(ids, layer.n_experts)
    metadata = routing.metadata
    slices = Slices(metadata.slice_sizes, metadata.slice_offs, metadata.block_schedule_data, metadata.block_offs_data)
    x = randn(len(ids) if gate or kernel == "gathered" else ids.numel(), n_in)
    grad = randn(ids.numel(), n_out) if kernel == "weight_grad" else None

    gather = routing.gather_indx if gate or kernel == "gathered" else None if is_sorted else routing.scatter_indx

    def call(w, choice):
        grouping = Sorted(slices, ids.numel(), gather) if is_sorted else Unsorted(ids, None, kernel.endswith("batch"))
        product = Problem(Rows(x, of_tokens=bool(gate) or kernel == "gathered"), Projection(w), grouping, gate)
        if kernel == "weight_grad":
            product = product._replace(projection=Projection(torch.empty_like(w)), grad=Rows(grad))
        module = weight_grad if product.grad else ragged if is_sorted else batch if grouping.is_masked else vector
        return module.KERNEL.launch(product, choice).rows.values

    def expected(w):
        arguments = x, Projection(w), slices.sizes, slices.offs, gather
        if kernel == "weight_grad":
            return reference.ragged_matmul_backward(grad, *arguments, (False, True, False))[1]
        rows = reference.ragged_matmul(*arguments)
        rows = rows if is_sorted else rows[routing.row_indx.flatten()]
        return apply_gate(rows, gate) if gate else rows

    return call, expected, len(ids.unique()) * n_in * n_out * 2


def variant(problem, choice):
    """What decides whether two problems share a compiled kernel."""
    height = problem.rows if problem.kernel.endswith("batch") else 0
    return problem.kernel, problem.k_major, problem.n_in % choice.k == 0, height, choice


def check(layer, problem, choice):
    layer = layer._replace(n_experts=8)
    call, expected, _ = prepare(layer, problem)
    w = random_weights(layer.n_experts, problem.n_in, problem.n_out, problem.k_major)
    assert_agree(call(w, choice), expected(w))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("kernels", nargs="*", help="tune only these, and keep the table's other entries")
    parser.add_argument("--log", type=Path, help="write every candidate's time to this file")
    arguments = parser.parse_args()
    work = [(layer, p) for layer in LAYERS for p in problems(layer) if p.kernel in (arguments.kernels or [p.kernel])]
    jobs = {variant(p, c): functools.partial(check, layer, p, c) for layer, p in work for c in candidates(p)}
    works = dict(zip(jobs, run_in_processes(list(jobs.values())), strict=True))

    path, name = Path(table.__file__).with_name("tiles.json"), hardware(randn(1)).table
    tables, log = json.loads(path.read_text()), []
    entries = {Key(*problem): choice for problem, choice in tables.get(name, [])}
    for layer, problem in dict.fromkeys(work):
        call, _, bytes_read = prepare(layer, problem)
        sets = [random_weights(layer.n_experts, *problem[4:], problem.k_major) for _ in range(n_copies(bytes_read))]
        choices = [choice for choice in candidates(problem) if works[variant(problem, choice)]]
        # A tile of the weights' gradient takes as long as its slice, so a fixed share of tiles suffers on real routing.
        routings = [call, prepare(layer, problem, skew=1.0)[0]] if problem.kernel == "weight_grad" else [call]
        calls = {c: [functools.partial(run, w, c) for run in routings for w in sets] for c in choices}
        times = compare_device_us(calls, rounds=7, graph_us=600)
        best = min(times, key=times.get)
        entries[problem._replace(rows=next(rows for rows in table.ROW_BUCKETS if problem.rows <= rows))] = best
        log.append([layer.name, problem, list(times.items())])
    tables[name] = sorted((entries | OVERRIDES.get(name, {})).items())
    rows = {name: ",\n".join(f"  {json.dumps(entry)}" for entry in its) for name, its in tables.items()}
    path.write_text("{" + ",\n".join(f'"{name}": [\n{text}\n]' for name, text in rows.items()) + "}\n")
    if arguments.log:
        arguments.log.write_text(json.dumps(log))
    print(f"wrote {len(log)} entries to {path}")


if __name__ == "__main__":
    main()
