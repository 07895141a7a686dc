"""What the releases from 3.6 on share: ragged metadata, a `topk` that returns a `SparseMatrix`, and `reduce`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor

from safe_ragged import metadata as ours
from safe_ragged._core.checks import INTEGERS, check_tensor
from safe_ragged._core.dispatch import is_plain_eager
from safe_ragged.metadata import RaggedTensorMetadata
from safe_ragged.routing import Routing, route

from .. import slots
from ..installation import MAKE, Installation, Served
from ..reduction import traced_reduce
from .release import SWIGLU, Release

_BITS = "tensor_details.bitmatrix"

SERVED = {
    MAKE: Served("tensor", "slice_sizes n_total_rows"),
    "remap_ragged_tensor_metadata": Served("tensor", "slice_map src_ragged_tensor_metadata"),
    "make_bitmatrix_metadata": Served(_BITS, "nonzero_indx bitmatrix"),
    "topk": Served("topk", "x k apply_softmax dim y_indx n_rows symm_mem_pool"),
    "reduce": Served(
        "reduce",
        "x dim mask scale x_mxscale x_flex x_global_scale y y_dtype y_flex y_flex_saturate_inf y_has_mx "
        "y_mx_scale_dtype y_microblock_size y_value_pack_factor postprocess_fn1 postprocess_fn2 unpadded_batch_size",
    ),
    "swiglu": SWIGLU,
}


def make_obstacle(upstream: Installation, slice_sizes: Tensor, check: bool) -> str | None:
    """Why upstream cannot make the metadata for these arguments, or None if it can."""
    return "upstream has no check=True" if check else upstream.obstacle(MAKE, slice_sizes)


def make_metadata(upstream: Installation, slice_sizes: Tensor, n_total_rows: int, check: bool) -> RaggedTensorMetadata:
    """Ragged metadata by upstream's kernels where they can serve, and else by ours."""
    n_total_rows = ours.check_make_arguments(slice_sizes, n_total_rows)
    if make_obstacle(upstream, slice_sizes, check) is not None:
        return ours.make_ragged_tensor_metadata(slice_sizes, n_total_rows, check=check)
    made = upstream.functions[MAKE](slots.fitted_sizes(slice_sizes, n_total_rows), n_total_rows)
    return RaggedTensorMetadata(made.slice_sizes, made.slice_offs, made.block_offs_data, made.block_schedule_data)


class RaggedRelease(Release):
    """A release with `make_ragged_tensor_metadata`."""

    slots_by_id: ClassVar[bool]
    """Whether `topk` gives a token's experts in the order of their ids, or the best first."""

    def make_ragged_tensor_metadata(self, slice_sizes: Tensor, n_total_rows: int) -> RaggedTensorMetadata:
        return make_metadata(self, slice_sizes, n_total_rows, False)

    def remap_ragged_tensor_metadata(self, **arguments: Any) -> RaggedTensorMetadata:
        return ours.remap_ragged_tensor_metadata(**arguments)

    def reduce(self, **arguments: Any) -> tuple[Tensor, Tensor | None]:
        if is_plain_eager(arguments["x"]):
            return self.functions["reduce"](**arguments)
        return traced_reduce(self, arguments)

    def _slot_order(self, routing: Routing) -> Any:
        order = self.modules[_BITS].BitmatrixMetadata
        return order(routing.metadata.slice_sizes, routing.scatter_indx, routing.row_indx.flatten())

    def make_bitmatrix_metadata(self, nonzero_indx: Tensor, bitmatrix: Any) -> Any:
        check_tensor("nonzero_indx", nonzero_indx, ("tokens", "k"), INTEGERS)
        if slots.upstream_sorts(self, "make_bitmatrix_metadata", nonzero_indx):
            return self.functions["make_bitmatrix_metadata"](nonzero_indx, bitmatrix)
        n_rows, n_experts = bitmatrix.shape
        slots.check_rows("bitmatrix.shape[0]", n_rows, "nonzero_indx", nonzero_indx)
        return self._slot_order(route(slots.drop_rows(nonzero_indx, n_rows), n_experts))

    def topk(
        self,
        x: Any,
        k: int,
        apply_softmax: bool = True,
        dim: int = 1,
        y_indx: Tensor | None = None,
        n_rows: slots.RowCount = None,
        symm_mem_pool: Any = None,  # means nothing without `all_gather`
    ) -> Any:
        choice = slots.check_choice(x, k, apply_softmax, dim, y_indx, n_rows)
        if slots.upstream_chooses(self, choice):
            chosen = self.functions["topk"](x, k, apply_softmax=apply_softmax, y_indx=y_indx, n_rows=n_rows)
            slots.make_gradient_dense(chosen.vals)
            return chosen
        weights, ids, routing = slots.choose(choice, self.slots_by_id)
        chosen = object.__new__(self.modules["tensor"].SparseMatrix)  # its constructor would sort the slots again
        chosen.indx, chosen.vals, chosen.mask_metadata = ids, weights, self._slot_order(routing)
        chosen.mask = self.mask_of(choice, ids, routing)
        return chosen

    def constructors(self) -> Iterator[tuple[type, Callable[..., None]]]:
        # Rebinding `make_bitmatrix_metadata` is not enough: vLLM puts a kernel of its own under that name.
        def constructor(matrix: Any, indx: Tensor, vals: Tensor, mask: Any) -> None:
            matrix.indx, matrix.vals, matrix.mask = indx, vals, mask
            if is_plain_eager(indx):
                matrix.__post_init__()
            else:
                matrix.mask_metadata = self.make_bitmatrix_metadata(indx, mask)

        yield self.modules["tensor"].SparseMatrix, constructor
