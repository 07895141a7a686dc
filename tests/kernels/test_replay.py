"""Prepared launches, and operators that are repeated from a record."""

import contextlib
import functools
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

triton = pytest.importorskip("triton")

from triton.backends.nvidia import driver  # noqa: E402

import safe_ragged  # noqa: E402
from safe_ragged import fused  # noqa: E402
from safe_ragged.formats import Slices  # noqa: E402
from safe_ragged.kernels.gemm import tiles  # noqa: E402
from safe_ragged.kernels.runtime import launch, prepared, records  # noqa: E402
from tests.conftest import poisoned_memory  # noqa: E402
from tests.experts.test_moe import layer_inputs, ours  # noqa: E402
from tests.support.accuracy import outputs_and_gradients  # noqa: E402
from tests.support.ahead_of_time import compile_only  # noqa: E402
from tests.support.direct import direct_launches  # noqa: E402


@pytest.fixture
def played(kernels, monkeypatch):
    """Start without records, and list those that are played."""
    played, play = [], records.Record.play
    monkeypatch.setattr(records, "_records", {})
    monkeypatch.setattr(records.Record, "play", lambda self, inputs: played.append(self) or play(self, inputs))
    if kernels.log:  # Hopper's tiles, which have descriptors
        monkeypatch.setattr(tiles, "hardware", lambda device: launch.Hardware("sm90", 4, False))
    with direct_launches() if kernels.log else contextlib.nullcontext():
        yield played


def never_replayed(function, *arguments):
    with mock.patch.object(safe_ragged.kernels, "replay", lambda function, arguments: function(*arguments)):
        return function(*arguments)


def fresh_call(device, n_tokens, dtype=torch.bfloat16, n_inputs=4, **sizes):
    ids = torch.randint(-1, 3, (n_tokens, 2), device=device)
    inputs = layer_inputs(device, dtype, n_tokens, 2, 2, transposed=True, **sizes)[:n_inputs]
    return ours(ids), inputs, torch.randn_like(inputs[0])


def assert_same_bits(function, *arguments):
    torch.testing.assert_close(function(*arguments), never_replayed(function, *arguments), rtol=0, atol=0)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("n_tokens", "n_inputs"), [(0, 4), (1, 4), (20, 4), (1, 6), pytest.param(2000, 4, marks=pytest.mark.gpu)]
)
def test_a_replay_gives_the_same_bits_for_other_tensors(kernels, played, n_tokens, n_inputs):
    calls = [fresh_call(kernels.device, n_tokens, n_inputs=n_inputs, hidden=32, inner=64) for _ in range(3)]
    for layer, inputs, grad in calls:
        assert_same_bits(outputs_and_gradients, layer, inputs, grad)
        assert_same_bits(layer, *[tensor.detach() for tensor in inputs])
    assert len(played) == (3 if n_inputs == 4 else 2)  # with `b_down`, the backward pass also computes in PyTorch


def test_another_layout_has_its_own_record(kernels, played):
    layer, (x, *others), _ = fresh_call(kernels.device, 20)
    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for variant in (x, x.T.contiguous().T, unaligned):
        for _ in range(3):
            assert_same_bits(layer, variant, *others)
    assert len({id(record) for record in played}) == 3


def test_a_call_whose_arguments_share_an_address_is_not_recorded(kernels, played):
    layer, inputs, grad = fresh_call(kernels.device, 20)
    for gradient in (inputs[0], inputs[0], grad, grad, inputs[0]):
        assert_same_bits(outputs_and_gradients, layer, inputs, gradient)
    assert len(played) == 3 + 2


@pytest.mark.parametrize(
    "finish",
    [lambda rows: rows.add_(1), lambda rows: rows.T.contiguous(), lambda rows: rows[1:], lambda rows: rows.float()],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_call_that_does_more_than_launch_is_not_replayed(kernels, played, finish, mode):
    def function(x, gather):
        return [finish(safe_ragged.kernels.spread(x, gather))]

    with mode():
        for _ in range(3):
            x, gather = torch.randn(4, 8, device=kernels.device).half(), kernels.tensor([2, 0])
            assert torch.equal(records.replay(function, (x, gather))[0], finish(x[gather]))
    assert not played


def test_a_record_keeps_no_tensor_alive(kernels, played):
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
def test_kernels_side_by_side_give_the_bits_of_one_after_the_other(played, memory, n_tokens, hidden, inner):
    """Either of the two may finish first. The calls take turns, so stale memory never holds the right values."""
    calls = [fresh_call("cuda", n_tokens, hidden=hidden, inner=inner) for _ in range(2)]
    with mock.patch.object(safe_ragged.kernels, "side_by_side", lambda matmul, mover: (matmul(), mover())):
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


@pytest.mark.parametrize("name", ["spread_tokens", "combine"])
def test_a_mover_never_writes_where_its_neighbour_reads(kernels, played, name):
    """The matmul is the last to read its rows, so they would be free for the mover if that came after it."""
    backend = safe_ragged.kernels

    def function(x, w, ids):
        slices, _, _, row_indx = fused._sort(backend, ids, 2, None)
        mover = functools.partial(getattr(backend, name), x, row_indx)
        held = [mover()]
        product, rows = backend.side_by_side(lambda: backend.matmul(held.pop(), w, slices), mover)
        return product, backend.combine(rows, row_indx)

    x, _, w, _ = fresh_call(kernels.device, 8)[1]
    for _ in range(3):
        assert torch.equal(records.replay(function, (x, w, kernels.tensor([[0]] * 8)))[1], x)
    _, first, _, mover, _ = (addresses for _, addresses in played[0].launches)
    assert first[0] != mover[0]


def test_large_calls_trade_no_memory_for_speed(kernels, played, monkeypatch):
    call = fresh_call(kernels.device, 5)
    expected = never_replayed(outputs_and_gradients, *call)
    monkeypatch.setattr(records, "_MOST_SCRATCH", 0)
    monkeypatch.setattr(fused, "_MOST_BYTES_FOR_OVERLAP", 0)
    with mock.patch.object(safe_ragged.kernels, "side_by_side", wraps=safe_ragged.kernels.side_by_side) as pairs:
        torch.testing.assert_close([outputs_and_gradients(*call) for _ in range(3)], [expected] * 3, rtol=0, atol=0)
    assert not played and pairs.call_count == 3  # the first pair of each pass, which adds no memory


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
    assert len(played) == 2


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
    assert len(heard) == len(played[0].launches)


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 5), st.integers(0, 3)), max_size=8))
def test_buffers_that_live_together_never_overlap(lives):
    buffers = [records.Buffer(size, first, first + length) for size, first, length in lives]
    offsets, size = records.pack(buffers)
    assert all(offsets[buffer] % 512 == 0 and offsets[buffer] + buffer.size <= size for buffer in buffers)
    for a, b in itertools.combinations(buffers, 2):
        if a.first <= b.last and b.first <= a.last:
            assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]


def test_buffers_that_follow_each_other_share_memory():
    assert records.pack([records.Buffer(1024, 0, 1), records.Buffer(512, 1, 2), records.Buffer(1024, 2, 3)])[1] == 1536


def as_addresses(value):
    if isinstance(value, (list, tuple)):
        return [as_addresses(part) for part in value]
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("tma", [0, 2])
@pytest.mark.parametrize("known", [True, False])
def test_a_prepared_launch_gives_the_driver_what_triton_gives_it(known, tma, monkeypatch):
    """With Triton's own Python launcher, over a stand-in for its C module."""
    x, w = torch.zeros(256, 64).half(), torch.zeros(1, 64, 128).half()
    slices = Slices(*[torch.zeros(shape, dtype=torch.int32) for shape in (1, 2, (4, 16))])
    with (
        compile_only("sm_90") as compiled,
        mock.patch.object(launch, "_compile_and_run", wraps=launch._compile_and_run) as run,
    ):
        safe_ragged.kernels.matmul(x, w, slices, tiles=tiles.Tiles(64, 64, 64, 4, 2, tma=tma))
        kernel, grid, arguments, constants = run.call_args.args

    def encode(*fields):
        return f"map of {fields}"

    module = mock.Mock()
    module.fill_tma_descriptor = module.fill_tma_descriptor_tiled = encode
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=module))
    monkeypatch.setattr(prepared, "_KNOWN_WRAPPERS", known and prepared._KNOWN_WRAPPERS)
    for name in ("compile_module_from_src", "library_dirs", "annotate_arguments", "make_kernel_signature"):
        monkeypatch.setattr(driver, name, lambda *arguments, **options: module, raising=False)
    launcher = driver.CudaLauncher(compiled[0].src, compiled[0].metadata)
    binary = SimpleNamespace(run=launcher, function=7, packed_metadata=8, metadata=compiled[0].metadata)
    found = launch.Compiled(binary, [constants[name] for name in kernel.arg_names[len(arguments) :]])
    ready = prepared.Prepared(found, grid, arguments)

    moved, addresses = [], []
    for argument in arguments:
        if isinstance(tensor := getattr(argument, "base", argument), torch.Tensor):
            addresses.append((other := tensor.clone()).data_ptr())
            argument = other if tensor is argument else prepared.descriptor_of(vars(argument), other)
        moved.append(argument)
    launcher(*grid, 1, 9, *found.handles, *moved, *found.constexprs)
    ready.launcher(*ready.fill(9, addresses))
    theirs, mine = (as_addresses(call.args) for call in module.launch.call_args_list)
    assert mine == theirs and str(mine).count("map of") == (3 if tma else 0)
    assert ready.compiled is found
    assert (ready.launcher is not launcher) == prepared._KNOWN_WRAPPERS
