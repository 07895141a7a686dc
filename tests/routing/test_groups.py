"""Grouped top-k and the scale."""

import math
from types import SimpleNamespace

import pytest
import torch

from safe_ragged import topk_route
from safe_ragged.routing import choose_experts
from tests.support import oracle

NAN, INF = math.nan, math.inf


def plain_choice(logits, k, n_groups, k_groups, group_score="top2", score="softmax", bias=None):
    """One token at a time, on lists. Python's sort is stable, so ties go to the lower id."""
    scores = logits.double().softmax(1) if score == "softmax" else logits.double().sigmoid()
    size, chosen = logits.shape[1] // n_groups, []
    for row in (scores if bias is None else scores + bias).tolist():
        members = [range(group * size, (group + 1) * size) for group in range(n_groups)]
        members.sort(key=lambda ids: -sum(sorted(row[e] for e in ids)[-2 if group_score == "top2" else -1 :]))
        chosen.append(sorted((e for ids in members[:k_groups] for e in ids), key=lambda e: (-row[e], e))[:k])
    return chosen


SIZES = [
    (0, 8, 2, 4, 2),
    (1, 256, 8, 8, 4),
    (3, 160, 6, 8, 3),
    (4, 15, 5, 3, 1),
    (9, 6, 2, 6, 2),
    (8, 64, 4, 32, 3),
    (2, 200, 5, 100, 3),
    (140, 120, 8, 6, 2),
    pytest.param(3, 260, 3, 2, 1, marks=pytest.mark.cpu),  # with a bias, it compiles for a minute
]


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize(("n_tokens", "n_experts", "k", "n_groups", "k_groups"), SIZES)
@pytest.mark.parametrize(
    ("dtype", "score", "group_score", "biased"),
    [
        (torch.float32, "sigmoid", "top2", True),
        (torch.float32, "softmax", "max", True),
        (torch.bfloat16, "softmax", "top2", False),
        (torch.bfloat16, "sigmoid", "max", False),
    ],
)
def test_any_group_size(target, n_tokens, n_experts, k, n_groups, k_groups, dtype, score, group_score, biased):
    logits = torch.randn(n_tokens, n_experts).to(target.device, dtype)
    bias = (torch.randn(n_experts) / 8 - 0.5).to(target.device) if biased else None
    options = {"n_groups": n_groups, "k_groups": k_groups, "group_score": group_score, "score": score, "bias": bias}
    _, ids, routing = topk_route(logits, k, **options)
    assert ids.tolist() == plain_choice(logits, k, **options)
    assert oracle.routing_as_lists(routing) == oracle.routing(ids, n_experts)


@pytest.mark.gpu
@pytest.mark.parametrize("n_tokens", [1, 4, 33, 300, 3000])
@pytest.mark.parametrize(("n_experts", "k", "n_groups", "k_groups"), [(256, 8, 8, 4), (160, 6, 8, 3)])
def test_deepseeks_sizes(n_tokens, n_experts, k, n_groups, k_groups):
    """Each size gets its own register layouts. The scores are 0 and 1, and their sums exact."""
    logits = torch.where(torch.rand(n_tokens, n_experts, device="cuda") < 0.1, 200.0, -200.0)
    bias = torch.randperm(n_experts, device="cuda") / 256
    options = {"n_groups": n_groups, "k_groups": k_groups, "score": "sigmoid", "bias": bias}
    expected = plain_choice(logits, k, **options)
    assert topk_route(logits, k, **options)[1].tolist() == choose_experts(logits, k, **options)[1].tolist() == expected


@pytest.mark.parametrize("version", [2, 3])
def test_equals_deepseeks_router_in_transformers(target, version):
    module = pytest.importorskip(f"transformers.models.deepseek_v{version}.modeling_deepseek_v{version}")
    n_experts, k, k_groups, scale = (160, 6, 3, 16.0) if version == 2 else (256, 8, 4, 2.5)
    sizes = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), n_experts)
    config = SimpleNamespace(
        **sizes, num_experts_per_tok=k, hidden_size=16, n_group=8, topk_group=k_groups, routed_scaling_factor=scale,
        topk_method="group_limited_greedy", norm_topk_prob=True,
    )  # fmt: skip
    router = getattr(module, f"DeepseekV{version}TopkRouter")(config)
    torch.nn.init.normal_(router.weight, std=0.25)
    if version == 3:
        router.e_score_correction_bias.normal_(std=0.1)
    logits, *theirs = router.to(target.device)(torch.randn(20, 16).to(target.device))
    options = (
        {"normalize": False, "group_score": "max"}
        if version == 2
        else {"score": "sigmoid", "bias": router.e_score_correction_bias}
    )
    ours = topk_route(logits, k, n_groups=8, k_groups=k_groups, scale=scale, **options)[:2]
    grad, results = torch.randn_like(logits), []
    for weights, ids in (ours, theirs):  # theirs come in no order
        dense = torch.zeros_like(logits).scatter(1, ids.long(), weights)
        results.append([dense, ids.long().sort().values, *torch.autograd.grad(dense, logits, grad, retain_graph=True)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("biased", [True, False])
def test_ties_masks_and_nan_among_groups(target, dtype, biased):
    rows, expected = zip(
        ([0, 0, 0, 0, 0, 0, 0, 0, 0], [0, 1]),
        ([-9, -9, -9, 1, -9, 1, 9, -9, -9], [3, 5]),  # two equal scores both count
        ([-INF, -INF, -INF, -9, -9, -9, -9, -9, -9], [3, 4]),
        ([-1, -1, -1, -INF, -INF, 9, -9, -9, -9], [5, 3]),  # a masked expert adds nothing, and the group still binds
        ([-INF] * 9, [0, 1]),
        ([9, 9, 9, 0, 0, 0, 0, NAN, 1], [7, 8]),
        strict=True,
    )
    bias = torch.zeros(9, device=target.device) if biased else None
    ids = topk_route(target.tensor(rows, dtype), 2, score="sigmoid", bias=bias, n_groups=3, k_groups=1)[1]
    assert ids.tolist() == list(expected)


def test_one_graph_and_an_exported_program(device):
    class Router(torch.nn.Module):
        n_groups, k_groups, scale = 4, 2, 2.5

        def forward(self, logits):
            return topk_route(logits, 3, n_groups=self.n_groups, k_groups=self.k_groups, scale=self.scale)[:2]

    logits = torch.randn(5, 12, device=device, requires_grad=True)
    compiled = torch.compile(Router(), fullgraph=True, dynamic=True, backend="aot_eager")
    results = []
    for router in (Router(), compiled, torch.export.export(Router(), (logits,)).module()):
        weights, ids = router(logits)
        results.append([weights, ids, *torch.autograd.grad(weights.square().sum(), logits)])
    torch.testing.assert_close(results[1:], results[:1] * 2)
    torch.testing.assert_close(weights.sum(1), torch.full((5,), 2.5, device=device))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_groups": 5}, ValueError, "n_groups: expected a divisor of the 12 experts, got 5"),
        ({"n_groups": 0}, ValueError, "n_groups"),
        ({"k_groups": 2}, ValueError, "k_groups: expected a value from 1 to 1"),
        ({"n_groups": 4, "k_groups": 1}, ValueError, "k_groups: expected groups that hold k = 4 experts, got 1 of 3"),
        ({"group_score": "mean"}, ValueError, "group_score"),
        ({"scale": NAN}, ValueError, "scale"),
        ({"scale": torch.tensor(2.0)}, TypeError, "scale: expected a number, got Tensor"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale: expected a number, got Tensor"),
    ],
)
def test_errors_name_the_argument(options, error, message):
    with pytest.raises(error, match=message):
        topk_route(torch.zeros(2, 12), 4, **options)


@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_the_kernels_compile_ahead_of_time(gpu):
    pytest.importorskip("triton")
    from tests.support.ahead_of_time import compile_only

    with compile_only(gpu) as compiled:
        choose_experts(torch.zeros(300, 160), 2, bias=torch.zeros(160), n_groups=4, k_groups=2, scale=2.5)
        choose_experts(torch.zeros(1, 128).bfloat16(), 2, n_groups=64, k_groups=2, group_score="max")
    assert [kernel.name for kernel in compiled] == ["topk_kernel"] * 2
