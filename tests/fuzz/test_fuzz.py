"""The short run of the property-based test, and what keeps the long one whole."""

import dataclasses
import random

import pytest
import torch

pytest.importorskip("triton")

from safe_ragged.fuzz import check
from safe_ragged.fuzz.cases import SCHEMES, draw, routing_of, slice_sizes, tensors_of
from safe_ragged.kernels.gemm import sm90
from safe_ragged.kernels.gemm.portable import table
from safe_ragged.weights import FORMATS
from tests.support.older_gpu import older_hardware
from tests.support.products import HOPPER

from . import coverage, running


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_the_pytorch_path(first):
    cases = [draw(seed, small=True) for seed in range(first, first + 200)]
    assert [(case, faults) for case in cases if (faults := running.run(case, "cpu")[0])] == []


@pytest.mark.cpu
@pytest.mark.parametrize("seed", range(24))
def test_the_portable_kernels_in_the_interpreter(kernels, monkeypatch, seed):
    monkeypatch.setattr(sm90, "IS_KNOWN_RELEASE", False)
    case, own, rng = draw(seed, small=True), HOPPER._replace(sms=4, overlap=False), random.Random(seed)
    case = dataclasses.replace(case, n_tokens=min(case.n_tokens, 24), hardware="own")
    tiles = tuple(rng.choice(product.choices) for product in coverage.products_of(case, own))
    assert running.run(dataclasses.replace(case, tiles=tiles), "cpu", own)[0] == []


@pytest.mark.skipif(not sm90.IS_KNOWN_RELEASE, reason="needs a Triton that the kernels know")
@pytest.mark.parametrize("own", [HOPPER, older_hardware(89, 132)], ids=["sm_90", "sm_89"])
def test_the_cases_for_a_gpu_reach_every_kernel_tile_and_format(own):
    cases, targets = coverage.cover(own)
    reached = {
        target
        for case in cases
        for product, tiles in zip(coverage.products_of(case, own), case.tiles, strict=True)
        for target in coverage.reached_by(product, tiles, slice_sizes(case).tolist())
    }
    assert targets - reached == set()
    assert {kernel for kernel, _, _ in targets} == coverage.kernels_of(own)
    assert {tiles for _, tiles in table.tables().get(own.table, [])} <= {tiles for _, tiles, _ in targets}
    assert {SCHEMES[case.up].format for case in cases} == {None, *FORMATS}


@pytest.mark.parametrize("fault", ["a row is a tenth too large", "an element is NaN"])
def test_one_wrong_row_of_any_result_is_found(fault):
    case = dataclasses.replace(
        draw(0), function="moe_experts", dtype=torch.bfloat16, up="dense", down="int4", activation="swiglu",
        n_tokens=200, routing="uniform", trained=("x", "w_up", "b_down", "up_a"), biases=(True, True),
        ranks=(8, 0),
    ).with_widths(64, 32)  # fmt: skip
    tensors = tensors_of(case, "cpu")
    results = check.ours(case, tensors)
    assert len(results) == 5 and check.faults(case, tensors, results) == []
    for name, right in results.items():
        wrong = right.flatten(0, -2).clone()
        row = wrong.norm(dim=1).argmax()
        wrong[row] *= 1.1 if "tenth" in fault else torch.where(torch.arange(wrong.shape[1]) == 3, torch.nan, 1)
        (line,) = check.faults(case, tensors, results | {name: wrong.view(right.shape)})
        assert line.startswith(f"{name}: 1 of ")


def test_a_large_gradient_hides_no_fault_in_that_of_another_expert():
    case = dataclasses.replace(
        draw(0), function="moe_experts", dtype=torch.bfloat16, up="dense", down="dense", activation="swiglu",
        n_experts=8, k=1, n_tokens=200, routing="uniform", trained=("w_down",),
    ).with_widths(64, 32)  # fmt: skip
    tensors = tensors_of(case, "cpu")
    tensors["weights"][routing_of(case)[2] == 0] *= 64
    results = check.ours(case, tensors)
    assert check.faults(case, tensors, results) == []
    small = results["w_down"][1]
    small[small.norm(dim=1).argmax()] *= 1.1
    (line,) = check.faults(case, tensors, results)
    assert line.startswith("w_down: 1 of ")
