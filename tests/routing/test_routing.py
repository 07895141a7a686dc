"""The values of `route` and `topk_route`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safe_ragged import route, topk_route
from safe_ragged._ops.backend import backend_for
from tests.support import data, oracle

NAN, INF = math.nan, math.inf


def check_route(ids, n_experts, expert_map=None):
    routing = route(ids, n_experts, expert_map=expert_map)
    assert oracle.routing_as_lists(routing) == oracle.routing(ids, n_experts, expert_map)
    assert {routing.scatter_indx.dtype, routing.gather_indx.dtype, routing.row_indx.dtype} == {torch.int32}
    return routing


def plain_topk(logits, k, score="softmax", normalize=True, bias=None):
    """In float64. Without a bias it ranks by logit, since two logits can round to one score."""
    wide = logits.double()
    scores = wide.softmax(1) if score == "softmax" else wide.sigmoid()
    ids = (wide + 0.0 if bias is None else scores + bias).argsort(dim=1, descending=True, stable=True)[:, :k]
    weights = scores.gather(1, ids)
    return weights / weights.sum(1, keepdim=True) if normalize else weights, ids


def check_topk(logits, k, **options):
    weights, ids, routing = topk_route(logits, k, **options)
    expected_weights, expected_ids = plain_topk(logits, k, **options)
    assert ids.dtype == torch.int32 and ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(weights, expected_weights.to(logits.dtype))
    assert oracle.routing_as_lists(routing) == oracle.routing(ids, logits.shape[1])


def test_a_back_end_can_keep_the_weights_in_float32(target):
    """vLLM's routers do, whatever the logits are."""
    logits = torch.randn(1, 24, dtype=torch.float16, device=target.device)
    weights, ids = backend_for(logits).topk(logits, 3, False, True, None, 1.0, None, False, True)
    expected_weights, expected_ids = plain_topk(logits, 3)
    assert ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(weights, expected_weights.float())


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("k", [3, 6, 33])
def test_k_need_not_be_a_power_of_two(target, k):
    ids = (torch.arange(33)[:, None] + torch.arange(k)).to(target.device) % 8
    sizes = check_route(ids, 8).metadata.slice_sizes.tolist()
    assert k != 6 or sizes == [25, 25, 25, 25, 25, 25, 24, 24]


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("ids", "sizes", "slots"),
    [
        ([[0, -1], [3, 1], [-1, -1]], [1, 1, 0, 1], [0, 3, 2, -1, -1, -1]),
        ([[0, 4], [1, 4]], [1, 1, 0, 0], [0, 2, -1, -1]),
        ([[0, 0], [0, 0], [1, 2]], [4, 1, 1, 0], [0, 1, 2, 3, 4, 5]),
        ([[2**32, -(2**32) + 1], [2**63 - 1, 2]], [0, 0, 1, 0], [3, -1, -1, -1]),
    ],
)
def test_dropped_and_repeated_slots(target, ids, sizes, slots):
    routing = check_route(target.tensor(ids, torch.int64), 4)
    assert (routing.metadata.slice_sizes.tolist(), routing.scatter_indx.tolist()) == (sizes, slots)


@pytest.mark.sanitize
@pytest.mark.racecheck
def test_minus_one_stays_dropped_under_a_map(target):
    routing = check_route(target.tensor([[0, -1], [3, 1], [4, 2]]), 2, target.tensor([-1, 1, 7, 0]))
    assert routing.row_indx.tolist() == [[-1, -1], [0, 1], [-1, -1]]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.uint32])
def test_any_integer_dtype_and_strides(target, dtype):
    check_route(torch.randint(0, 127, (6, 20), device=target.device).to(dtype).T[::2, 1:4], 300)


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("n_tokens", "k", "n_experts"),
    [(0, 2, 4), (5, 0, 4), (0, 2, 600), (128, 8, 128), (205, 5, 1), (700, 3, 40), (200, 3, 700), (2100, 4, 3)],
)
def test_sizes_on_both_sides_of_each_choice(target, n_tokens, k, n_experts):
    check_route(torch.randint(-1, n_experts + 1, (n_tokens, k), device=target.device), n_experts)


@pytest.mark.sanitize
@pytest.mark.racecheck
def test_a_map_in_a_large_batch(target):
    expert_map = torch.randperm(48, device=target.device)[::2] - 20
    check_route(torch.randint(-2, 26, (400, 4), device=target.device), 16, expert_map)


@settings(max_examples=25)
@given(data=st.data(), n_tokens=st.integers(0, 40), k=st.sampled_from([1, 3, 8]), n_experts=st.integers(1, 40))
def test_route_is_a_stable_sort(target, data, n_tokens, k, n_experts):
    values = st.integers(-2, n_experts + 1)
    ids = target.tensor(data.draw(st.lists(values, min_size=n_tokens * k, max_size=n_tokens * k))).view(n_tokens, k)
    expert_map = data.draw(st.none() | st.lists(values, max_size=n_experts + 1))
    check_route(ids, n_experts, None if expert_map is None else target.tensor(expert_map))


@pytest.mark.parametrize("layer", data.LAYERS)
def test_real_routing(target, layer):
    ids = data.real_routing(layer)[: 512 if target.log else None].to(target.device)
    check_route(ids, data.N_EXPERTS)
    _, chosen, routing = topk_route(data.logits_for(ids, data.N_EXPERTS, torch.bfloat16), 8)
    assert chosen.tolist() == ids.tolist()
    assert oracle.routing_as_lists(routing) == oracle.routing(ids, data.N_EXPERTS)


@pytest.mark.parametrize(("n_tokens", "k", "n_experts"), [(1_000_000, 2, 4096), (1_000_000, 8, 8), (3000, 2, 65535)])
def test_a_million_tokens_and_thousands_of_experts(device, n_tokens, k, n_experts):
    ids = torch.randint(0, n_experts, (n_tokens, k), device=device)
    routing = route(ids, n_experts)
    order = ids.flatten().argsort(stable=True)
    assert torch.equal(routing.scatter_indx, order) and torch.equal(routing.gather_indx, order // k)
    assert torch.equal(routing.row_indx.flatten()[order], torch.arange(n_tokens * k, device=device))
    assert torch.equal(routing.metadata.slice_sizes, torch.bincount(ids.flatten(), minlength=n_experts))


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("n_tokens", "n_experts", "k", "dtype"),
    [
        (0, 8, 2, torch.float32),
        (1, 1, 1, torch.float32),
        (1, 32, 4, torch.bfloat16),
        (3, 60, 6, torch.float16),
        (13, 128, 8, torch.bfloat16),
        (40, 7, 7, torch.bfloat16),
        (64, 128, 8, torch.bfloat16),
        (300, 64, 6, torch.bfloat16),
        (260, 256, 8, torch.float32),
        (1100, 200, 1, torch.float16),
        (129, 512, 16, torch.bfloat16),
        (70, 600, 3, torch.bfloat16),
        (70, 40, 17, torch.bfloat16),
        (3, 4096, 3, torch.bfloat16),
        (7, 160, 160, torch.float16),
    ],
)
def test_topk_sizes(target, n_tokens, n_experts, k, dtype):
    check_topk(torch.randn(n_tokens, n_experts, device=target.device).to(dtype), k)


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("biased", [True, False])
def test_a_large_batch_with_ties_and_rows_that_are_not_finite(target, biased):
    logits = torch.randint(3, (4200, 3), device=target.device).bfloat16()
    logits[5], logits[40], logits[4199] = NAN, INF, -INF
    _, ids, routing = topk_route(logits, 2, bias=torch.zeros(3, device=target.device) if biased else None)
    assert ids.tolist() == logits.nan_to_num().argsort(dim=1, descending=True, stable=True)[:, :2].tolist()
    assert oracle.routing_as_lists(routing) == oracle.routing(ids, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("n_tokens", [1, 3, 13, 33, 100, 700, 5000, 9000])
@pytest.mark.parametrize(
    ("n_experts", "k"), [(8, 1), (8, 2), (16, 2), (32, 4), (32, 8), (60, 4), (64, 6), (128, 1), (128, 8), (384, 8)]
)
def test_the_routers_of_real_models(n_experts, k, n_tokens):
    """Each size and dtype gets its own register layouts, which the interpreter knows nothing of."""
    for dtype in (torch.bfloat16, torch.float32):
        logits = torch.randn(n_tokens, n_experts, device="cuda").to(dtype)
        check_topk(logits, k)
        check_route(logits.topk(k).indices.to(torch.int32 if dtype == torch.float32 else torch.int64), n_experts)


@pytest.mark.gpu
def test_a_cached_launch_follows_the_dtype_and_the_alignment():
    for dtype in (torch.bfloat16, torch.float16, torch.float32) * 2:
        values = torch.randn(300 * 32 + 1, device="cuda").to(dtype)
        for logits in (values[:-1], values[1:]):
            check_topk(logits.view(300, 32), 4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n_tokens", "n_experts", "k"),
    [(1_000_000, 64, 6), (65535, 2, 2), (65536, 2, 2), (16384, 512, 16), (5, 16384, 2), (2, 4096, 4096)],
)
def test_topk_at_the_limits(n_tokens, n_experts, k):
    logits = torch.randn(n_tokens, n_experts, device="cuda").bfloat16()
    weights, ids, routing = topk_route(logits, k)
    expected_weights, expected_ids = plain_topk(logits, k)
    assert torch.equal(ids, expected_ids) and torch.equal(routing.scatter_indx, ids.flatten().argsort(stable=True))
    torch.testing.assert_close(weights, expected_weights.bfloat16())
    assert torch.equal(weights, topk_route(logits, k)[0])


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("biased", [True, False])
def test_scores_and_their_gradients(target, score, normalize, biased):
    logits = (2 * torch.randn(11, 9, device=target.device)).T.requires_grad_()
    options = {"score": score, "normalize": normalize, "bias": torch.randn(11).to(logits) / 4 if biased else None}
    check_topk(logits, 3, **options)
    grad = torch.randn(3, 9, device=target.device).T
    expected = torch.autograd.grad(plain_topk(logits, 3, **options)[0], logits, grad.double())
    torch.testing.assert_close(torch.autograd.grad(topk_route(logits, 3, **options)[0], logits, grad), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_ties_go_to_the_lower_id(target, dtype):
    rows = [[1, 2, 2, 1, 2], [-0.0, 0.0, -0.0, -1, 0.0], [-INF, 0, -INF, -INF, -INF], [-3e-7, -6e-8, -2, 6e-8, 1.2e-7]]
    assert topk_route(target.tensor(rows, dtype), 3)[1].tolist() == [[1, 2, 4], [0, 1, 2], [1, 0, 2], [4, 3, 1]]


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("biased", [True, False])
def test_rows_that_are_not_finite_harm_no_other(target, dtype, biased):
    rows = [[0, 1, 2, 3, 4], [NAN] * 5, [INF] * 5, [-INF] * 5, [0, -NAN, 1, NAN, INF]]
    bias = torch.zeros(5, device=target.device) if biased else None
    weights, ids, routing = topk_route(target.tensor(rows, dtype), 2, bias=bias)
    assert ids.tolist() == [[4, 3], [0, 1], [0, 1], [0, 1], [0, 1] if biased else [1, 3]]
    torch.testing.assert_close(weights[0], torch.tensor([1.0, -1]).sigmoid().to(weights))
    assert oracle.routing_as_lists(routing) == oracle.routing(ids, 5)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("k", [2, 3])
def test_no_bias_lifts_a_masked_expert(target, score, normalize, k):
    logits = target.tensor([[0, 0, -INF, -INF]], torch.float32).requires_grad_()
    bias, grad = target.tensor([-1, -1, -0.1, -0.1], torch.float32), target.tensor([[1, 2, 4][:k]], torch.float32)
    weights, ids, _ = topk_route(logits, k, score=score, normalize=normalize, bias=bias)
    assert ids.tolist() == [[0, 1, 2][:k]]
    torch.testing.assert_close(weights, weights.new_tensor([[0.5, 0.5, 0][:k]]))
    expected = torch.autograd.grad(plain_topk(logits, k, score, normalize)[0], logits, grad.double())
    torch.testing.assert_close(torch.autograd.grad(weights, logits, grad), expected)


def test_scores_too_small_for_float32_still_sum_to_one(target):
    check_topk(target.tensor([[-200, -201, -300]], torch.float32), 2, score="sigmoid")


@pytest.mark.gpu
@pytest.mark.parametrize(("n_tokens", "n_experts", "k"), [(5, 32, 4), (64, 128, 8), (3000, 128, 8)])
def test_equals_upstreams_topk(upstream, n_tokens, n_experts, k):
    logits = torch.randn(n_tokens, n_experts, device="cuda").bfloat16()
    weights, ids, routing = topk_route(logits, k)
    theirs = upstream.topk.topk(logits, k)
    torch.testing.assert_close(weights, theirs.vals)
    assert ids.tolist() == theirs.indx.tolist()
    assert torch.equal(routing.metadata.slice_sizes, theirs.mask_metadata.col_sum)
    assert torch.equal(routing.scatter_indx, theirs.mask_metadata.col_sorted_indx)
    assert torch.equal(routing.row_indx.flatten(), theirs.mask_metadata.row_sorted_indx)


@pytest.mark.gpu
@pytest.mark.parametrize("n_tokens", [3, 500])
def test_upstreams_matmul_takes_our_routing(upstream, n_tokens):
    ids = torch.randint(-1, 8, (n_tokens, 6), device="cuda")
    x, w = torch.randn(n_tokens, 128, device="cuda").half(), torch.randn(8, 128, 256, device="cuda").half()
    routing = route(ids, 8)
    slots = upstream.matmul.matmul(
        x, w, None, routing.metadata, gather_indx=routing.gather_indx, scatter_indx=routing.scatter_indx
    ).view(n_tokens, 6, 256)
    for e in range(8):
        token, j = torch.where(ids == e)
        torch.testing.assert_close(slots[token, j], (x[token].double() @ w[e].double()).half(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: route(torch.zeros(2, 2), 4), TypeError, "expert_ids: expected an integer dtype"),
        (lambda: route(torch.zeros(2).int(), 4), ValueError, r"expert_ids: expected shape \[tokens, k\]"),
        (lambda: route(torch.zeros(2, 2).int(), 0), ValueError, "n_experts"),
        (lambda: route(torch.zeros(2, 2).int(), 65536), ValueError, "n_experts.*65535"),
        (lambda: route(torch.zeros(1, 1).int().expand(2**28, 8), 4), ValueError, r"tokens \* k"),
        (lambda: route(torch.zeros(2, 2).int(), 4, expert_map=torch.arange(4, device="meta")), ValueError, "cpu.*meta"),
        (lambda: topk_route(torch.zeros(2, 4), 5), ValueError, "k: expected a value from 1 to 4, got 5"),
        (lambda: topk_route(torch.zeros(2, 4), 0), ValueError, "k: expected"),
        (lambda: topk_route(torch.zeros(1, 16385), 1), ValueError, "16384"),
        (lambda: topk_route(torch.zeros(2, 4).int(), 1), TypeError, "logits"),
        (lambda: topk_route(torch.zeros(2, 4), 1, score="relu"), ValueError, "score"),
        (lambda: topk_route(torch.zeros(2, 4), 1, bias=torch.zeros(3)), ValueError, "bias: expected size 4"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dim", [0, 1])
def test_either_size_of_the_ids_may_be_unknown_to_the_compiler(device, dim):
    ids = torch.randint(0, 4, (5, 3), device=device)
    torch._dynamo.decorators.mark_unbacked(ids, dim)
    compiled = torch.compile(lambda ids: route(ids, 4).row_indx, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(ids), route(ids, 4).row_indx)
