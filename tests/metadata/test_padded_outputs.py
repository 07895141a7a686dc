"""The original fault, the check that catches it, and `PaddedLayout`, which avoids it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safe_ragged import PaddedLayout
from tests.support import oracle
from tests.support.manual import run_examples


@pytest.fixture
def guide(kernels, tmp_path):
    return run_examples("docs/padded-outputs.md", tmp_path, "kernels")


@pytest.fixture
def strays(kernels):
    """The interpreter's list of stray accesses, for a test that expects some."""
    if kernels.log is None:
        pytest.skip("would corrupt the GPU's memory")
    yield kernels.log.strays
    kernels.log.strays.clear()


def test_the_bounds_check_catches_the_broken_example(kernels, guide, strays):
    assert guide.broken(torch.zeros(2304)).sum() == 2304
    assert strays == []
    assert kernels.compile(guide.broken)(torch.zeros(2304)).sum() == 2053
    assert strays == [("fill_view", "store", 251)]


def test_the_bounds_check_catches_upstream(kernels, upstream, strays, monkeypatch):
    """Every value is right, which is why comparing values proves nothing."""
    monkeypatch.setattr(upstream.tensor_details.ragged_tensor, "is_hip", lambda: False)
    sizes = [15, 17, 0, 127]

    def fields(sizes):
        metadata = upstream.tensor.make_ragged_tensor_metadata(sizes, 159)
        return {name: getattr(metadata, name) for name in oracle.FIELDS}

    got = kernels.compile(fields)(kernels.tensor(sizes))
    assert {name: field.tolist() for name, field in got.items()} == oracle.metadata(sizes, 159)
    if torch.__version__ < "2.15":  # on 2.16 this call stays inside, though the smallest case does not
        assert sum(count for _, kind, count in strays if kind == "store") > 0


@pytest.mark.sanitize
def test_the_right_example_is_right_for_any_length(kernels, guide):
    compiled = kernels.compile(guide.right, dynamic=True)
    for length in (2053, 2, 256, 257):
        x = torch.zeros(length, device=kernels.device)
        assert torch.equal(compiled(x), x + 1) and torch.equal(guide.right(x), x + 1)


@given(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=2)), st.integers(1, 17), st.integers(0, 20))
def test_regions_fill_the_base_and_views_skip_the_padding(shapes, multiple, min_padding):
    layout = PaddedLayout(shapes, multiple=multiple, min_padding=min_padding)
    base, end = torch.arange(layout.numel), 0
    for shape, region, view in zip(shapes, layout.regions, layout.views(base), strict=True):
        assert (region.offset, region.row_stride % multiple) == (end, 0)
        assert min_padding <= region.row_stride - shape[-1] < min_padding + multiple
        end += region.length
        assert torch.equal(view, base[region.offset : end].view(*shape[:-1], region.row_stride)[..., : shape[-1]])
    assert end == layout.numel


def test_errors_name_the_argument():
    for shapes, options, message in (
        ([(2, 3, 4)], {}, "shapes"),
        ((5,), {}, "shapes"),
        ([(-1,)], {}, "shapes"),
        ([(5,)], {"multiple": 0}, "multiple"),
        ([(5,)], {"min_padding": -1}, "min_padding"),
    ):
        with pytest.raises(ValueError, match=message):
            PaddedLayout(shapes, **{"multiple": 4, **options})
    with pytest.raises(ValueError, match="base: expected size 8"):
        PaddedLayout([(5,)], multiple=4).views(torch.empty(5))
    for view in (torch.empty(16)[8:], torch.empty(16)[::2]):
        with pytest.raises(ValueError, match=r"base: .* a view into another"):
            PaddedLayout([(5,)], multiple=4).views(view)
