"""One projection on Hopper: the kernel that gives each warp its role, and its launch."""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ...formats import Gate, n_blocks
from ...weights import Projection
from ..gemm.gates import pairing_of
from ..gemm.tiles import Tiles, grid_size
from ..gemm.weights import kernel_weights
from ..runtime import Descriptor, cdiv, empty, launch, ragged_descriptor, whole_descriptor
from . import eight_bit, four_bit
from .pipeline import Blocks, Slots, Variant, next_place, produce

_REGISTERS_PER_SM = 2**16


@gluon.jit
def _consumer(Out, buffer, ring, operands, ME: gl.constexpr, P: gl.constexpr):
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    expert, start, height, n = next_place(ring, stage, phase)
    while height > 0:
        place = expert, start, height, n
        if P.format == "fp8":
            stage, phase = eight_bit.consume(Out, buffer, ring, stage, phase, place, operands, ME, P)
        else:
            stage, phase = four_bit.consume(Out, buffer, ring, stage, phase, place, operands, ME, P, P.m)
        expert, start, height, n = next_place(ring, stage, phase)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["n_experts", "n_rows"])
def hopper_matmul_kernel(
    Out, OutScales, X, XScales, Matrices, w, blocks, Counter, n_experts, n_rows, alpha, limit,
    P: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    rows = gl.allocate_shared_memory(X.dtype, [P.stages, P.m, P.k], X.layout)
    BOX: gl.constexpr = Matrices.block_type.shape
    weights = gl.allocate_shared_memory(Matrices.dtype, [P.stages * 2 * P.boxes, BOX[0], BOX[1]], Matrices.layout)
    full = gl.allocate_shared_memory(gl.int64, [P.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [P.stages, 1], mbarrier.MBarrierLayout())
    places = gl.allocate_shared_memory(gl.int32, [4 * P.stages, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for i in gl.static_range(P.stages):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(empty.index(i), count=P.consumers)
    fence_async_shared()

    ring, operands = (rows, weights, full, empty, places), (w, XScales, OutScales, alpha, limit)
    first = gl.allocate_shared_memory(Out.dtype, Out.block_type.shape, Out.layout)
    if P.consumers == 1:
        gl.warp_specialize([
            (_consumer, (Out, first, ring, operands, gl.constexpr(0), P)),
            (produce, (X, Matrices, w, ring, blocks, Counter, n_experts, n_rows, P, OVERLAP)),
        ], [1], [P.producer_registers])  # fmt: skip
    else:
        second = gl.allocate_shared_memory(Out.dtype, Out.block_type.shape, Out.layout)
        gl.warp_specialize([
            (_consumer, (Out, first, ring, operands, gl.constexpr(0), P)),
            (_consumer, (Out, second, ring, operands, gl.constexpr(1), P)),
            (produce, (X, Matrices, w, ring, blocks, Counter, n_experts, n_rows, P, OVERLAP)),
        ], [4, 1], [P.consumer_registers, P.producer_registers])  # fmt: skip


def _layout(tensor: Tensor, *block: int) -> Any:
    """Shared memory for a block, swizzled as widely as its rows allow."""
    return gl.NVMMASharedLayout(min(block[-1] * tensor.element_size(), 128), 8 * tensor.element_size(), len(block))


def _registers(tiles: Tiles) -> tuple[int, int, int]:
    """For each thread at the launch, and for a consumer's and the producer's once that has given up the others."""
    consumers = tiles.warps // 4
    producer = 24 if (consumers, tiles.occupancy) == (2, 1) else 32  # the widest tiles' consumers spill below 240
    at_launch = min(_REGISTERS_PER_SM // (tiles.occupancy * 128 * (consumers + 1)) // 8 * 8, 168)
    return at_launch, min((at_launch * (consumers + 1) - producer) // consumers // 8 * 8, 256), producer


def _variant(projection: Projection, gate: Gate | None, tiles: Tiles, dtype: torch.dtype, top_k: int) -> Variant:
    (_, n_in, width), format, consumers, side = projection.shape, projection.format, tiles.warps // 4, tiles.n // 2
    n_out, n, boxes = width // 2 if gate else width, side if gate else tiles.n, 1 if format.name == "fp8" else consumers
    # Each row count is a branch of its own. With one step they have no loop, and share their wgmma descriptors'
    # arithmetic. ptxas 12.8, which Triton 3.6 and 3.7 bring, then leaves a part of that in the wrong branch.
    least_m = max(tiles.m // 4, 8) if n_in > tiles.k else tiles.m
    return Variant(
        format.name, *format.block, format.input_power_of_two, dtype == torch.float16, gate.kind if gate else None,
        pairing_of(gate), n_in, n_out, tiles.m, n, tiles.k, cdiv(n_in, tiles.k), cdiv(n_out, n),
        side, boxes, side // boxes, consumers, tiles.stages, *_registers(tiles)[1:],
        least_m, tiles.group, top_k,
    )  # fmt: skip


def _matrices(projection: Projection, variant: Variant) -> Descriptor:
    """All experts' rows, one below the other. Four-bit codes go in words."""
    values = projection.values if variant.format == "fp8" else projection.values.view(torch.int32)
    (n_experts, n_rows, width), together = values.shape, 2 if variant.pairing == "interleaved" else 1
    shape, block = (n_experts * n_rows // together, together * width), (variant.box, variant.k * width // variant.n_in)
    return Descriptor(values, shape, (shape[1], 1), block, _layout(values, *block))


def project(
    x: Tensor,
    x_scales: Tensor | None,
    projection: Projection,
    blocks: Blocks | Slots,
    counters: Tensor,
    gate: Gate | None,
    dtype: torch.dtype,
    tiles: Tiles,
) -> tuple[Tensor, Tensor | None]:
    """Return the rows and their scales. After a gate they have the form of `stage_rows`, and else `dtype`.

    It must come straight after the launch that wrote `x`.
    """
    n_rows, n_experts = x.shape[0], projection.shape[0]
    variant = _variant(projection, gate, tiles, dtype, int(blocks.ids.shape[1]) if isinstance(blocks, Slots) else 0)
    is_fp8 = x_scales is not None
    out = empty(x, (n_rows, variant.n_out), x.dtype if gate else dtype)
    out_scales = empty(x, (n_rows, variant.n_out // 128), torch.float32) if gate and is_fp8 else None
    stored = 64 if is_fp8 else variant.m, variant.box
    most_blocks = n_rows if variant.top_k else n_blocks(n_experts, n_rows, variant.m)
    gate_constants, counter = gate[1:] if gate else (0.0, 0.0), counters.select(0, 0 if gate else 1)
    launch(
        hopper_matmul_kernel, (grid_size(most_blocks * variant.tiles_n, tiles, x), 1),
        ragged_descriptor(out, *stored, _layout(out, 1, 1, *stored)), out_scales,
        whole_descriptor(x, (variant.m, variant.k), _layout(x, variant.m, variant.k)), x_scales,
        _matrices(projection, variant), kernel_weights(projection), blocks, counter, n_experts, n_rows,
        *gate_constants, P=Variant(*map(gl.constexpr, variant)), num_warps=4, maxnreg=_registers(tiles)[0],
    )  # fmt: skip
    return out, out_scales
