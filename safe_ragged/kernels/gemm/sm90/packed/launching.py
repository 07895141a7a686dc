"""The launch of Hopper's kernel for packed matrices: its variant, its descriptors, and the form of its result."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl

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
from . import is_worth_gathering
from .formats import decoder_name, transposed_decoder_name
from .kernel import packed_matmul_kernel
from .producer import Blocks, Slots
from .staging import stage, staged_width
from .variant import Variant

_REGISTERS_PER_SM = 2**16


class _Consumer(NamedTuple):
    """What the launch must know of one."""

    has_own_boxes: bool
    """Whether each consumer has its own box of each side. If not, a side is one box."""
    takes_e4m3: bool
    stored_rows: int | None
    """The rows of one store, if not all of the tile's. In float32 there is room for half as many."""
    halvings: int
    """How often it halves the rows of a short tile."""


_CONSUMERS = {
    "decoding": _Consumer(has_own_boxes=True, takes_e4m3=False, stored_rows=None, halvings=2),
    "mixed": _Consumer(has_own_boxes=True, takes_e4m3=True, stored_rows=None, halvings=1),
    "fp8": _Consumer(has_own_boxes=False, takes_e4m3=True, stored_rows=64, halvings=0),
    "transposed": _Consumer(has_own_boxes=False, takes_e4m3=False, stored_rows=64, halvings=1),
}


def _layout(tensor: Tensor, *block: int) -> gl.NVMMASharedLayout:
    """Shared memory for a block, swizzled as widely as its rows allow."""
    return gl.NVMMASharedLayout(min(block[-1] * tensor.element_size(), 128), 8 * tensor.element_size(), len(block))


def _hands_on(problem: Problem, consumer: str) -> bool:
    """Whether the result can be left in the form that `stage` would give it for the next product."""
    if (feeds := problem.feeds) is None:
        return False
    if consumer == "fp8":  # the buffer for e4m3 is too small for the gate's input
        return feeds.format.input_block == 128 and problem.n_out % 128 == 0 and not problem.save
    return not feeds.format.input_block


def _variant(problem: Problem, tiles: Tiles, consumer: str, at_launch: int) -> Variant:
    """Each thread has `at_launch` registers, until the producer gives most of its own to the consumers."""
    projection, gate, n_in, its = problem.projection, problem.gate, problem.n_in, _CONSUMERS[consumer]
    packing, feeds = packing_of(projection, tiles.k, False), problem.feeds if _hands_on(problem, consumer) else None
    assert packing is not None
    dtype = problem.out_dtype if its.takes_e4m3 else problem.x.values.dtype
    consumers, side, pairing = tiles.warps // 4, tiles.n // 2, pairing_of(gate)
    n, boxes = tiles.n if pairing == "none" else side, consumers if its.has_own_boxes else 1
    gathers = tiles.m == 128 and is_worth_gathering(problem)
    # Beside the largest tiles, the producer keeps the least that it or the gatherer can work with.
    producer = 32 if (consumers, tiles.occupancy) != (2, 1) else 40 if gathers else 24
    name_of = transposed_decoder_name if problem.transposed else decoder_name
    return Variant(
        consumer, "" if its.takes_e4m3 else name_of(projection, dtype), packing.format,
        projection.format.bits, packing.block_out, packing.block_in, packing.extra_out,
        row_scales=cdiv(n_in, projection.format.input_block) if its.takes_e4m3 else 0,
        is_float16=dtype == torch.float16,
        gate=gate_variant(gate and gate._replace(input_dtype=None)), rounds_gate_input=bool(gate and gate.input_dtype),
        pairing="adjacent" if not its.has_own_boxes and pairing == "interleaved" else pairing,
        rank=int(problem.update.rows.shape[1]) if problem.update else 0,
        next_bits=feeds.format.bits if feeds else 0, power_of_two=bool(feeds and feeds.format.input_power_of_two),
        n_in=n_in, width=problem.width, n_out=problem.n_out,
        m=tiles.m, n=n, span=cdiv(tiles.m, BLOCK_SIZES[-1]), k=tiles.k, steps=cdiv(n_in, tiles.k),
        tiles_n=cdiv(problem.n_out, n), side=side, boxes=boxes, box=side // boxes, consumers=consumers,
        stages=tiles.stages,
        consumer_registers=min((at_launch * (consumers + 1) - producer) // consumers // 8 * 8, 256),
        producer_registers=producer,
        # Each row count is a branch of its own. With one step they have no loop, and share their wgmma descriptors'
        # arithmetic. ptxas 12.8, which Triton 3.6 and 3.7 bring, then leaves a part of that in the wrong branch.
        least_m=max(tiles.m >> its.halvings, 8) if n_in > tiles.k else tiles.m,
        gathers=gathers, row_width=staged_width(problem, its.takes_e4m3), group=tiles.group,
        top_k=int(problem.unsorted.expert_ids.shape[1]) if problem.kind is Kind.BY_SLOT else 0,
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
    rows, box = _CONSUMERS[variant.consumer].stored_rows or variant.m, variant.box
    rows //= cdiv(out.element_size(), 2)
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
    projection, rounds = problem.projection, variant.next_bits > 0 and consumer == "fp8"
    out = empty(like, (n_rows, variant.n_out), torch.float8_e4m3fn if rounds else problem.out_dtype)
    out_scales = empty(like, (n_rows, variant.n_out // 128), torch.float32) if rounds else None
    saved = empty(like, (n_rows, variant.width)) if problem.save else None
    if problem.zero_rest:
        zero_rest(out, problem.sorted.slices)
    if saved is not None:  # it leaves the operator
        zero_rest(saved, problem.sorted.slices)
    in_e4m3 = _CONSUMERS[consumer].takes_e4m3
    x, staged = (like, problem.x.staged) if problem.x.staged else stage(problem, in_e4m3, variant.gathers)
    (blocks, most_blocks), (result, *sides) = _blocks(problem, tiles.m // variant.span), _outputs(out, saved, variant)
    launch(
        packed_matmul_kernel, (tiles.grid_size(most_blocks * variant.tiles_n, x), 1), result, out_scales, *sides,
        whole_descriptor(x, (tiles.m, tiles.k), _layout(x, tiles.m, tiles.k)), staged.scales,
        *((x, problem.gather) if variant.gathers else (None, None)),
        _matrices(projection, variant), projection.linear and _matrices(projection.linear, variant),
        kernel_weights(projection, problem.addends), problem.update, blocks,
        staged.counters.select(0, 1 if problem.x.staged else 0), projection.shape[0], n_rows,
        *gate_constants(problem.gate), P=as_constants(variant), num_warps=4, maxnreg=at_launch,
    )  # fmt: skip
    handed_on = Staged(out_scales, staged.counters, staged.row_indx) if variant.next_bits else None
    return Result(Rows(out, staged=handed_on), saved, staged.row_indx)
