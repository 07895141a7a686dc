"""From bfloat16 logits to the metadata, beside upstream and compiled PyTorch."""

import functools

import torch

import safe_ragged
from tests.support import data
from tests.support.upstream import load_upstream

from .timing import compare_device_us, compare_wall_us

SHAPES = [(1, 32, 4), (64, 128, 4), (64, 128, 8), (64, 64, 6), (1024, 128, 8), (8192, 128, 8), (16384, 256, 8)]
CASES = [*SHAPES, *data.LAYERS]


def upstream_routing(logits, k):
    upstream = load_upstream()
    chosen = upstream.topk.topk(logits, k)
    return chosen, upstream.tensor.make_ragged_tensor_metadata(chosen.mask_metadata.col_sum, len(logits) * k)


def pytorch_routing(logits, k):
    """Top-k, sort and count. It makes no block schedule."""
    values, ids = logits.topk(k)
    order = ids.flatten().int().argsort(stable=True)
    counts = torch.zeros(logits.shape[1], dtype=torch.int32, device=logits.device)
    counts.index_add_(0, ids.flatten(), torch.ones_like(order, dtype=torch.int32))
    return values.float().softmax(1).to(logits.dtype), ids, order, order // k, counts.cumsum(0)


def contenders(case):
    if case in data.LAYERS:
        logits, k = data.logits_for(data.real_routing(case).cuda(), data.N_EXPERTS, torch.bfloat16), 8
    else:
        logits, k = torch.randn(case[:2], device="cuda").bfloat16(), case[2]
    calls = {
        "ours": functools.partial(safe_ragged.topk_route, logits, k),
        "pytorch": functools.partial(torch.compile(pytorch_routing, fullgraph=True, dynamic=False), logits, k),
    }
    routing = calls["ours"]()[2]
    calls["pytorch"]()
    if k & (k - 1) == 0:  # upstream does not compile for other k
        calls["upstream"] = functools.partial(upstream_routing, logits, k)
        assert torch.equal(routing.scatter_indx, calls["upstream"]()[0].mask_metadata.col_sorted_indx)
    return calls


def warm_up_jobs():
    return [functools.partial(contenders, case) for case in CASES[: len(SHAPES) + 1]]


def row(case, calls):
    device = compare_device_us({name: [call] for name, call in calls.items()})
    eager = compare_wall_us({name: call for name, call in calls.items() if name != "pytorch"})
    has_upstream = "upstream" in calls
    return {
        "Tokens, experts, k": case,
        "Ours": device["ours"],
        "Upstream": device.get("upstream"),
        "Compiled PyTorch": device["pytorch"],
        "Speed-up on upstream": device["upstream"] / device["ours"] if has_upstream else None,
        "Speed-up on PyTorch": device["pytorch"] / device["ours"],
        "Ours, eager": eager["ours"],
        "Upstream, eager": eager.get("upstream"),
        "Eager speed-up": eager["upstream"] / eager["ours"] if has_upstream else None,
    }


def run():
    names = [f"Granite {case}" if case in data.LAYERS else "{:,}; {}; {}".format(*case) for case in CASES]
    return [row(name, contenders(case)) for name, case in zip(names, CASES, strict=True)]
