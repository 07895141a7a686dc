"""Calls that are repeated from a plan."""

import contextlib
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

import safe_ragged  # noqa: E402
from safe_ragged._core import torch_private  # noqa: E402
from safe_ragged.kernels import rows  # noqa: E402
from safe_ragged.kernels.runtime import device, empty, hardware, launch, plans, replayed  # noqa: E402
from tests.support import oracle  # noqa: E402
from tests.support.accuracy import outputs_and_gradients  # noqa: E402
from tests.support.layers import layer_inputs, ours  # noqa: E402
from tests.support.poison import poisoned_memory  # noqa: E402
from tests.support.replays import assert_same_bits, never_replayed  # noqa: E402


def fresh_call(device, n_tokens, dtype=torch.bfloat16, n_inputs=4, **sizes):
    ids = torch.randint(-1, 3, (n_tokens, 2), device=device)
    inputs = layer_inputs(device, dtype, n_tokens, 2, 2, transposed=True, **sizes)[:n_inputs]
    return ours(ids), inputs, torch.randn_like(inputs[0])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("n_tokens", "n_inputs"), [(0, 4), (1, 4), (20, 4), (1, 6), pytest.param(2000, 4, marks=pytest.mark.gpu)]
)
def test_a_replay_gives_the_same_bits_for_other_tensors(kernels, played, n_tokens, n_inputs):
    calls = [fresh_call(kernels.device, n_tokens, n_inputs=n_inputs, hidden=32, inner=64) for _ in range(2)]
    for layer, inputs, grad in calls:
        assert_same_bits(outputs_and_gradients, layer, inputs, grad)
        assert_same_bits(layer, *[tensor.detach() for tensor in inputs])
    assert len(played) == 3


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("recorded", "new"), [(20, [17, 24]), pytest.param(3000, [2049, 2560, 4096], marks=pytest.mark.gpu)]
)
def test_a_new_token_count_is_replayed_at_its_first_call(kernels, played, recorded, new):
    for n_tokens in (recorded, *new):
        layer, inputs, grad = fresh_call(kernels.device, n_tokens, n_inputs=6)
        assert_same_bits(outputs_and_gradients, layer, inputs, grad)
        assert_same_bits(layer, *inputs)
    assert len(played) == 3 * len(new) and len(set(played)) == 3


@pytest.mark.parametrize("n_experts", [8, pytest.param(128, marks=pytest.mark.gpu)])
def test_routing_and_metadata_are_right_for_sizes_in_any_order(kernels, played, n_experts):
    counts = [*range(12), 16, 17, 18, 64, 65, 66] if kernels.log else [*range(70), *range(70, 20000, 397)]
    for n_tokens in random.Random(0).sample(counts, len(counts)):
        _, ids, routing = safe_ragged.topk_route(torch.randn(n_tokens, n_experts, device=kernels.device), 2)
        expected = oracle.routing(ids, n_experts)
        assert oracle.routing_as_lists(routing) == expected
        assert oracle.routing_as_lists(safe_ragged.route(ids, n_experts)) == expected
        metadata = safe_ragged.make_ragged_tensor_metadata(routing.metadata.slice_sizes, 3 * n_tokens)
        assert oracle.as_lists(metadata) == oracle.metadata(expected["slice_sizes"], 3 * n_tokens)
    assert len(played) > 1.5 * len(counts)


def test_a_ragged_matmul_is_replayed_for_other_rows(kernels, played):
    w = torch.randn(2, 32, 32, device=kernels.device).half()
    for n_rows in (20, 27):
        metadata = safe_ragged.make_ragged_tensor_metadata(kernels.tensor([5, n_rows - 7]), n_rows)
        x = torch.randn(n_rows, 32, device=kernels.device).half()
        assert_same_bits(outputs_and_gradients, lambda *a: safe_ragged.ragged_matmul(*a, metadata), (x, w), x)  # noqa: B023
    assert len(played) == 3


def test_another_layout_has_its_own_plan(kernels, played):
    layer, (x, *others), _ = fresh_call(kernels.device, 20)
    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    odd_stride = torch.cat([x, x[:, :1]], 1)[:, :-1]
    for variant in (x, x.T.contiguous().T, unaligned, odd_stride) * 2:
        assert_same_bits(layer, variant, *others)
    assert len(played) == len(set(played)) == 4


def test_arguments_that_shared_an_address_may_part(kernels, played):
    layer, inputs, grad = fresh_call(kernels.device, 5)
    for gradient in (inputs[0], grad):
        assert_same_bits(outputs_and_gradients, layer, inputs, gradient)
    assert len(played) == 2


@triton.jit
def add_one_kernel(Out, X, UNUSED=None):
    tl.store(Out + tl.arange(0, 16), tl.load(X + tl.arange(0, 16)) + 1)


def add_one(x, out=None, *more):
    out = empty(x, x.shape) if out is None else out
    launch(add_one_kernel, (1, 1), out, x, *more)
    return out


def plain_launch(x):
    add_one_kernel[1,](out := add_one(x), out)
    return out


def foreign_descriptor(x):
    """Triton's own class, as Gluon's, holds a tensor that a replay could not change."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return add_one(add_one(x), None, TensorDescriptor.from_tensor(torch.zeros(16, device=x.device), [16]))


@pytest.mark.parametrize(
    "add_two",
    [
        lambda x: add_one(x).add_(1),
        lambda x: torch.add(add_one(x), 1),
        lambda x: add_one(add_one(x, torch.empty(16, device=x.device))),
        lambda x: add_one(add_one(x)).as_strided((16,), (1,), 0),
        lambda x: add_one(add_one(x), torch.empty(16, device=x.device)),
        plain_launch,
        foreign_descriptor,
    ],
)
def test_what_the_recorder_does_not_understand_is_never_replayed(kernels, played, add_two):
    for function, amount, n_played in ((replayed(add_two), 2, 0), (replayed(lambda x: add_one(x, None, 0)), 1, 2)):
        for _ in range(3):
            x = torch.randint(100, (16,), device=kernels.device).float()
            assert torch.equal(function(x), x + amount)
        assert len(played) == n_played


@triton.jit
def add_kernel(Out, X, AMOUNT: tl.constexpr):
    tl.store(Out + tl.arange(0, 16), tl.load(X + tl.arange(0, 16)) + AMOUNT)


def by_name(x, amount):
    launch(add_kernel, (1, 1), out := empty(x, x.shape), x, AMOUNT=amount)
    return out


def by_position(x, amount):
    launch(add_kernel, (1, 1), out := empty(x, x.shape), x, amount)
    return out


def by_comparison(x, amount):
    return by_name(x, 2 if amount == 2.0 else 3)


@pytest.mark.parametrize(("add", "n_played"), [(by_name, 2), (by_position, 0), (by_comparison, 0)])
def test_a_binary_serves_only_the_constexpr_that_it_was_compiled_for(kernels, played, add, n_played):
    function, x = replayed(add), torch.zeros(16, device=kernels.device)
    assert [function(x, amount)[0].item() for amount in (2, 3, 2, 3)] == [2, 3, 2, 3]
    assert len(played) == n_played


def test_a_plan_keeps_no_tensor_alive(kernels, played):
    storages = []
    for _ in range(3):
        layer, inputs, _ = fresh_call(kernels.device, 20)
        storages += [weakref.ref(tensor.untyped_storage()) for tensor in (*inputs, layer(*inputs))]
    del inputs
    gc.collect()
    assert played and not any(storage() for storage in storages)


@pytest.mark.gpu
def test_a_replay_follows_the_tf32_setting(played):
    layer, inputs, _ = fresh_call("cuda", 20, torch.float32)
    results = [layer(*inputs) for _ in range(3)]
    torch.set_float32_matmul_precision("high")
    try:
        assert_same_bits(layer, *inputs)
        assert played and not torch.equal(layer(*inputs), results[0])
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
def test_threads_replay_on_their_own_streams(played):
    calls = [fresh_call("cuda", 600, hidden=256, inner=128)[:2] for _ in range(4)]
    expected = [never_replayed(layer, *inputs) for layer, inputs in calls]
    torch.cuda.synchronize()

    def work(call):
        layer, (x, *others) = call
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(10**8)  # a launch on another stream would still read the zeros
            late.copy_(x)
            return [out.cpu() for out in [layer(late, *others) for _ in range(20)]]

    with ThreadPoolExecutor(4) as pool:
        for got, one in zip(pool.map(work, calls), expected, strict=True):
            torch.testing.assert_close(got, [one.cpu()] * 20, rtol=0, atol=0)
    assert len(played) > 60


@pytest.mark.gpu
@pytest.mark.parametrize("memory", [contextlib.nullcontext, poisoned_memory])
@pytest.mark.parametrize(("n_tokens", "hidden", "inner"), [(100, 4096, 2048), (8192, 1024, 512), (30000, 2048, 64)])
def test_kernels_that_start_early_wait_for_their_inputs(played, memory, n_tokens, hidden, inner):
    """The calls take turns, so stale memory never holds the right values."""
    calls = [fresh_call("cuda", n_tokens, hidden=hidden, inner=inner) for _ in range(2)]
    in_turn = hardware(calls[0][2])._replace(overlap=False)
    with mock.patch.object(device, "_describe", lambda where: in_turn):
        expected = [never_replayed(outputs_and_gradients, *call) for call in calls]
    with memory():
        got = [never_replayed(outputs_and_gradients, *call) for call in calls * 3]
        got += [outputs_and_gradients(*call) for call in calls * 3]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got += [outputs_and_gradients(*call) for call in calls * 2]
    for _ in range(10):
        graph.replay()
        torch.testing.assert_close(got, expected * 8, rtol=0, atol=0)


def test_a_large_call_frees_rows_after_their_last_use(kernels, played, monkeypatch):
    @replayed
    def function(x, index):
        for _ in range(3):
            x = rows.spread(x, index, None)
        return x

    allocate, alive, most = torch_private.empty_on_current_device, weakref.WeakSet(), []

    def watched(*layout):
        tensor = allocate(*layout)
        alive.add(tensor.untyped_storage())
        most.append(len(alive))
        return tensor

    monkeypatch.setattr(torch_private, "empty_on_current_device", watched)
    monkeypatch.setattr(plans, "_MOST_SHARED_BYTES", 0)  # a small call frees nothing before its end
    x = torch.randn(8, 32, device=kernels.device)
    for _ in range(2):
        moved = function(x, kernels.tensor([*range(8)]))
        assert torch.equal(moved, x)
    assert most == [1, 2, 2] and len(alive) == 1


@pytest.mark.parametrize("kind", [torch.nn.Parameter, type("Tagged", (torch.Tensor,), {})])
def test_saved_tensors_may_come_back_as_a_subclass(kernels, played, kind):
    call = fresh_call(kernels.device, 5)
    expected = never_replayed(outputs_and_gradients, *call)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: torch.Tensor._make_subclass(kind, t)):
        for _ in range(3):
            assert all(map(torch.equal, outputs_and_gradients(*call), expected))


@pytest.mark.gpu
@pytest.mark.parametrize("n_tokens", [20, 100])
def test_a_replay_can_be_the_first_work_of_a_thread(played, n_tokens):
    *earlier, (layer, inputs, _) = (fresh_call("cuda", n_tokens) for _ in range(4))
    for other_layer, other_inputs, _ in earlier:
        other_layer(*other_inputs)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(layer, *inputs).result(), never_replayed(layer, *inputs))
    assert len(played) == 3


@pytest.mark.gpu
def test_a_profiler_hears_of_every_launch(played):
    layer, inputs, _ = fresh_call("cuda", 20)
    (*_, expected), heard = [layer(*inputs) for _ in range(3)], []
    hooks = triton.knobs.runtime.launch_enter_hook
    hooks.add(heard.append)
    try:
        assert torch.equal(layer(*inputs), expected)
    finally:
        hooks.remove(heard.append)
    assert len(heard) == 3 and len(played) == 2
