"""Find cases that reach every tile of every kernel, each with one step in its sum, several, and a partial last one.

The search only plans calls, so it needs no GPU. What counts in the end is what the real run reaches.
"""

import dataclasses
import functools
import itertools
import math
import random

import torch

from safe_ragged.fuzz import check
from safe_ragged.fuzz.cases import SCHEMES, draw, slice_sizes, tensors_of
from safe_ragged.kernels.gemm import KERNELS
from safe_ragged.kernels.gemm.sm90 import packed
from safe_ragged.kernels.runtime.device import Hardware
from tests.support.products import HOPPER, planning

# So many seeds meet each kernel with each set of tiles. `test_fuzz` fails if they miss a kernel or a tuned tile.
N_SEEDS = 700
_OUTPUTS = 384  # whole blocks in every scheme
_PACKED = {kernel.name for kernel in vars(packed).values() if kernel in KERNELS}


def hardware_for(case, own):
    """With three SMs, each program takes many tiles."""
    return {"own": own, "three_sms": own._replace(sms=3), "generic": Hardware("generic", own.sms, False)}[case.hardware]


def kernels_of(own):
    """The names of those that an NVIDIA GPU has."""
    return {its.name for its in KERNELS if not its.name.startswith("Ampere" if own.table == "sm90" else "Hopper")}


@functools.cache
def _template(name, n_in, dtype):
    return SCHEMES[name].pack(torch.zeros(1, n_in, _OUTPUTS, dtype=dtype))


def unfilled_tensors(case, device="cpu"):
    """Cheap, since nothing is drawn or rounded."""

    def pack(shape, scheme):
        w = _template(next(name for name, its in SCHEMES.items() if its is scheme), shape[1], case.dtype)
        fields = {name: t for name, t in vars(w).items() if isinstance(t, torch.Tensor)}
        outputs = {
            name: math.ceil(t.shape[1] * shape[2] / _OUTPUTS) if t.dim() == 3 else 1 for name, t in fields.items()
        }
        return dataclasses.replace(
            w, **{n: t.new_empty(shape[0], outputs[n], *t.shape[2:], device=device) for n, t in fields.items()}
        )

    return tensors_of(case, device, lambda shape, std: torch.empty(shape, dtype=case.dtype, device=device), pack)


def products_of(case, own=HOPPER):
    with planning(hardware_for(case, own)) as products:
        check.ours(case, unfilled_tensors(case))
    return products


def _loop(depth, step):
    return "one step" if depth <= step else "a partial last step" if depth % step else "several steps"


def reached_by(product, tiles, sizes):
    """`(kernel, tiles, loop)` for each kind of loop that the product has with these tiles, on slices of these sizes."""
    depths = sizes if product.depth is None else [product.depth]
    return {(product.kernel, tiles, _loop(depth, tiles.k)) for depth in depths if depth and any(sizes)}


def targets_of(products):
    partial = {kernel.name: ["a partial last step"] * kernel.has_partial_steps for kernel in KERNELS}
    return {
        (product.kernel, tiles, loop)
        for product in products
        for tiles in product.choices
        for loop in ("one step", "several steps", *partial[product.kernel])
    }


def _aimed(case, products, missing):
    """Give each product the tiles that reach most of what is `missing`. Return the case, and what it reaches."""
    sizes, chosen, reached = slice_sizes(case).tolist(), [], set()
    for product in products:
        gains = {
            tiles: reached_by(product, tiles, sizes) & missing - reached for tiles in (product.tiles, *product.choices)
        }
        chosen.append(max(gains, key=lambda tiles: len(gains[tiles])))
        reached |= gains[chosen[-1]]
    return dataclasses.replace(case, tiles=tuple(chosen)), reached


def _ways(case, own):
    """Into, through and out of Hopper's packed kernels, and those that take LoRA slot by slot."""
    products = products_of(case, own)
    ways = {(it.kernel, its) for it in products for its in (case.function, *it.features)}
    ways |= {(first.kernel, second.kernel) for first, second in itertools.pairwise(products[:2]) if not any(case.ranks)}
    return {way for way in ways if _PACKED & set(way) or way[1] == ("LoRA", False, True)}


def paths(own=HOPPER, first_seed=0, given=()):
    """Few cases, with their own tiles, that take all `_ways` which the `given` ones do not."""
    ways = {case: _ways(case, own) for case in map(draw, range(first_seed, first_seed + 3 * N_SEEDS))}
    missing, cases = set().union(*ways.values()).difference(*(_ways(case, own) for case in given)), []
    while missing:
        cases.append(max(ways, key=lambda case: len(ways[case] & missing)))
        missing -= ways[cases[-1]]
    return cases


def formats(own, first_seed=0):
    """A case, with its own tiles, for each format in each kernel, forward and backward."""
    found = {}
    for case in map(draw, range(first_seed, first_seed + 3 * N_SEEDS)):
        if case.n_tokens and case.dtype != torch.float32:
            found.setdefault((SCHEMES[case.up].format, products_of(case, own)[0].kernel, "x" in case.trained), case)
    return list(found.values())


def cover(own=HOPPER, first_seed=0):
    """Return the cases, and all that they must reach on that hardware."""
    rng = random.Random(first_seed)
    drawn = [(case, products_of(case, own)) for case in map(draw, range(first_seed, first_seed + N_SEEDS))]
    targets = targets_of(product for _, products in drawn for product in products)
    cases, missing = [], set(targets)
    for least in (6, 5, 4, 3, 2, 1):  # each case costs compilations, so those that reach most come first
        for case, products in drawn:
            case, reached = _aimed(case, products, missing)
            if len(reached) >= least:
                cases.append(case)
                missing -= reached
    for target in sorted(missing):  # these need sizes that were not drawn
        kernel, tiles, loop = target
        near = [case for case, products in drawn if any(it.kernel == kernel and tiles in it.choices for it in products)]
        steps = {"one step": (0.5, 1), "several steps": (2, 3), "a partial last step": (1.25, 1.5, 2.5)}[loop]
        for _ in range(200):
            if target not in missing:
                break
            case, (first, second) = rng.choice(near), (tiles.k * rng.choice(steps) for _ in range(2))
            if rng.random() < 0.5:
                case = case.with_widths(first, second)
            else:  # the matrices' gradient sums over a slice
                case = dataclasses.replace(case, n_experts=1, k=1, n_tokens=int(first), routing="single")
            case, reached = _aimed(case, products_of(case, own), missing)
            if reached:
                cases.append(case)
                missing -= reached
    for case, products in drawn:  # formats share tiles, so one may still be left out
        if all(SCHEMES[it.up].format != SCHEMES[case.up].format for it in cases):
            cases.append(_aimed(case, products, missing)[0])
    return cases, targets
