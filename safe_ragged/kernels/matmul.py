"""`ragged_matmul`, forward and backward. Its metadata is a caller's, so only sizes and offsets are read, and cut."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.layouts import Slices, layout_for_rows
from ..weights import Projection
from .gemm import Problem, Rows, Sorted, run
from .gemm.gradients import input_gradient, weight_gradient
from .metadata.make import make_metadata
from .rows import slice_span, slice_sum
from .runtime import cdiv, empty, launch, replayed
from .runtime.dependent import await_inputs


@triton.jit(do_not_specialize=["n_slices", "n_rows"])
def cut_slices_kernel(
    Cut, Sizes, Offs, n_slices, n_rows, OWN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    """A slice ends at the last row, and where the next starts. Of two with one start, the higher id comes next."""
    await_inputs(OVERLAP)
    ids = tl.program_id(0) * OWN + tl.arange(0, OWN)[:, None]
    exists = ids < n_slices
    starts, sizes = slice_span(tl.load(Offs + ids, exists, other=0), tl.load(Sizes + ids, exists, other=0), n_rows)
    room = tl.broadcast_to(sizes, [OWN, BLOCK])
    for lowest in range(0, n_slices, BLOCK):
        others = lowest + tl.arange(0, BLOCK)[None, :]
        their_offs = tl.load(Offs + others, others < n_slices, other=0)
        their_starts, their_sizes = slice_span(their_offs, tl.load(Sizes + others, others < n_slices, other=0), n_rows)
        is_later = (their_sizes > 0) & ((their_starts > starts) | ((their_starts == starts) & (others > ids)))
        room = tl.where(is_later, tl.minimum(room, their_starts - starts), room)
    tl.store(Cut + ids, tl.min(room, 1, keep_dims=True), mask=exists)


def _disjoint_slices(sizes: Tensor, offs: Tensor, n_rows: int, gather: Tensor | None) -> Sorted:
    n_slices = sizes.shape[0]
    cut = empty(sizes, (n_slices,), torch.int32)
    launch(
        cut_slices_kernel, (cdiv(n_slices, 16), 1), cut, sizes, offs, n_slices, n_rows, OWN=16, BLOCK=128, num_warps=4
    )
    _, _, block_offs, schedule = layout_for_rows(n_slices, n_rows).views(make_metadata(cut, n_rows))
    return Sorted(Slices(cut, offs, schedule, block_offs), n_rows, gather)


@replayed
def ragged_matmul(x: Tensor, projection: Projection, sizes: Tensor, offs: Tensor, gather: Tensor | None) -> Tensor:
    grouping = _disjoint_slices(sizes, offs, (x if gather is None else gather).shape[0], gather)
    return run(Problem(Rows(x, of_tokens=True), projection, grouping, zero_rest=True)).rows.values


@replayed
def ragged_matmul_backward(
    grad: Tensor,
    x: Tensor,
    projection: Projection,
    sizes: Tensor,
    offs: Tensor,
    gather: Tensor | None,
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    grouping = _disjoint_slices(sizes, offs, grad.shape[0], gather)
    d_rows = d_matrices = d_bias = None
    if needs[0]:
        d_rows = run(input_gradient(Rows(grad), projection, grouping)._replace(zero_rest=True)).rows.values
    if needs[1]:
        d_matrices = weight_gradient(Rows(x, of_tokens=True), Rows(grad), grouping, projection.values)
    if needs[2]:
        d_bias = slice_sum(grad, grouping.slices.sizes, grouping.slices.offs, None)
    return d_rows, d_matrices, d_bias


def invariant_linear(x: Tensor, projection: Projection) -> Tensor:
    """All rows as one slice. Every tile sums in the same order."""
    offs = torch.arange(2, dtype=torch.int32, device=x.device) * len(x)
    return ragged_matmul(x, projection, offs[1:].clone(), offs, None)
