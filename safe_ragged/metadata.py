"""The metadata of a ragged tensor: how its rows fall into slices, and a schedule of row blocks for a matmul."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ._core import layouts
from ._core.checks import INTEGERS, check_count, check_devices, check_size, check_tensor, is_known
from ._core.dispatch import can_skip_operator, require
from ._core.layouts import BLOCK_SIZES, N_BLOCK_SIZES, layout_for_rows, metadata_layout
from ._core.limits import MAX_ROWS, MAX_SLICE_BLOCKS, MAX_SLICE_ROWS, MAX_SLICES
from ._ops import metadata as _operators  # noqa: F401  (registers them)
from ._ops.backend import backend_for, build_name

_INT32 = (torch.int32,)


@dataclass
class RaggedTensorMetadata:
    """The slices of a ragged tensor, in int32, laid out as `triton_kernels` lays them out.

    >>> metadata = make_ragged_tensor_metadata(torch.tensor([3, 0, 17, 5]), 25)
    >>> metadata.slice_offs.tolist()
    [0, 3, 3, 20, 25]
    >>> metadata.block_offs(16).tolist()
    [0, 1, 1, 3, 4]
    >>> metadata.block_schedule(16).tolist()  # 65538 is block 1 of slice 2
    [0, 2, 65538, 3, -1]
    """

    slice_sizes: Tensor
    """`[n]`: the rows in each slice."""
    slice_offs: Tensor
    """`[n + 1]`: 0, then the running sum of the sizes."""
    block_offs_data: Tensor
    """`[block sizes, n + 1]`: the same over each slice's count of blocks."""
    block_schedule_data: Tensor
    """`[block sizes, width]`: `(block index << 16) + slice` for each block, slice by slice, then -1."""
    expected_slice_size: int | None = None
    """A hint by which upstream's matmul chooses its tiles."""
    slice_sizes_divisibility: int | None = None
    """A promise to upstream's matmul that every size is a multiple of this."""

    def __post_init__(self) -> None:
        for name, field in (("slice_sizes", self.slice_sizes), ("slice_offs", self.slice_offs)):
            if isinstance(field, Tensor) and field.dtype != torch.int32:
                raise TypeError(f"{name}: expected torch.int32, got {field.dtype}")
        # PyTorch's tree utilities also build this class around values that are not tensors.
        for name, field in (
            ("block_offs_data", self.block_offs_data),
            ("block_schedule_data", self.block_schedule_data),
        ):
            if isinstance(field, Tensor) and (field.dtype != torch.int32 or field.shape[0] != N_BLOCK_SIZES):
                _check_block_rows(name, field)

    @property
    def n_slices(self) -> int:
        """The number of slices, empty ones included."""
        return self.slice_sizes.shape[0]

    def block_offs(self, block_size: int) -> Tensor:
        """`[n + 1]`: the block offsets for one block size."""
        return self.block_offs_data[_block_row(block_size)]

    def block_schedule(self, block_size: int) -> Tensor:
        """`[width]`: the schedule for one block size. A slice of more than 32,768 such blocks is an error."""
        row, most_rows = _block_row(block_size), MAX_SLICE_BLOCKS * block_size
        # The width has room for every slice's smallest blocks, so in most calls it proves that none is too long.
        if not is_known(self.block_schedule_data.shape[1] <= most_rows // BLOCK_SIZES[0]):
            message = f"block_size: expected at most 32768 blocks in a slice, got a slice of more than {most_rows} rows"
            require((self.slice_sizes <= most_rows).all(), message, may_wait=False)
        return self.block_schedule_data[row]

    @staticmethod
    def n_blocks(n_slices: int, n_total_rows: int, block_size: int) -> int:
        """The most blocks that `n_total_rows` rows can need, however they fall into `n_slices` slices."""
        return layouts.n_blocks(n_slices, n_total_rows, block_size)

    @staticmethod
    def max_n_blocks(n_slices: int, n_total_rows: int) -> int:
        """The width of the schedule: `n_blocks` for the smallest block size."""
        return layouts.n_blocks(n_slices, n_total_rows, BLOCK_SIZES[0])

    @staticmethod
    def block_sizes_log2() -> range:
        """The base-2 logarithms of `block_sizes()`."""
        return range(layouts.FIRST_BLOCK_LOG2, layouts.FIRST_BLOCK_LOG2 + N_BLOCK_SIZES)

    @staticmethod
    def block_sizes() -> list[int]:
        """16, 32, 64 and 128, and also 256 on ROCm."""
        return list(BLOCK_SIZES)


torch.export.register_dataclass(RaggedTensorMetadata, serialized_type_name="safe_ragged.RaggedTensorMetadata")


def _block_row(block_size: int) -> int:
    for row, size in enumerate(BLOCK_SIZES):
        if size == block_size:
            return row
    raise ValueError(f"block_size: expected one of {BLOCK_SIZES}, got {block_size}")


def _check_block_rows(name: str, field: Tensor) -> None:
    check_tensor(name, field, ("block sizes", "columns"), _INT32)
    check_size(name, field, 0, N_BLOCK_SIZES, "one row for each block size")


def check_metadata(name: str, metadata: RaggedTensorMetadata) -> None:
    """Require metadata, ours or upstream's, whose fields fit each other."""
    if not hasattr(metadata, "block_schedule_data"):
        raise TypeError(f"{name}: expected a RaggedTensorMetadata, got {type(metadata).__name__}")
    sizes, offs = metadata.slice_sizes, metadata.slice_offs
    block_offs, schedule = metadata.block_offs_data, metadata.block_schedule_data
    check_tensor(f"{name}.slice_sizes", sizes, ("slices",), _INT32)
    check_tensor(f"{name}.slice_offs", offs, ("slices + 1",), _INT32)
    _check_block_rows(f"{name}.block_offs_data", block_offs)
    _check_block_rows(f"{name}.block_schedule_data", schedule)
    n_slices = check_count(f"{name}.n_slices", sizes.shape[0], 0, MAX_SLICES)
    check_size(f"{name}.slice_offs", offs, 0, n_slices + 1, "slices + 1")
    check_size(f"{name}.block_offs_data", block_offs, 1, n_slices + 1, "slices + 1")
    check_devices(
        f"{name}.slice_sizes", sizes, slice_offs=offs, block_offs_data=block_offs, block_schedule_data=schedule
    )


def ragged_metadata_fields(
    metadata: RaggedTensorMetadata, block_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, int | None, int]:
    """Return a kernel's arguments: sizes, offsets, block offsets, schedule, expected size and divisibility."""
    blocks = metadata.block_offs(block_size), metadata.block_schedule(block_size)
    hints = metadata.expected_slice_size, metadata.slice_sizes_divisibility or 1
    return metadata.slice_sizes, metadata.slice_offs, *blocks, *hints


def _from_fields(fields: list[Tensor]) -> RaggedTensorMetadata:
    sizes, offs, block_offs, schedule = fields
    return RaggedTensorMetadata(sizes, offs, block_offs, schedule)


def metadata_from_base(base: Tensor, n_slices: int, n_total_rows: int) -> RaggedTensorMetadata:
    """Take the views of a base that an operator has filled."""
    return _from_fields(layout_for_rows(n_slices, n_total_rows).views(base))


def check_make_arguments(slice_sizes: Tensor, n_total_rows: int) -> int:
    """Check what the host can see of the arguments of make, and return the row count."""
    check_tensor("slice_sizes", slice_sizes, ("slices",), INTEGERS)
    check_count("len(slice_sizes)", slice_sizes.shape[0], 0, MAX_SLICES)
    return check_count("n_total_rows", n_total_rows, 0, MAX_ROWS)


def make_ragged_tensor_metadata(slice_sizes: Tensor, n_total_rows: int, *, check: bool = False) -> RaggedTensorMetadata:
    """Build the metadata for slices of `slice_sizes` rows, in a tensor of `n_total_rows` rows.

    Args:
        slice_sizes: `[n]`, of any integer dtype and stride. A negative size counts as 0, and sizes are cut where
            their running sum passes `n_total_rows`.
        n_total_rows: At least the sum of the sizes. It may be symbolic.
        check: Make a negative size, a cut, or a slice of more than 524,288 rows an error: `ValueError` in eager
            mode, which waits for the device, and an asynchronous assertion in a graph.
    """
    n_total_rows = check_make_arguments(slice_sizes, n_total_rows)
    if check:
        sizes = slice_sizes.long()
        require((sizes >= 0).all(), "slice_sizes: expected no negative size, got one")
        require(
            (sizes <= MAX_SLICE_ROWS).all(),
            "slice_sizes: expected at most 524288 rows (32768 blocks of 16) in a slice, got more",
        )
        require(sizes.sum() <= n_total_rows, "slice_sizes: expected a sum of at most n_total_rows, got more")
    if can_skip_operator(slice_sizes):
        base = backend_for(slice_sizes).make_metadata(slice_sizes, n_total_rows)
    else:
        base = torch.ops.safe_ragged.make_metadata(slice_sizes, n_total_rows, build_name())
    return metadata_from_base(base, slice_sizes.shape[0], n_total_rows)


def remap_ragged_tensor_metadata(
    src_ragged_tensor_metadata: RaggedTensorMetadata, slice_map: Tensor, *, check: bool = False
) -> RaggedTensorMetadata:
    """Renumber the slices without moving any row.

    The size and offsets of a kept slice go to its new id, and all else is -1. The schedule keeps its order, loses
    the dropped slices and takes the new ids. Each row of block offsets has its count of scheduled blocks behind the
    largest new id.

    Args:
        src_ragged_tensor_metadata: Metadata of `n` slices, which may have been remapped before.
        slice_map: `[n]`, of any integer dtype: each slice's new id, or -1 to drop it. Any other entry outside
            `[0, n)` drops its slice too, and so does an id that an earlier slice has taken.
        check: Make those two cases errors, as in `make_ragged_tensor_metadata`.

    >>> metadata = make_ragged_tensor_metadata(torch.tensor([3, 0, 17, 5]), 25)
    >>> remap_ragged_tensor_metadata(metadata, torch.tensor([1, -1, 0, -1])).slice_sizes.tolist()
    [17, 3, -1, -1]
    """
    source = src_ragged_tensor_metadata
    check_metadata("src_ragged_tensor_metadata", source)
    n_slices, width = source.slice_sizes.shape[0], source.block_schedule_data.shape[1]
    check_tensor("slice_map", slice_map, ("slices",), INTEGERS)
    check_size("slice_map", slice_map, 0, n_slices, "one entry for each slice")
    check_devices("src_ragged_tensor_metadata", source.slice_sizes, slice_map=slice_map)
    if check:
        ids = slice_map.long().sort().values
        require(((ids >= -1) & (ids < n_slices)).all(), "slice_map: expected -1 or ids below n_slices, got another")
        require(((ids[1:] != ids[:-1]) | (ids[1:] < 0)).all(), "slice_map: expected distinct ids, got a repeated one")
    tensors = source.slice_sizes, source.slice_offs, source.block_offs_data, slice_map
    if can_skip_operator(*tensors):
        base = backend_for(slice_map).remap_metadata(*tensors, width)
    else:
        base = torch.ops.safe_ragged.remap_metadata(*tensors, width, build_name())
    return _from_fields(metadata_layout(n_slices, width).views(base))
