"""Run one case on poisoned memory, and tell what is wrong and what it reached."""

import os

import torch

from safe_ragged.fuzz import check
from safe_ragged.fuzz.cases import slice_sizes, tensors_of
from safe_ragged.kernels.runtime import hardware
from tests.support.poison import poisoned_memory
from tests.support.products import on_hardware, watching

from .coverage import hardware_for, reached_by

SHORTCUTS = os.environ.get("SAFE_RAGGED_SHORTCUTS") != "0"


def _poison_the_cache():
    """A replay allocates without filling, so it finds what freed memory holds."""
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in (2**26, *[2**19] * 16)]
    del blocks


def run(case, device, own=None):
    """`own` is the hardware to choose kernels for, if not the device's. Return the faults and what was reached."""
    tensors = tensors_of(case, device)
    with on_hardware(hardware_for(case, own or hardware(tensors["x"]))):
        with poisoned_memory(), watching(case.tiles) as products:
            results = check.ours(case, tensors)
        faults = check.faults(case, tensors, results)
        if device == "cuda":
            _poison_the_cache()
            with watching(case.tiles) as planned_again:
                again = check.ours(case, tensors)
            faults += [f"{name} differs in a replay" for name in results if not torch.equal(results[name], again[name])]
            if planned_again and SHORTCUTS:
                faults.append("the second call was not replayed")
    sizes = slice_sizes(case).tolist()
    return faults, {target for product in products for target in reached_by(product, product.tiles, sizes)}
