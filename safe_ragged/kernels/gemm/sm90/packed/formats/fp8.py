"""FP8's codes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_WIDEN = gl.constexpr(
    "{ .reg .b16 low, high, a, b; .reg .b32 pair; mov.b32 {low, high}, $4;"
    "cvt.rn.f16x2.e4m3x2 pair, low; mov.b32 {a, b}, pair; cvt.f32.f16 $0, a; cvt.f32.f16 $2, b;"
    "cvt.rn.f16x2.e4m3x2 pair, high; mov.b32 {a, b}, pair; cvt.f32.f16 $1, a; cvt.f32.f16 $3, b; }"
)


@gluon.jit
def values(words):
    return gl.inline_asm_elementwise(_WIDEN, "=r,=r,=r,=r,r", [words], (gl.float32,) * 4, True, 1)
