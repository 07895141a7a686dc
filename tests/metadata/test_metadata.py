"""The values of make and remap."""

import dataclasses
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import safe_ragged
from safe_ragged import RaggedTensorMetadata, make_ragged_tensor_metadata, remap_ragged_tensor_metadata
from safe_ragged._core.layouts import metadata_layout
from safe_ragged._ops.backend import backend_for
from tests.support import oracle

B = [3, 0, 17, 5]
SLICE_COUNTS = [1, 7, 33, 911, 1025]


def random_sizes(n, most=200):
    generator = random.Random(n)
    return [generator.choice([0, generator.randint(0, most), generator.randint(0, most)]) for _ in range(n)]


def first_rows(metadata):
    tensors = metadata.slice_sizes, metadata.slice_offs, metadata.block_offs(16), metadata.block_schedule(16)
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint8, torch.int16, torch.uint32])
@pytest.mark.parametrize("step", [1, 2])
def test_worked_example_in_any_dtype_and_stride(target, dtype, step):
    sizes = target.tensor(B if step == 1 else [3, 9, 0, 9, 17, 9, 5, 9], dtype)[::step]
    metadata = make_ragged_tensor_metadata(sizes, 25)
    assert first_rows(metadata) == [B, [0, 3, 3, 20, 25], [0, 1, 1, 3, 4], [0, 2, 65538, 3, -1]]
    assert all(getattr(metadata, name).dtype == torch.int32 for name in oracle.FIELDS)
    if target.log:
        assert target.log.launches == ["make_kernel"]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("sizes", "rows", "safe"),
    [
        ([0, 0, 0, 0], 0, [0, 0, 0, 0]),
        ([], 0, []),
        ([], 40, []),
        ([40, 40], 16, [16, 0]),
        ([4000000, 16], 64, [64, 0]),
        ([5, 5], 0, [0, 0]),
        ([-1600, 5], 10, [0, 5]),
        ([2**31 - 1] * 5, 100, [100, 0, 0, 0, 0]),
        ([2**32 + 1, 2**62, -(2**63)], 50, [50, 0, 0]),
        ([7, 30, 30, 30], 45, [7, 30, 8, 0]),
    ],
)
def test_empty_and_bad_sizes_are_made_safe(target, sizes, rows, safe):
    metadata = make_ragged_tensor_metadata(target.tensor(sizes, torch.int64), rows)
    assert metadata.slice_sizes.tolist() == safe
    assert oracle.as_lists(metadata) == oracle.metadata(sizes, rows)


@pytest.mark.parametrize("n", [511, 512, 513])
def test_sizes_of_one(target, n):
    metadata = make_ragged_tensor_metadata(target.tensor([1] * n), n)
    assert metadata.slice_offs.tolist() == list(range(n + 1))
    assert metadata.block_schedule(16).tolist() == list(range(n))


@pytest.mark.sanitize
@pytest.mark.parametrize("n", SLICE_COUNTS)
def test_equals_the_oracle(target, n):
    sizes = random_sizes(n)
    rows = sum(sizes) + n % 3 * 50
    assert oracle.as_lists(make_ragged_tensor_metadata(target.tensor(sizes), rows)) == oracle.metadata(sizes, rows)


@pytest.mark.sanitize
def test_long_slices_are_shared_out_and_cut_in_a_later_chunk(target):
    for sizes, rows in (([70000, 3, 41000], 120000), ([1] * 1100 + [5000] * 3, 7000)):
        assert oracle.as_lists(make_ragged_tensor_metadata(target.tensor(sizes), rows)) == oracle.metadata(sizes, rows)


@pytest.mark.parametrize("n", SLICE_COUNTS)
def test_equals_upstreams_reference(device, upstream, n):
    sizes = torch.tensor(random_sizes(n), dtype=torch.int32, device=device)
    rows = int(sizes.sum()) + 1
    expected = upstream.tensor.make_ragged_tensor_metadata_torch(sizes, rows)
    assert oracle.as_lists(make_ragged_tensor_metadata(sizes, rows)) == oracle.as_lists(expected)


@pytest.mark.parametrize("n", SLICE_COUNTS)
def test_equals_upstreams_kernels(kernels, upstream, n):
    sizes = kernels.tensor(random_sizes(n))
    rows = int(sizes.sum()) + 1
    ours = make_ragged_tensor_metadata(sizes, rows)
    theirs = upstream.tensor.make_ragged_tensor_metadata(sizes, rows)
    assert oracle.as_lists(ours) == oracle.as_lists(theirs)
    if n <= 33 or kernels.log is None:  # upstream's remap is right for increasing maps without gaps
        slice_map = kernels.tensor([i // 2 if i % 2 == 0 else -1 for i in range(n)])
        expected = upstream.tensor.remap_ragged_tensor_metadata(theirs, slice_map)
        assert oracle.as_lists(remap_ragged_tensor_metadata(theirs, slice_map)) == oracle.as_lists(expected)


@settings(max_examples=40)
@given(data=st.data(), sizes=st.lists(st.integers(-40, 300), max_size=12), rows=st.integers(0, 1500))
def test_make_and_two_remaps_on_any_input(target, data, sizes, rows):
    metadata, expected = make_ragged_tensor_metadata(target.tensor(sizes), rows), oracle.metadata(sizes, rows)
    assert oracle.as_lists(metadata) == expected
    n = len(sizes)
    for _ in range(2):
        maps = st.lists(st.integers(-2, n), min_size=n, max_size=n) | st.permutations(range(n))
        slice_map = list(data.draw(maps))
        metadata = remap_ragged_tensor_metadata(metadata, target.tensor(slice_map))
        expected = oracle.remap(expected, slice_map)
        assert oracle.as_lists(metadata) == expected


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("slice_map", "expected"),
    [
        ([0, -1, 1, -1], [[3, 17, -1, -1], [0, 3, -1, -1, -1], [0, 1, 3, -1, -1], [0, 1, 65537, -1, -1]]),
        ([1, -1, 0, -1], [[17, 3, -1, -1], [3, 0, -1, -1, -1], [1, 0, 3, -1, -1], [1, 0, 65536, -1, -1]]),
        ([2**32, 4, -7, -1], [[-1] * 4, [-1] * 5, [0, -1, -1, -1, -1], [-1] * 5]),
    ],
)
def test_remap_examples(target, slice_map, expected):
    metadata = make_ragged_tensor_metadata(target.tensor(B), 25)
    strided = target.tensor(slice_map, torch.int64).repeat_interleave(3)[::3]
    assert first_rows(remap_ragged_tensor_metadata(metadata, strided)) == expected


@pytest.mark.sanitize
@pytest.mark.parametrize("n", [64, 130, 2049])
def test_remap_of_many_slices_with_repeats(target, n):
    sizes, generator = random_sizes(n), random.Random(0)
    slice_map = [generator.randint(-n // 4, n) for _ in range(n)]
    source = oracle.metadata(sizes, sum(sizes))
    metadata = RaggedTensorMetadata(*[target.tensor(source[name]) for name in oracle.FIELDS])
    assert oracle.as_lists(remap_ragged_tensor_metadata(metadata, target.tensor(slice_map))) == oracle.remap(
        source, slice_map
    )


@pytest.mark.parametrize(("sizes", "rows"), [(B, 25), (B, 900), ([], 0), ([9] * 7, 70)])
def test_padding_is_written_and_rows_are_aligned(target, sizes, rows):
    sizes = target.tensor(sizes)
    made = make_ragged_tensor_metadata(sizes, rows)
    backend, width = backend_for(sizes), made.block_schedule_data.shape[1]
    fields = made.slice_sizes, made.slice_offs, made.block_offs_data
    for base in (
        backend.make_metadata(sizes, rows),
        backend.remap_metadata(*fields, torch.arange(len(sizes), device=target.device), width),
    ):
        for view in metadata_layout(len(sizes), width).views(base):
            assert view.storage_offset() % 4 == 0 and (view.dim() == 1 or view.stride(0) % 4 == 0)
            view.fill_(-1)
        assert (base == -1).all()


def test_at_the_limits(device):
    n, rows = 65535, 100_000_000
    sizes = torch.full((n,), rows // n, device=device)
    metadata = make_ragged_tensor_metadata(sizes, rows)
    per_slice = -(-(rows // n) // 16)
    expected = (torch.arange(per_slice, device=device) << 16) + torch.arange(n, device=device)[:, None]
    assert torch.equal(metadata.slice_offs, torch.arange(n + 1, device=device) * (rows // n))
    assert torch.equal(metadata.block_schedule(16)[: n * per_slice], expected.flatten())
    assert (metadata.block_schedule(16)[n * per_slice :] == -1).all()
    flipped = remap_ragged_tensor_metadata(metadata, torch.arange(n - 1, -1, -1, device=device))
    assert torch.equal(flipped.block_schedule(16)[: n * per_slice], expected.flip(0).flatten())


@pytest.mark.gpu
def test_one_overlong_slice_is_the_same_on_both_paths():
    sizes = torch.tensor([5, 99_000_000, 2**31 - 1, 7])
    on_cpu, on_gpu = (make_ragged_tensor_metadata(s, 100_000_000) for s in (sizes, sizes.cuda()))
    assert all(torch.equal(getattr(on_cpu, name), getattr(on_gpu, name).cpu()) for name in oracle.FIELDS)


@pytest.mark.parametrize(
    ("sizes", "rows", "error", "message"),
    [
        ([1, 2], 3, TypeError, "slice_sizes: expected a torch.Tensor, got list"),
        (torch.ones(2), 3, TypeError, "slice_sizes: expected an integer dtype, got torch.float32"),
        (torch.ones(2, dtype=torch.bool), 3, TypeError, "got torch.bool"),
        (torch.ones(2, 2).int(), 3, ValueError, r"slice_sizes: expected shape \[slices\], got \[2, 2\]"),
        (torch.ones(65536).int(), 3, ValueError, "slice_sizes.*65535, got 65536"),
        (torch.ones(2).int(), -1, ValueError, "n_total_rows.*got -1"),
        (torch.ones(2).int(), 2**31, ValueError, "n_total_rows.*got 2147483648"),
        (torch.ones(2).int(), 3.0, TypeError, "n_total_rows: expected an int, got float"),
        (torch.ones(2).int(), torch.tensor(3), TypeError, "n_total_rows: expected an int, got Tensor"),
    ],
)
def test_what_the_host_can_see_is_an_error(sizes, rows, error, message):
    with pytest.raises(error, match=message):
        make_ragged_tensor_metadata(sizes, rows)


def test_remap_checks_its_arguments():
    metadata = make_ragged_tensor_metadata(torch.tensor(B), 25)
    with pytest.raises(ValueError, match="slice_map: expected size 4"):
        remap_ragged_tensor_metadata(metadata, torch.arange(3))
    with pytest.raises(ValueError, match=r"slice_map: expected a tensor on cpu.*meta"):
        remap_ragged_tensor_metadata(metadata, torch.arange(4, device="meta"))
    with pytest.raises(TypeError, match="src_ragged_tensor_metadata: expected a RaggedTensorMetadata"):
        remap_ragged_tensor_metadata(None, torch.arange(4))
    with pytest.raises(ValueError, match="slice_offs: expected size 5"):
        remap_ragged_tensor_metadata(dataclasses.replace(metadata, slice_offs=metadata.slice_sizes), torch.arange(4))


def test_check_turns_bad_values_into_errors(device):
    for sizes, rows, message in (([40, 40], 16, "sum"), ([-1, 5], 10, "negative"), ([524289], 600000, "524288")):
        with pytest.raises(ValueError, match=message):
            make_ragged_tensor_metadata(torch.tensor(sizes, device=device), rows, check=True)
    metadata = make_ragged_tensor_metadata(torch.tensor(B, device=device), 25, check=True)
    for slice_map, message in (([0, 0, 1, -1], "repeated"), ([0, 4, 1, 2], "below"), ([-2, 0, 1, 2], "below")):
        with pytest.raises(ValueError, match=message):
            remap_ragged_tensor_metadata(metadata, torch.tensor(slice_map, device=device), check=True)
    remapped = remap_ragged_tensor_metadata(metadata, torch.tensor([1, -1, 0, -1], device=device), check=True)
    assert remapped.slice_sizes.tolist() == [17, 3, -1, -1]


def test_the_class_is_a_drop_in_for_upstreams(kernels, upstream):
    theirs = upstream.tensor.RaggedTensorMetadata
    assert [f.name for f in dataclasses.fields(RaggedTensorMetadata)] == [f.name for f in dataclasses.fields(theirs)]
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(RaggedTensorMetadata))
    assert RaggedTensorMetadata.block_sizes() == theirs.block_sizes()
    assert RaggedTensorMetadata.block_sizes_log2() == theirs.block_sizes_log2()
    for n in (1, 2, 9, 40):
        for rows in range(0, 300, 7):
            assert RaggedTensorMetadata.n_blocks(n, rows, 32) == theirs.n_blocks(n, rows, 32)
            assert RaggedTensorMetadata.max_n_blocks(n, rows) == theirs.max_n_blocks(n, rows)
    metadata = dataclasses.replace(make_ragged_tensor_metadata(kernels.tensor(B), 25), expected_slice_size=8)
    expected = upstream.tensor_details.ragged_tensor.ragged_metadata_fields(metadata, 32)
    torch.testing.assert_close(safe_ragged.ragged_metadata_fields(metadata, 32), expected)
    with pytest.raises(ValueError, match="block_size: expected one of"):
        metadata.block_offs(17)


@pytest.mark.parametrize("mode", ["eager", "compiled", "exported"])
def test_a_schedule_that_overflowed_is_refused(mode):
    class Schedule(torch.nn.Module):
        def forward(self, sizes, rows):
            return make_ragged_tensor_metadata(sizes, rows.shape[0]).block_schedule(16)

    most, run = 2**15 * 16, Schedule()
    rows, example = torch.empty(most + 1, 0), (torch.tensor([20, 20]), torch.empty(40, 0))
    if mode == "compiled":
        run = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    elif mode == "exported":
        run = torch.export.export(run, example, dynamic_shapes=(None, {0: torch.export.Dim.DYNAMIC})).module()
    assert run(*example).tolist() == [0, 1 << 16, 1, (1 << 16) + 1]
    assert run(torch.tensor([most, 1]), rows)[-2:].tolist() == [32767 << 16, 1]
    with pytest.raises(ValueError if mode == "eager" else RuntimeError, match="at most 32768 blocks in a slice"):
        run(torch.tensor([most + 1, 0]), rows)
    assert make_ragged_tensor_metadata(torch.tensor([most + 1]), most + 1).block_schedule(32)[2**14] == 2**14 << 16
