"""What the consumers of Hopper's packed kernel do with a tile's sums: LoRA's update, the biases, the gate's input."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from ....gates import activation
from ..pipeline import reinterpret
from .variant import row_pointers, weight_rows


@gluon.constexpr_function
def sum_layout(width):
    """Of the sums of a product in 16 bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def fill_rows(tile, M: gl.constexpr):
    """Repeat the rows up to `M`. The store clips them."""
    if tile.shape[0] < M:
        return fill_rows(gl.join(tile, tile).permute([2, 0, 1]).reshape([2 * tile.shape[0], tile.shape[1]]), M)
    else:
        return tile


@gluon.jit
def cut_rows(tile, M: gl.constexpr):
    """Into a tuple of tiles with `M` rows."""
    if tile.shape[0] == M:
        return (tile,)
    else:
        first, second = gl.split(tile.reshape([2, tile.shape[0] // 2, tile.shape[1]]).permute([1, 2, 0]))
        return cut_rows(first, M) + cut_rows(second, M)


@gluon.jit
def update_lanes(M: gl.constexpr, N: gl.constexpr):
    """The rows and the columns of sums `[M, N]`, in the layouts that `add_update` takes its pointers in."""
    left = gl.arange(0, M, gl.SliceLayout(1, gl.DotOperandLayout(0, sum_layout(N), 2)))
    return left, gl.arange(0, N, gl.SliceLayout(1, gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])))


@gluon.jit
def update_rows(update, tile, lanes, P: gl.constexpr):
    """Pointers to the rank-wide rows of a tile, and their stride along the rank."""
    return update.rows + (tile.start + gl.minimum(lanes, tile.height - 1)).to(gl.int64) * P.rank, 1


@gluon.jit
def update_columns(update, tile, columns, P: gl.constexpr):
    """The same for columns of the second factor."""
    return update.factor + tile.expert.to(gl.int64) * (P.rank * P.width) + columns, P.width


@gluon.jit
def _load_ranks(operand, first, P: gl.constexpr):
    Start, stride = operand
    ranks = first + gl.arange(0, 16, gl.SliceLayout(0, Start.type.layout.parent))[None, :]
    return gl.load(Start[:, None] + ranks.to(gl.int64) * stride, mask=ranks < P.rank, other=0)


@gluon.jit
def add_update(sums, buffer, left, right, P: gl.constexpr):
    """Add `left @ right.T`, which are `update_rows` and `update_columns` in either order.

    The right operand goes through the buffer for results.
    """
    N: gl.constexpr = sums.shape[1]
    DTYPE: gl.constexpr = left[0].dtype.element_ty
    SHAPE: gl.constexpr = [buffer.numel * buffer.dtype.primitive_bitwidth // (256 * N), N, 16]
    staged = reinterpret(buffer, DTYPE, SHAPE, gl.NVMMASharedLayout(32, 16, 2)).index(0)
    total = gl.convert_layout(sums, sum_layout(N), True)
    for first in range(0, P.rank, 16):
        in_registers, to_stage = _load_ranks(left, first, P), _load_ranks(right, first, P)
        tma.store_wait(0)
        staged.store(to_stage)
        fence_async_shared()
        total = warpgroup_mma(in_registers, staged.permute([1, 0]), total)
    return gl.convert_layout(total, sums.type.layout, True)


@gluon.constexpr_function
def _round_pair(is_float16):
    if is_float16:
        code = "{ .reg .b32 a; .reg .b16 low, high; cvt.rn.f16x2.f32 a, $3, $2; mov.b32 {low, high}, a;"
        return code + "cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return "{ .reg .b32 a; cvt.rn.bf16x2.f32 a, $3, $2; shl.b32 $0, a, 16; and.b32 $1, a, 0xFFFF0000; }"


@gluon.jit
def rounded(tile, P: gl.constexpr):
    """To 16 bits and back, in pairs. Triton would convert single numbers, at an eighth of the rate."""
    return gl.inline_asm_elementwise(_round_pair(P.is_float16), "=r,=r,r,r", [tile], gl.float32, True, 2)


@gluon.jit
def activate(gating, linear, operands, P: gl.constexpr):
    if P.rounds_gate_input:
        gating, linear = rounded(gating, P), rounded(linear, P)
    return activation(gating, linear, operands.alpha, operands.limit, P.gate)


@gluon.jit
def _add(first, second, stack, index, tile, lanes, P: gl.constexpr):
    Sides = [row_pointers(stack, index, weight_rows(tile.column, lanes, side, P)) for side in (0, 1)]
    return first + gl.load(Sides[0]).to(gl.float32)[None, :], second + gl.load(Sides[1]).to(gl.float32)[None, :]


@gluon.jit
def add_biases(first, second, w, tile, lanes, P: gl.constexpr):
    """To the two sides of a tile, `[rows, lanes]`."""
    if w.addends is not None:
        first, second = _add(first, second, w.addends, tile.start, tile, lanes, P)
    if w.bias is not None:
        first, second = _add(first, second, w.bias, tile.expert, tile, lanes, P)
    return first, second
