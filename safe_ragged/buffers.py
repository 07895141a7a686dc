"""Padded outputs that stay safe under `torch.compile`.

A kernel that is given a view and stores into the padding behind it writes outside its allocation once compiled,
because functionalization hands it a copy that ends at the view's last element. So a kernel gets the whole base with
offsets and lengths, and views are taken after the launch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._core.checks import check_count, check_size

_INT64_MAX = 2**63 - 1


class Region(NamedTuple):
    """Where one padded output lies in its base. All numbers count elements."""

    shape: tuple[int, ...]
    """The logical shape: `[columns]` or `[rows, columns]`."""
    offset: int
    """The position of the first element."""
    row_stride: int
    """The length of one row with its padding."""
    length: int
    """All that belongs to this output, padding included: a kernel may write `[offset, offset + length)`."""


class PaddedLayout:
    """Several padded outputs, one after the other in a flat base tensor.

    Each row is followed by at least `min_padding` elements, and starts at a multiple of `multiple`. Sizes may be
    symbolic.

    >>> layout = PaddedLayout([(2053,), (2, 100)], multiple=256)
    >>> layout.numel, layout.regions[1]
    (2816, Region(shape=(2, 100), offset=2304, row_stride=256, length=512))
    >>> base = layout.empty(dtype=torch.float32, device="cpu")  # pass this to the kernel
    >>> [tuple(view.shape) for view in layout.views(base)]  # and take these afterwards
    [(2053,), (2, 100)]
    """

    def __init__(self, shapes: Sequence[Sequence[int]], *, multiple: int, min_padding: int = 0) -> None:
        check_count("multiple", multiple, 1, _INT64_MAX)
        check_count("min_padding", min_padding, 0, _INT64_MAX)
        checked = []
        for given in shapes:
            if not isinstance(given, (tuple, list)) or len(given) not in (1, 2):
                raise ValueError(f"shapes: expected a list of [columns] or [rows, columns], got the entry {given}")
            checked.append(tuple([check_count("shapes", size, 0, _INT64_MAX) for size in given]))
        self._place(checked, multiple, min_padding)

    def _place(self, shapes: Sequence[tuple[int, ...]], multiple: int, min_padding: int) -> None:
        regions = []
        offset = 0
        for shape in shapes:
            # As a sum, so that export can prove by ranges alone that the stride exceeds a symbolic width.
            needed = shape[-1] + min_padding
            row_stride = needed + (multiple - 1 - (needed + multiple - 1) % multiple)
            length = row_stride * shape[0] if len(shape) == 2 else row_stride
            regions.append(Region(shape, offset, row_stride, length))
            offset = offset + length
        self.regions: tuple[Region, ...] = tuple(regions)
        self.numel: int = offset
        self._views = [(r.shape, (r.row_stride, 1) if len(r.shape) == 2 else (1,), r.offset) for r in regions]

    def empty(self, *, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        """Allocate the base, `[numel]`, uninitialised."""
        return torch.empty(self.numel, dtype=dtype, device=device)

    def views(self, base: Tensor) -> list[Tensor]:
        """Return the outputs, without their padding, as views of the tensor that `empty` gave."""
        check_size("base", base, 0, self.numel, "the layout's numel")
        if not torch.compiler.is_compiling() and (base.storage_offset() != 0 or not base.is_contiguous()):
            raise ValueError("base: expected the tensor that `empty` gave, got a view into another")
        return [base.as_strided(*view) for view in self._views]


class TrustedLayout(PaddedLayout):
    """For the library's own sizes and bases, which need no check."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], *, multiple: int, min_padding: int) -> None:
        self._place(shapes, multiple, min_padding)

    def views(self, base: Tensor) -> list[Tensor]:
        return [base.as_strided(*view) for view in self._views]
