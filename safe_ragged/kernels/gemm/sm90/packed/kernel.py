"""Hopper's kernel for packed matrices, which is persistent and warp-specialised.

    warps 0 to 3    a consumer (`decoding`, `mixed`, `fp8` or `transposed`): decodes, multiplies with wgmma, and stores
    warps 4 to 7    in the larger tiles, a second consumer
    one more warp   the producer: takes tiles from a counter, and starts TMA copies of their rows and weights
    two more warps  in the tall tiles of a layer's tokens, the `gatherer`, which then brings the rows

Shared memory holds the `Pipeline`, whose stage is `[m, k]` rows and the packed `[box, k]` boxes of a tile's two sides,
and a buffer for each consumer's results. `pipeline` tells what its barriers guard. Scales, biases and LoRA's operands
are loaded by the consumers, straight from global memory.

The kernel before it must be one of ours that writes only rows and the counter. The routing is older than that, and so
the producer reads it, and the first weights, before it waits for that kernel.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..pipeline import await_tile, first_cursor, make_barriers, make_pipeline, skip
from . import decoding, fp8, gatherer, mixed, transposed
from .producer import produce
from .variant import Operands, Outputs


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
    """Unless they share their columns, the second consumer may have none in the last tile of a row."""
    HAS_IDLE_TILES: gl.constexpr = P.consumer != "fp8" and (P.tiles_n - 1) * P.n + ME * P.box >= P.n_out
    at = first_cursor(False)
    tile = await_tile(pipeline, at)
    while tile.height > 0:
        if HAS_IDLE_TILES and tile.column + ME * P.box >= P.n_out:
            at = skip(pipeline, at, P.steps)
        else:
            at = _consume(outputs, buffer, pipeline, at, tile, operands, ME, P, P.m)
        tile = await_tile(pipeline, at)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["n_experts", "n_rows"])
def packed_matmul_kernel(
    Out, OutScales, SavedLeft, SavedRight, X, XScales, Tokens, TokenOf, Matrices, Linear, w, update, blocks, Counter,
    n_experts, n_rows, alpha, limit, P: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    rows = gl.allocate_shared_memory(X.dtype, [P.stages, P.m, P.k], X.layout)
    BOX: gl.constexpr = Matrices.block_type.shape
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(Matrices.layout.swizzle_byte_width, Matrices.layout.element_bitwidth, 2)
    weights = gl.allocate_shared_memory(Matrices.dtype, [P.stages * 2 * P.boxes, BOX[-2], BOX[-1]], LAYOUT)
    if P.gathers:
        opened = make_barriers(P.stages, 1)
    else:
        opened: gl.constexpr = None  # type: ignore[no-redef]
    pipeline = make_pipeline(rows, weights, P.stages, 1 + P.gathers * 32 * gatherer.WARPS, P.consumers)
    outputs, operands = Outputs(Out, OutScales, SavedLeft, SavedRight), Operands(w, XScales, update, alpha, limit)
    first = gl.allocate_shared_memory(Out.dtype, Out.block_type.shape, Out.layout)
    if P.consumers == 1:
        gl.warp_specialize([
            (_consumer, (outputs, first, pipeline, operands, gl.constexpr(0), P)),
            (produce, (X, Matrices, Linear, w, pipeline, opened, blocks, Counter, n_experts, n_rows, P, OVERLAP)),
        ], [1], [P.producer_registers])  # fmt: skip
    elif not P.gathers:
        second = gl.allocate_shared_memory(Out.dtype, Out.block_type.shape, Out.layout)
        gl.warp_specialize([
            (_consumer, (outputs, first, pipeline, operands, gl.constexpr(0), P)),
            (_consumer, (outputs, second, pipeline, operands, gl.constexpr(1), P)),
            (produce, (X, Matrices, Linear, w, pipeline, opened, blocks, Counter, n_experts, n_rows, P, OVERLAP)),
        ], [4, 1], [P.consumer_registers, P.producer_registers])  # fmt: skip
    else:
        second = gl.allocate_shared_memory(Out.dtype, Out.block_type.shape, Out.layout)
        gl.warp_specialize([
            (_consumer, (outputs, first, pipeline, operands, gl.constexpr(0), P)),
            (_consumer, (outputs, second, pipeline, operands, gl.constexpr(1), P)),
            (gatherer.gather, (Tokens, TokenOf, pipeline, opened, P, OVERLAP)),
            (produce, (X, Matrices, Linear, w, pipeline, opened, blocks, Counter, n_experts, n_rows, P, OVERLAP)),
        ], [4, gatherer.WARPS, 1], [P.consumer_registers, P.producer_registers, P.producer_registers])  # fmt: skip
