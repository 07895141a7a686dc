"""Make and remap, beside upstream and an empty kernel."""

import functools

import torch
import triton

import safe_ragged
from tests.support import data, oracle
from tests.support.upstream import load_upstream

from .report import mean_row
from .timing import compare_device_us, compare_wall_us

SHAPES = [(8, 2), (32, 4), (32, 4096), (128, 512), (128, 32768), (256, 65536), (384, 131072), (1024, 1048576)]
CASES = [*SHAPES, *data.LAYERS]


@triton.jit
def empty_kernel(Unused):
    pass


def contenders(case):
    if case in data.LAYERS:
        ids, n_slices = data.real_routing(case).flatten().long(), data.N_EXPERTS
    else:
        ids, n_slices = torch.randint(case[0], (case[1],)), case[0]
    sizes, rows = torch.bincount(ids, minlength=n_slices).int().cuda(), len(ids)
    # Every other slice is kept, in order: a map for which upstream is right.
    slice_map = torch.tensor([-1 if i % 2 else i // 2 for i in range(n_slices)], dtype=torch.int32, device="cuda")
    calls = {}
    for name, module in (("ours", safe_ragged), ("upstream", load_upstream().tensor)):
        calls["make", name] = functools.partial(module.make_ragged_tensor_metadata, sizes, rows)
        calls["remap", name] = functools.partial(module.remap_ragged_tensor_metadata, calls["make", name](), slice_map)
    for step in ("make", "remap"):
        assert oracle.as_lists(calls[step, "ours"]()) == oracle.as_lists(calls[step, "upstream"]())
    calls["empty"] = functools.partial(empty_kernel[(1,)], sizes)
    return calls


def warm_up_jobs():
    return [functools.partial(contenders, case) for case in SHAPES]


def run():
    rows = []
    for case in CASES:
        calls = contenders(case)
        device = compare_device_us({key: [call] for key, call in calls.items()})
        eager = compare_wall_us({name: calls["make", name] for name in ("ours", "upstream")})
        rows.append(
            {
                "Slices, rows": f"Granite {case}" if case in data.LAYERS else f"{case[0]:,}; {case[1]:,}",
                "Empty kernel": device["empty"],
                "Make": device["make", "ours"],
                "Upstream's make": device["make", "upstream"],
                "Make speed-up": device["make", "upstream"] / device["make", "ours"],
                "Make, eager": eager["ours"],
                "Upstream's, eager": eager["upstream"],
                "Eager speed-up": eager["upstream"] / eager["ours"],
                "Remap": device["remap", "ours"],
                "Upstream's remap": device["remap", "upstream"],
                "Remap speed-up": device["remap", "upstream"] / device["remap", "ours"],
            }
        )
    speed_ups = [name for name in rows[0] if "speed-up" in name]
    return [*rows, {"Slices, rows": "Geometric mean", **mean_row(rows, speed_ups)}]
