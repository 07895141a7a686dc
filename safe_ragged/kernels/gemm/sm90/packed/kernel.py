"""Hopper's kernel for packed matrices, which is persistent and warp-specialised, and its launch.

    warps 0 to 3    a consumer (`decoding`, `mixed`, `fp8` or `transposed`): decodes, multiplies with wgmma, and stores
    warps 4 to 7    in the larger tiles, a second consumer
    one more warp   the producer: takes tiles from a counter, and starts TMA copies of their rows and weights

Shared memory holds the `Pipeline`, whose stage is `[m, k]` rows and the packed `[box, k]` boxes of a tile's two sides,
and a buffer for each consumer's results. `pipeline` tells what its barriers guard. Scales, biases and LoRA's operands
go straight from global memory to the consumers' registers.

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
from ....formats import packing_of
from ....gates import gate_constants, gate_variant, pairing_of
from ....rows import zero_rest
from ....runtime import Descriptor, as_constants, cdiv, empty, launch, ragged_descriptor, whole_descriptor
from ....slots import id_scalars
from ...kernel import Tiles
from ...problem import Kind, Problem, Result, Rows, Staged
from ...weights import kernel_weights
from ..pipeline import await_tile, first_cursor, make_pipeline
from . import decoding, fp8, mixed, transposed
from .formats import decoder_name
from .producer import Blocks, Slots, produce
from .staging import stage
from .variant import Operands, Outputs, Variant

_REGISTERS_PER_SM = 2**16


@gluon.constexpr_function
def _multiply(consumer):
    return {
        "decoding": decoding.multiply,
        "mixed": mixed.multiply,
        "fp8": fp8.multiply,
        "transposed": transposed.multiply,
    }[consumer]


@gluon.jit
def _consume(outputs, buffer, pipeline, at, tile, operands, ME: gl.constexpr, P: gl.constexpr, M: gl.constexpr):
    """Multiply only as many rows as the tile needs: `M`, or half of that, down to `P.least_m`."""
    if P.least_m < M:
        if tile.height <= M // 2:
            at = _consume(outputs, buffer, pipeline, at, tile, operands, ME, P, M // 2)
        else:
            at = _multiply(P.consumer)(outputs, buffer, pipeline, at, tile, operands, ME, P, M)
    else:
        at = _multiply(P.consumer)(outputs, buffer, pipeline, at, tile, operands, ME, P, M)
    return at


@gluon.jit
def _consumer(outputs, buffer, pipeline, operands, ME: gl.constexpr, P: gl.constexpr):
    at = first_cursor(False)
    tile = await_tile(pipeline, at)
    while tile.height > 0:
        at = _consume(outputs, buffer, pipeline, at, tile, operands, ME, P, P.m)
        tile = await_tile(pipeline, at)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["n_experts", "n_rows"])
def packed_matmul_kernel(
    Out, OutScales, SavedLeft, SavedRight, X, XScales, Matrices, w, update, blocks, Counter, n_experts, n_rows,
    alpha, limit, P: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    rows = gl.allocate_shared_memory(X.dtype, [P.stages, P.m, P.k], X.layout)
    BOX: gl.constexpr = Matrices.block_type.shape
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(Matrices.layout.swizzle_byte_width, Matrices.layout.element_bitwidth, 2)
    weights = gl.allocate_shared_memory(Matrices.dtype, [P.stages * 2 * P.boxes, BOX[-2], BOX[-1]], LAYOUT)
    pipeline = make_pipeline(rows, weights, P.stages, 1, P.consumers)
    outputs, operands = Outputs(Out, OutScales, SavedLeft, SavedRight), Operands(w, XScales, update, alpha, limit)
    first = gl.allocate_shared_memory(Out.dtype, Out.block_type.shape, Out.layout)
    if P.consumers == 1:
        gl.warp_specialize([
            (_consumer, (outputs, first, pipeline, operands, gl.constexpr(0), P)),
            (produce, (X, Matrices, w, pipeline, blocks, Counter, n_experts, n_rows, P, OVERLAP)),
        ], [1], [P.producer_registers])  # fmt: skip
    else:
        second = gl.allocate_shared_memory(Out.dtype, Out.block_type.shape, Out.layout)
        gl.warp_specialize([
            (_consumer, (outputs, first, pipeline, operands, gl.constexpr(0), P)),
            (_consumer, (outputs, second, pipeline, operands, gl.constexpr(1), P)),
            (produce, (X, Matrices, w, pipeline, blocks, Counter, n_experts, n_rows, P, OVERLAP)),
        ], [4, 1], [P.consumer_registers, P.producer_registers])  # fmt: skip


def _layout(tensor: Tensor, *block: int) -> gl.NVMMASharedLayout:
    """Shared memory for a block, swizzled as widely as its rows allow."""
    return gl.NVMMASharedLayout(min(block[-1] * tensor.element_size(), 128), 8 * tensor.element_size(), len(block))


def _hands_on(problem: Problem, consumer: str) -> bool:
    """Whether the result can be left in the form that `stage` would give it for the next product."""
    if (feeds := problem.feeds) is None or feeds.low_rank is not None:  # an adapter reads plain rows
        return False
    if consumer == "fp8":  # the buffer for e4m3 is too small for the gate's input
        return feeds.format.input_block == 128 and problem.n_out % 128 == 0 and not problem.save
    return not feeds.format.input_block


def _variant(problem: Problem, tiles: Tiles, consumer: str, at_launch: int) -> Variant:
    """Each thread has `at_launch` registers, until the producer gives most of its own to the consumers."""
    projection, gate, n_in, dtype = problem.projection, problem.gate, problem.n_in, problem.x.values.dtype
    packing, feeds = packing_of(projection, tiles.k, False), problem.feeds if _hands_on(problem, consumer) else None
    assert packing is not None
    consumers, side, pairing, is_fp8 = tiles.warps // 4, tiles.n // 2, pairing_of(gate), consumer == "fp8"
    n, boxes = tiles.n if pairing == "none" else side, consumers if consumer in ("decoding", "mixed") else 1
    producer = 24 if (consumers, tiles.occupancy) == (2, 1) else 32  # the widest tiles' consumers spill below 240
    least_m = {"decoding": max(tiles.m // 4, 8), "mixed": 64, "transposed": 64, "fp8": tiles.m}[consumer]
    return Variant(
        consumer, decoder_name(projection, dtype) if consumer == "decoding" else "", packing.format,
        projection.format.bits, packing.block_out, packing.block_in, packing.extra_out,
        row_scales=cdiv(n_in, projection.format.input_block) if consumer in ("fp8", "mixed") else 0,
        is_float16=(problem.out_dtype if is_fp8 else dtype) == torch.float16,
        gate=gate_variant(gate and gate._replace(input_dtype=None)), rounds_gate_input=bool(gate and gate.input_dtype),
        pairing="adjacent" if is_fp8 and pairing == "interleaved" else pairing,
        rank=int(problem.update.rows.shape[1]) if problem.update else 0,
        next_bits=feeds.format.bits if feeds else 0, power_of_two=bool(feeds and feeds.format.input_power_of_two),
        n_in=n_in, width=problem.width, n_out=problem.n_out,
        m=tiles.m, n=n, k=tiles.k, steps=cdiv(n_in, tiles.k), tiles_n=cdiv(problem.n_out, n),
        side=side, boxes=boxes, box=side // boxes, consumers=consumers, stages=tiles.stages,
        consumer_registers=min((at_launch * (consumers + 1) - producer) // consumers // 8 * 8, 256),
        producer_registers=producer,
        # Each row count is a branch of its own. With one step they have no loop, and share their wgmma descriptors'
        # arithmetic. ptxas 12.8, which Triton 3.6 and 3.7 bring, then leaves a part of that in the wrong branch.
        least_m=least_m if n_in > tiles.k else tiles.m,
        group=tiles.group, top_k=int(problem.unsorted.expert_ids.shape[1]) if problem.kind is Kind.BY_SLOT else 0,
    )  # fmt: skip


def _matrices(projection: Projection, variant: Variant) -> Descriptor:
    """All experts' rows, one below the other, in the units that the consumer reads."""
    if variant.consumer == "transposed":  # a sum must meet zeros after its expert's last row
        values = projection.values.view(torch.int16)
        block = 1, variant.k, variant.box * variant.bits // 16
        return whole_descriptor(values, block, _layout(values, *block))
    values = projection.values if variant.consumer == "fp8" else projection.values.view(torch.int32)
    (n_experts, n_rows, width), together = values.shape, 2 if variant.pairing == "interleaved" else 1
    shape, box = (n_experts * n_rows // together, together * width), (variant.box, variant.k * width // variant.n_in)
    return Descriptor(values, shape, (shape[1], 1), box, _layout(values, *box))


def _outputs(out: Tensor, saved: Tensor | None, variant: Variant) -> list[Descriptor | None]:
    """The descriptors of `Outputs`."""
    rows, box = {"decoding": variant.m, "mixed": variant.m, "transposed": 32, "fp8": 64}[variant.consumer], variant.box
    result = ragged_descriptor(out, rows, box, _layout(out, 1, 1, rows, box))
    if saved is None:
        return [result, None, None]
    if variant.pairing == "interleaved":
        return [result, ragged_descriptor(saved, rows // 2, 2 * box, result.layout), None]
    sides = [saved, saved]
    if variant.pairing == "halves":
        sides = [saved.narrow(1, first, variant.n_out) for first in (0, variant.n_out)]
    return [result, *(ragged_descriptor(side, rows, box, result.layout) for side in sides)]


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


def launch_packed(problem: Problem, tiles: Tiles, consumer: str) -> Result:
    """Rows that the product before has not left in this kernel's form are staged first."""
    at_launch = min(_REGISTERS_PER_SM // (tiles.occupancy * (32 * tiles.warps + 128)) // 8 * 8, 168)
    variant, n_rows, like = _variant(problem, tiles, consumer, at_launch), problem.grouping.n_rows, problem.x.values
    rounds = variant.next_bits > 0 and consumer == "fp8"
    out = empty(like, (n_rows, variant.n_out), torch.float8_e4m3fn if rounds else problem.out_dtype)
    out_scales = empty(like, (n_rows, variant.n_out // 128), torch.float32) if rounds else None
    saved = empty(like, (n_rows, variant.width)) if problem.save else None
    if problem.zero_rest:
        zero_rest(out, problem.sorted.slices)
    if saved is not None:  # it leaves the operator
        zero_rest(saved, problem.sorted.slices)
    x, staged = (like, problem.x.staged) if problem.x.staged else stage(problem, in_e4m3=variant.row_scales > 0)
    (blocks, most_blocks), (result, *sides) = _blocks(problem, tiles.m), _outputs(out, saved, variant)
    launch(
        packed_matmul_kernel, (tiles.grid_size(most_blocks * variant.tiles_n, x), 1), result, out_scales, *sides,
        whole_descriptor(x, (tiles.m, tiles.k), _layout(x, tiles.m, tiles.k)), staged.scales,
        _matrices(problem.projection, variant), kernel_weights(problem.projection, problem.addends), problem.update,
        blocks, staged.counters.select(0, 1 if problem.x.staged else 0), problem.projection.shape[0], n_rows,
        *gate_constants(problem.gate), P=as_constants(variant), num_warps=4, maxnreg=at_launch,
    )  # fmt: skip
    handed_on = Staged(out_scales, staged.counters, staged.row_indx) if variant.next_bits else None
    return Result(Rows(out, staged=handed_on), saved, staged.row_indx)
