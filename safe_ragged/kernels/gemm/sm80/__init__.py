"""Packed matrices on every NVIDIA GPU but Hopper, in Gluon, with Ampere's instructions: `cp.async` and `mma.sync`.

Gluon is imported only for a launch, so this file has the `Kernel` records, and no kernel.
"""

import torch

from ...runtime import hardware, is_aligned
from ..kernel import Kernel, Tiles, why_not_by_slot
from ..problem import Kind, Problem, Result
from ..sm90 import why_not_package
from . import tiling

# In an average slice. Beyond it, `unpacking` decodes each weight once, and not once for each tile.
MOST_ROWS, MOST_TRANSPOSED_ROWS = 1024, 384


def _why_not_scales(problem: Problem) -> str | None:
    """A thread decodes 32 inputs of an output, and a quad of threads 128."""
    format, scales, n_in = problem.projection.format, problem.projection.scales, problem.projection.shape[1]
    assert scales is not None
    unit, block = (128 if format.bits == 8 else 32), format.block[1]
    if block < n_in and block % unit and (format.bits, block) != (4, 16):
        return f"the inputs that share a scale are neither all, nor a multiple of {unit}"
    if format.bits == 4 and scales.element_size() > 1 and scales.dtype not in (problem.x.values.dtype, torch.float16):
        return "the scales have neither the dtype of the rows nor float16"
    return None


def _is_in_chunks(tensor: torch.Tensor) -> bool:
    """Whether `cp.async` can copy it in chunks of 16 bytes."""
    *outer, last = tensor.stride()
    return last == 1 and is_aligned(tensor) and all(stride * tensor.element_size() % 16 == 0 for stride in outer)


def _why_not_strides(problem: Problem) -> str | None:
    x, projection = problem.x.values, problem.projection
    if not (_is_in_chunks(x) and all(_is_in_chunks(half.values) for half in projection.halves)):
        return "the rows or the matrices are not dense along the inputs, on boundaries of 16 bytes"
    stacks = [its for its in (projection.values, projection.scales, projection.extra) if its is not None]
    spans = [sum(size * stride for size, stride in zip(its.shape[1:], its.stride()[1:], strict=True)) for its in stacks]
    if x.shape[0] * x.stride(0) >= 2**33 or any(span >= 2**31 for span in spans):
        return "an offset into the rows or into an expert does not fit 32 bits"
    return None


def _why_not_either(problem: Problem) -> str | None:
    x, projection, gpu = problem.x.values, problem.projection, hardware(problem.x.values)
    if not gpu.shared or gpu.table == "sm90":
        return "the GPU is a Hopper, or not NVIDIA's"
    if projection.scales is None or 0 in projection.shape:
        return "the matrices are not packed"
    if problem.invariant:
        return "its order of sums is not that of the other kernels"
    if projection.shape[1] % 32 or problem.n_in % 8:
        return "the inputs are no multiple of 32, or the sum's length of 8"
    most = MOST_TRANSPOSED_ROWS if problem.transposed else MOST_ROWS
    if problem.kind is Kind.SORTED and problem.grouping.n_rows >= most * projection.shape[0]:
        return f"an average slice has {most} rows or more"
    if problem.grouping.n_rows > 2**20:  # an entry of the schedule has 16 bits for its block
        return "there are more than 2^20 rows"
    if problem.update is not None and problem.update.rows.dtype != x.dtype:
        return "the adapter's rows are in float32"
    return why_not_package(x, __name__) or _why_not_scales(problem) or _why_not_strides(problem)


def _why_not(problem: Problem) -> str | None:
    if problem.transposed:
        return "the sum runs over the outputs"
    return _why_not_either(problem) or (why_not_by_slot(problem, 64) if problem.kind is Kind.BY_SLOT else None)


def _why_not_transposed(problem: Problem) -> str | None:
    return _why_not_either(problem) if problem.transposed else "the sum does not run over a packed matrix's outputs"


def _launch(problem: Problem, tiles: Tiles) -> Result:
    from .launching import launch_product

    return launch_product(problem, tiles)


KERNEL = Kernel("Ampere packed", (Kind.BY_SLOT, Kind.SORTED), _why_not, tiling.tiles, tiling.choices, _launch)
TRANSPOSED = Kernel("Ampere transposed", (Kind.SORTED,), _why_not_transposed, tiling.tiles, tiling.choices, _launch)
