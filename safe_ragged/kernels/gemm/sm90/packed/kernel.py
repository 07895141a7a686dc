"""Hopper's kernel for packed matrices, which is persistent and warp-specialised, and its launch.

    warps 0 to 3    a consumer (`four_bit` or `eight_bit`): decodes or scales, multiplies with wgmma, and stores
    warps 4 to 7    in the larger tiles, a second consumer
    one more warp   the producer: takes tiles from a counter, and starts TMA copies of their rows and weights

Shared memory holds the `Pipeline`, whose stage is `[m, k]` rows and the packed `[box, k]` boxes of a tile's two sides,
and a buffer for each consumer's results. `pipeline` tells what its barriers guard. Scales and biases go straight from
global memory to the consumers' registers.

The kernel before it must be one of ours that writes only rows and the counter. The routing is older than that, and so
the producer reads it, and the first weights, before it waits for that kernel.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ....._core.layouts import BLOCK_SIZES, n_blocks
from .....weights import Projection
from ....gates import gate_constants, gate_variant, pairing_of
from ....rows import zero_rest
from ....runtime import Descriptor, cdiv, empty, launch, ragged_descriptor, whole_descriptor
from ....slots import id_scalars
from ...kernel import Tiles
from ...problem import Kind, Problem, Result, Rows, Staged
from ...weights import kernel_weights
from ..pipeline import await_tile, first_cursor, make_pipeline
from . import eight_bit, four_bit
from .producer import Blocks, Slots, produce
from .staging import stage
from .variant import Operands, Variant

_REGISTERS_PER_SM = 2**16


@gluon.jit
def _consumer(Out, buffer, pipeline, operands, ME: gl.constexpr, P: gl.constexpr):
    at = first_cursor(False)
    tile = await_tile(pipeline, at)
    while tile.height > 0:
        if P.bits == 8:
            at = eight_bit.consume(Out, buffer, pipeline, at, tile, operands, ME, P)
        else:
            at = four_bit.consume(Out, buffer, pipeline, at, tile, operands, ME, P, P.m)
        tile = await_tile(pipeline, at)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["n_experts", "n_rows"])
def packed_matmul_kernel(
    Out, OutScales, X, XScales, Matrices, w, blocks, Counter, n_experts, n_rows, alpha, limit,
    P: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    rows = gl.allocate_shared_memory(X.dtype, [P.stages, P.m, P.k], X.layout)
    BOX: gl.constexpr = Matrices.block_type.shape
    weights = gl.allocate_shared_memory(Matrices.dtype, [P.stages * 2 * P.boxes, BOX[0], BOX[1]], Matrices.layout)
    pipeline = make_pipeline(rows, weights, P.stages, 1, P.consumers)
    operands = Operands(w, XScales, OutScales, alpha, limit)
    first = gl.allocate_shared_memory(Out.dtype, Out.block_type.shape, Out.layout)
    if P.consumers == 1:
        gl.warp_specialize([
            (_consumer, (Out, first, pipeline, operands, gl.constexpr(0), P)),
            (produce, (X, Matrices, w, pipeline, blocks, Counter, n_experts, n_rows, P, OVERLAP)),
        ], [1], [P.producer_registers])  # fmt: skip
    else:
        second = gl.allocate_shared_memory(Out.dtype, Out.block_type.shape, Out.layout)
        gl.warp_specialize([
            (_consumer, (Out, first, pipeline, operands, gl.constexpr(0), P)),
            (_consumer, (Out, second, pipeline, operands, gl.constexpr(1), P)),
            (produce, (X, Matrices, w, pipeline, blocks, Counter, n_experts, n_rows, P, OVERLAP)),
        ], [4, 1], [P.consumer_registers, P.producer_registers])  # fmt: skip


def _layout(tensor: Tensor, *block: int) -> gl.NVMMASharedLayout:
    """Shared memory for a block, swizzled as widely as its rows allow."""
    return gl.NVMMASharedLayout(min(block[-1] * tensor.element_size(), 128), 8 * tensor.element_size(), len(block))


def _variant(problem: Problem, tiles: Tiles, at_launch: int) -> Variant:
    """Each thread has `at_launch` registers, until the producer gives most of its own to the consumers."""
    format, gate, feeds, n_in = problem.projection.format, problem.gate, problem.feeds, problem.n_in
    consumers, side, pairing = tiles.warps // 4, tiles.n // 2, pairing_of(gate)
    n, boxes = tiles.n if pairing == "none" else side, 1 if format.bits == 8 else consumers
    producer = 24 if (consumers, tiles.occupancy) == (2, 1) else 32  # the widest tiles' consumers spill below 240
    return Variant(
        format=format.name, bits=format.bits, block_out=format.block[0], block_in=format.block[1],
        power_of_two=feeds is not None and feeds.format.input_power_of_two,
        is_float16=problem.out_dtype == torch.float16, gate=gate_variant(gate), pairing=pairing,
        stages_result=feeds is not None, n_in=n_in, n_out=problem.n_out,
        m=tiles.m, n=n, k=tiles.k, steps=cdiv(n_in, tiles.k), tiles_n=cdiv(problem.n_out, n),
        side=side, boxes=boxes, box=side // boxes, consumers=consumers, stages=tiles.stages,
        consumer_registers=min((at_launch * (consumers + 1) - producer) // consumers // 8 * 8, 256),
        producer_registers=producer,
        # Each row count is a branch of its own. With one step they have no loop, and share their wgmma descriptors'
        # arithmetic. ptxas 12.8, which Triton 3.6 and 3.7 bring, then leaves a part of that in the wrong branch.
        least_m=max(tiles.m // 4, 8) if n_in > tiles.k else tiles.m,
        group=tiles.group, top_k=int(problem.unsorted.expert_ids.shape[1]) if problem.kind is Kind.BY_SLOT else 0,
    )  # fmt: skip


def _matrices(projection: Projection, variant: Variant) -> Descriptor:
    """All experts' rows, one below the other. Four-bit codes go in words."""
    values = projection.values if variant.bits == 8 else projection.values.view(torch.int32)
    (n_experts, n_rows, width), together = values.shape, 2 if variant.pairing == "interleaved" else 1
    shape, block = (n_experts * n_rows // together, together * width), (variant.box, variant.k * width // variant.n_in)
    return Descriptor(values, shape, (shape[1], 1), block, _layout(values, *block))


def _blocks(problem: Problem, height: int) -> tuple[Blocks | Slots, int]:
    """The blocks of rows, and the most that there can be."""
    n_experts, n_rows = problem.projection.shape[0], problem.grouping.n_rows
    if problem.kind is Kind.BY_SLOT:
        expert_ids, expert_map, _ = problem.unsorted
        return Slots(expert_ids, expert_map, *id_scalars(expert_ids, expert_map)), n_rows
    slices, level = problem.sorted.slices, BLOCK_SIZES.index(height)
    total = slices.block_offs.select(1, n_experts).select(0, level)
    return Blocks(slices.schedule.select(0, level), slices.sizes, slices.offs, total), n_blocks(
        n_experts, n_rows, height
    )


def launch_packed(problem: Problem, tiles: Tiles) -> Result:
    """Rows that the product before has not left in this kernel's form are staged first."""
    at_launch = min(_REGISTERS_PER_SM // (tiles.occupancy * (32 * tiles.warps + 128)) // 8 * 8, 168)
    variant, n_rows, like = _variant(problem, tiles, at_launch), problem.grouping.n_rows, problem.x.values
    rounds = variant.stages_result and variant.bits == 8
    out = empty(like, (n_rows, variant.n_out), torch.float8_e4m3fn if rounds else problem.out_dtype)
    out_scales = empty(like, (n_rows, variant.n_out // 128), torch.float32) if rounds else None
    if problem.zero_rest:
        zero_rest(out, problem.sorted.slices)
    x, staged = (like, problem.x.staged) if problem.x.staged else stage(problem)
    (blocks, most_blocks), stored = _blocks(problem, tiles.m), (64 if variant.bits == 8 else tiles.m, variant.box)
    launch(
        packed_matmul_kernel, (tiles.grid_size(most_blocks * variant.tiles_n, x), 1),
        ragged_descriptor(out, *stored, _layout(out, 1, 1, *stored)), out_scales,
        whole_descriptor(x, (tiles.m, tiles.k), _layout(x, tiles.m, tiles.k)), staged.scales,
        _matrices(problem.projection, variant), kernel_weights(problem.projection), blocks,
        staged.counters.select(0, 1 if problem.x.staged else 0), problem.projection.shape[0], n_rows,
        *gate_constants(problem.gate), P=Variant(*map(gl.constexpr, variant)), num_warps=4, maxnreg=at_launch,
    )  # fmt: skip
    handed_on = Staged(out_scales, staged.counters, staged.row_indx) if variant.stages_result else None
    return Result(Rows(out, staged=handed_on), row_indx=staged.row_indx)
