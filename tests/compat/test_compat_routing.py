"""The routing functions after `patch()`: against their definition, and on a GPU against upstream's kernels."""

import pytest
import torch

from safe_ragged import compat
from safe_ragged._core.layouts import BLOCK_SIZES
from safe_ragged.compat import installation
from safe_ragged.compat.upstream import found
from tests.support import oracle

pytest.importorskip("triton_kernels")

import triton_kernels as tk

from tests.support.upstream_block import HAS_OGS, HAS_ROUTING

needs_routing = pytest.mark.skipif(not HAS_ROUTING, reason="needs upstream 3.5")
needs_sparse_matrix = pytest.mark.skipif(HAS_ROUTING, reason="needs upstream from 3.6 on")
TOKENS, EXPERTS = 33, 40


@pytest.fixture(autouse=True)
def _patched():
    compat.patch()
    yield
    compat.unpatch()


def compiled(function, backend="aot_eager"):
    return torch.compile(lambda *a, **options: function(*a, **options), fullgraph=True, dynamic=True, backend=backend)


def given_ids(device, k=4):
    return torch.rand(TOKENS, EXPERTS, device=device).argsort(1)[:, :k].contiguous()


OPTIONS = {
    "default": lambda device: {},
    "sm_first": lambda device: {"sm_first": True},
    "expt_indx": lambda device: {"expt_indx": given_ids(device)},
    "n_rows_int": lambda device: {"n_rows": 20},
    "n_rows_tensor": lambda device: {"n_rows": torch.tensor([20], dtype=torch.int32, device=device), "sm_first": True},
    "simulated_ep": lambda device: {"simulated_ep": 2, "expt_indx": given_ids(device)},
}


def expt_data_lists(data):
    assert type(data) is tk.routing.ExptData
    assert tuple(data.token_offs_pad) == tuple(data.block_pid_map) == BLOCK_SIZES
    blocks = [[row.tolist() for row in rows.values()] for rows in (data.token_offs_pad, data.block_pid_map)]
    return [data.hist.tolist(), data.token_offs_raw.tolist(), *blocks]


def check_routed(routed, ids, weights, n_experts):
    """Compare upstream's three objects with the sort of `ids`, and return the gates of the rows in use."""
    data, gather, scatter = routed
    expected = oracle.routing(ids, n_experts)
    slots, rows = expected["scatter_indx"], [row for rows in expected["row_indx"] for row in rows]
    assert [type(part) for part in routed] == [tk.routing.RoutingData, tk.routing.GatherIndx, tk.routing.ScatterIndx]
    assert (data.n_expts_tot, data.n_expts_act) == (n_experts, ids.shape[1])
    assert (gather.src_indx.dtype, gather.dst_indx.dtype) == (torch.int32, torch.int32)
    assert (gather.src_indx.tolist(), gather.dst_indx.tolist()) == (slots, rows)
    assert (scatter.src_indx.tolist(), scatter.dst_indx.tolist()) == (rows, slots)
    assert data.expt_hist.tolist() == expected["slice_sizes"]
    assert expt_data_lists(data.expt_data) == list(oracle.metadata(expected["slice_sizes"], ids.numel()).values())
    gates = weights.flatten()[[slot for slot in slots if slot >= 0]]
    torch.testing.assert_close(data.gate_scal[: len(gates)], gates)
    return data.gate_scal[: len(gates)], gates


def check_routing(function, logits, k, gradient=True, **options):
    logits, n_experts = logits.requires_grad_(gradient), logits.shape[1] // options.get("simulated_ep", 1)
    scores = logits.softmax(1) if options.get("sm_first") else logits
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :k].sort(1).values
    ids, n_rows = options.get("expt_indx", best), int(options.get("n_rows", len(logits)))
    weights = scores.gather(1, ids)
    weights = weights if options.get("sm_first") else weights.float().softmax(1).to(logits.dtype)
    ids = torch.cat([ids[:n_rows], torch.full_like(ids[n_rows:], -1)])
    order = (ids >= n_experts).argsort(dim=1, stable=True)
    ids, weights = torch.where(ids < n_experts, ids, -1).gather(1, order), weights.gather(1, order)

    actual, expected = check_routed(function(logits, k, **options), ids, weights, n_experts)
    if gradient:
        grad = torch.randn_like(expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(gates, logits, grad)[0][:n_rows] for gates in (actual, expected))
        )


@needs_routing
@pytest.mark.parametrize("option", OPTIONS)
def test_routing_on_the_cpu_and_compiled(option):
    for function in (tk.routing.routing, compiled(tk.routing.routing)):
        check_routing(function, torch.randn(TOKENS, EXPERTS), 4, **OPTIONS[option]("cpu"))


@needs_routing
@pytest.mark.gpu
@pytest.mark.parametrize("option", [pytest.param("default", marks=pytest.mark.sanitize), *list(OPTIONS)[1:]])
def test_upstreams_routing_and_ours_meet_the_same_definition(option):
    logits, options = torch.randn(TOKENS, EXPERTS, device="cuda"), OPTIONS[option]("cuda")
    check_routing(compiled(tk.routing.routing, "inductor"), logits.clone(), 4, **options)
    compat.unpatch()
    # Upstream has no backward pass for these two.
    check_routing(tk.routing.routing, logits, 4, gradient=option not in ("simulated_ep", "n_rows_int"), **options)


@needs_routing
@pytest.mark.parametrize("k", [1, 6, 33])
def test_routing_takes_any_k_and_breaks_ties_by_id(k, device):
    check_routing(tk.routing.routing, torch.randint(9, (TOKENS, EXPERTS), device=device).bfloat16(), k, gradient=False)


@needs_routing
def test_routing_without_tokens(device):
    check_routing(tk.routing.routing, torch.empty(0, EXPERTS, device=device), 4, gradient=False)


@needs_routing
def test_rows_without_a_slot_have_no_gate():
    logits = torch.cat([torch.randn(3, 8), torch.full((2, 8), torch.nan)])
    assert tk.routing.routing(logits, 2, n_rows=3)[0].gate_scal[6:].tolist() == [0] * 4


@needs_routing
def test_compute_expt_data(device):
    hist = torch.tensor([3, 0, 17, 5], dtype=torch.int32, device=device)
    for function in (tk.routing.compute_expt_data, compiled(tk.routing.compute_expt_data)):
        assert expt_data_lists(function(hist, 4, 30)) == list(oracle.metadata(hist.tolist(), 30).values())
    assert tk.routing.compute_expt_data(None, 4, 30) == tk.routing.ExptData(None, None, None, None)


@needs_routing
def test_upstream_gets_no_histogram_for_which_it_would_write_out_of_bounds(monkeypatch):
    monkeypatch.setattr(installation, "is_on_current_gpu", lambda tensor: True)
    monkeypatch.setitem(found.functions, "compute_expt_data", lambda hist, *counts: hist.tolist())
    assert tk.routing.compute_expt_data(torch.tensor([3, -1, 17, 5], dtype=torch.int32), 4, 10) == [3, 0, 7, 0]


@needs_routing
@pytest.mark.parametrize("name", ["sort_tokens", "prune_routing"])
def test_kernels_that_write_to_padding_stay_out_of_graphs(name):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="may write out of bounds"):
        compiled(getattr(tk.routing, name))(torch.ones(2, 2))


def bits_of(ids, n_experts=EXPERTS):
    """The words of a bit matrix, as lists."""
    rows = [sum(1 << expert for expert in row if expert >= 0) for row in ids.tolist()]
    return [[row >> shift & 0xFFFFFFFF for shift in range(0, n_experts, 32)] for row in rows]


def from_ids(words, weights, ids):
    """What vLLM does with the local ids of expert parallelism."""
    shape = {"shape": [len(ids), 64], "shape_max": [len(ids), None]}
    if HAS_ROUTING:
        bits = tk.tensor.Bitmatrix(words, **shape, scratchpad=None)
        return tk.routing.routing_from_bitmatrix(bits, weights, ids, EXPERTS, ids.shape[1])
    wrap = tk.tensor.Bitmatrix if HAS_OGS else tk.tensor.wrap_torch_tensor
    bits = wrap(words, dtype=tk.topk.BIT, **shape)
    return tk.tensor.SparseMatrix(indx=ids, vals=weights, mask=bits).mask_metadata


def check_order(order, ids, n_experts):
    expected = oracle.routing(ids, n_experts)
    assert order.col_sum.tolist() == expected["slice_sizes"]
    assert order.col_sorted_indx.tolist() == expected["scatter_indx"]
    assert order.row_sorted_indx.view(ids.shape).tolist() == expected["row_indx"]


@pytest.mark.parametrize("k", [4, 6])
def test_slots_are_sorted_from_given_ids(k, device):
    ids = given_ids(device, k).short()
    ids[torch.rand(ids.shape, device=device) < 0.3] = -1
    weights, words = torch.rand(TOKENS, k, device=device), torch.tensor(bits_of(ids), dtype=torch.uint32, device=device)
    for function in (from_ids, compiled(from_ids)):
        if HAS_ROUTING:
            check_routed(function(words, weights, ids), ids, weights, EXPERTS)
        else:
            check_order(function(words, weights, ids), ids, 64)


@needs_sparse_matrix
def test_a_sparse_matrix_compiles_after_another_library_has_replaced_its_kernel(monkeypatch):
    monkeypatch.setattr(tk.tensor, "make_bitmatrix_metadata", None)
    ids = given_ids("cpu")
    check_order(compiled(from_ids)(torch.tensor(bits_of(ids), dtype=torch.uint32), ids.float(), ids), ids, 64)
    monkeypatch.undo()


def parts_of(chosen):
    return chosen if HAS_ROUTING else (chosen.vals, chosen.indx, chosen.mask)


def test_topk_has_the_releases_order_and_mask(device):
    logits = torch.randn(TOKENS, EXPERTS, device=device)
    ids = logits.topk(4).indices.sort(1).values if HAS_OGS else logits.topk(4).indices
    for function in (tk.topk.topk, compiled(tk.topk.topk, "aot_eager" if device == "cpu" else "inductor")):
        chosen = function(logits, 4)
        weights, indx, mask = parts_of(chosen)
        torch.testing.assert_close((weights, indx), (logits.gather(1, ids).softmax(1), ids.short()))
        assert (mask.data.tolist(), mask.data.stride()) == (bits_of(ids), (1, 64))
        assert list(mask.shape) == list(mask.shape_max) == [TOKENS, 64 if HAS_ROUTING else EXPERTS]
        if not HAS_ROUTING:
            check_order(chosen.mask_metadata, ids, EXPERTS)


@needs_routing
def test_the_result_of_topk_can_be_routed(device):
    def in_two_steps(logits, k, n_rows):
        weights, ids, bits = tk.topk.topk(logits, k, n_rows=n_rows)
        return tk.routing.routing_from_bitmatrix(bits, weights, ids, EXPERTS, k)

    n_rows = torch.tensor([20], dtype=torch.int32, device=device)
    for function in (in_two_steps, compiled(in_two_steps)):
        check_routing(function, torch.randn(TOKENS, EXPERTS, device=device), 4, n_rows=n_rows)


@needs_routing
@pytest.mark.parametrize(("k", "by_upstream"), [(4, True), (6, False)])
def test_eager_calls_go_to_upstream_where_it_can_serve(k, by_upstream, monkeypatch):
    monkeypatch.setattr(installation, "is_on_current_gpu", lambda tensor: True)
    for name in ("routing", "routing_from_bitmatrix", "compute_expt_data"):
        monkeypatch.setitem(found.functions, name, lambda *args: "theirs")
    ids = given_ids("cpu", k)
    assert (tk.routing.routing(torch.randn(TOKENS, EXPERTS), k) == "theirs") == by_upstream
    assert (from_ids(torch.tensor(bits_of(ids), dtype=torch.uint32), ids.float(), ids) == "theirs") == by_upstream
    assert tk.routing.compute_expt_data(torch.ones(4, dtype=torch.int32), 4, 4) == "theirs"
    monkeypatch.undo()


LOGITS, IDS = torch.zeros(3, 8), torch.zeros(3, 2, dtype=torch.int32)
BAD_CALLS = {
    "logits: expected shape": lambda: tk.routing.routing(LOGITS[0], 2),
    "n_expts_act: expected a value from 1 to 8": lambda: tk.routing.routing(LOGITS, 9),
    "expt_indx: expected size 4": lambda: tk.routing.routing(LOGITS, 4, expt_indx=IDS),
    "simulated_ep: expected a divisor": lambda: tk.routing.routing(LOGITS, 2, simulated_ep=3),
    "return_bitmatrix: expected True": lambda: tk.topk.topk(LOGITS, 2, return_bitmatrix=False),
    "expt_hist: expected torch.int32": lambda: tk.routing.compute_expt_data(LOGITS[0], 8, 8),
    "n_expts_tot: expected a value from 0 to 2": lambda: tk.routing.compute_expt_data(IDS[0], 3, 8),
    "expt_indx: expected size 8": lambda: tk.routing.routing_from_bitmatrix(None, LOGITS, IDS, 8, 2),
}


@needs_routing
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()
