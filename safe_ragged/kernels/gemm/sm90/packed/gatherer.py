"""Two more warps of Hopper's packed kernel, which fetch each sorted row from its token, since TMA cannot gather.

They spare the tall tiles a copy of every token for each of its slots. The producer still finds the tiles and brings the
weights.

    opened[stage]   the producer arrives when the stage is free and has its tile; these warps wait before they fill it
    full[stage]     each of their threads also arrives, when its copies have landed
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from ....runtime.dependent import await_inputs
from ..pipeline import advance, copy_async, first_cursor, read_tile, reinterpret

WARPS = gl.constexpr(2)
_PIECE = gl.constexpr(32)  # rows. A thread has no registers for the addresses of more.


@gluon.jit
def await_stage(pipeline, at, P: gl.constexpr):
    """For a consumer. What `cp.async` wrote must be made visible to wgmma, which also waits for the thread's loads."""
    mbarrier.wait(pipeline.full.index(at.stage), at.phase)
    if P.gathers:
        fence_async_shared()


@gluon.jit
def _copy_step(Tokens, sources, pipeline, at, height, step, P: gl.constexpr):
    """A stage's rows lie in panels that are 128 bytes wide. Those past the tile's last piece keep what they held."""
    BITS: gl.constexpr = Tokens.dtype.element_ty.primitive_bitwidth
    WIDTH: gl.constexpr = 1024 // BITS
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, WIDTH // 8], [4, 8], [WARPS, 1], [1, 0])
    SHAPE: gl.constexpr = [P.k // WIDTH * P.m // _PIECE, _PIECE, WIDTH]
    pieces = reinterpret(
        pipeline.rows.index(at.stage), Tokens.dtype.element_ty, SHAPE, gl.NVMMASharedLayout(128, BITS, 2)
    )
    columns = step * P.k + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    for piece in range(gl.cdiv(height, _PIECE)):
        tokens = sources.index(piece).load(gl.SliceLayout(1, LAYOUT)).to(gl.int64)
        Rows = Tokens + columns + tokens[:, None] * P.row_width
        for panel in gl.static_range(P.k // WIDTH):
            exists = None if P.row_width % P.k == 0 else columns < P.row_width - panel * WIDTH
            box = pieces.index(panel * (P.m // _PIECE) + piece)
            copy_async(box, Rows + panel * WIDTH, mask=exists, cache_modifier=".cg")


@gluon.jit
def _await_tile(pipeline, opened, at):
    mbarrier.wait(opened.index(at.stage), at.phase)
    return read_tile(pipeline, at)


@gluon.jit
def gather(Tokens, TokenOf, pipeline, opened, P: gl.constexpr, OVERLAP: gl.constexpr):
    """`Tokens` is dense, and `TokenOf` comes from our own sort."""
    await_inputs(OVERLAP)
    whole = gl.allocate_shared_memory(gl.int32, [P.m], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    sources = reinterpret(whole, gl.int32, [P.m // _PIECE, _PIECE], whole.layout)
    lanes, at = gl.arange(0, P.m, gl.BlockedLayout([1], [32], [WARPS], [0])), first_cursor(False)
    tile = _await_tile(pipeline, opened, at)
    while tile.height > 0:
        whole.store(gl.load(TokenOf + tile.start + lanes, mask=lanes < tile.height, other=0))
        for step in range(P.steps):
            mbarrier.wait(opened.index(at.stage), at.phase)
            _copy_step(Tokens, sources, pipeline, at, tile.height, step, P)
            async_copy.mbarrier_arrive(pipeline.full.index(at.stage), increment_count=False)
            at = advance(pipeline, at)
        tile = _await_tile(pipeline, opened, at)
    async_copy.mbarrier_arrive(pipeline.full.index(at.stage), increment_count=False)
    mbarrier.wait(pipeline.full.index(at.stage), at.phase)  # a warp must outlive its copies
