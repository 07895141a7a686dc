"""What the interpreter lacks to run `kernels/gemm/sm80`: its part of Gluon, and its few PTX instructions.

Layouts are ignored, since they change no value. A copy to shared memory can be read only after the wait for it.
"""

import importlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.runtime import interpreter, jit


def _prmt(a, b, selector):
    both, result = a.astype(np.uint64) | b.astype(np.uint64) << np.uint64(32), 0
    for place in range(4):
        nibble = selector >> 4 * place & 15
        byte = (both >> (8 * (nibble & 7)).astype(np.uint64)).astype(np.uint32) & 255
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _fma(dtype):
    def fma(*pairs):
        a, b, c = (torch.from_numpy(its.flatten().view(np.int32)).view(dtype).double() for its in pairs)
        return (a * b + c).to(dtype).view(torch.int32).numpy().view(np.uint32).reshape(pairs[0].shape)

    return fma


def _nan_if_equal(a, b, _):
    differences = a & 0x7FFF7FFF ^ b
    return np.where(differences & 0xFFFF, 0, 0xFFFF) | np.where(differences >> 16, 0, 0xFFFF0000)


_INSTRUCTIONS = {
    "{ .reg .b32 a; abs.f16x2 a, $1; set.eq.u32.f16x2 $0, a, $2; }": _nan_if_equal,
    "prmt.b32 $0, $1, $2, $3;": _prmt,
    "lop3.b32 $0, $1, $2, $3, 0xEA;": lambda a, b, c: a & b | c,
    "mov.b32 $0, {$1, $1};": lambda a: a * 0x10001,
    "fma.rn.bf16x2 $0, $1, $2, $3;": _fma(torch.bfloat16),
    "fma.rn.f16x2 $0, $1, $2, $3;": _fma(torch.float16),
}


def _inline_asm(builder, code, constraints, operands, *rest):
    result = _INSTRUCTIONS[code](*(its.data.view(f"u{its.data.itemsize}").astype(np.uint32) for its in operands))
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result.astype(np.uint32), tl.uint32))


class _Shared:
    def __init__(self, dtype, shape, layout=None, value=None):
        self.dtype, self.shape, self.value, self.stages = dtype, [int(size) for size in shape], value, {}

    def index(self, stage):
        stage = stage.__index__()
        assert 0 <= stage < self.shape[0]
        return self.stages.setdefault(stage, _Shared(self.dtype, self.shape[1:]))

    def store(self, value):
        assert (value.dtype, [int(size) for size in value.shape]) == (self.dtype, self.shape)
        self.value = value

    def load(self, layout):
        assert self.value is not None, "shared memory is read before the wait for its copy"
        return self.value

    def permute(self, order):
        return _Shared(self.dtype, self.shape[::-1], value=tl.permute(self.load(None), order))

    def _keep_alive(self):
        assert all(stage.value is not None for stage in self.stages.values()), "a copy outlives its shared memory"


class _Copies:
    def __init__(self):
        self.groups = [[]]

    def start(self, shared, pointers, mask):
        shared.value = None
        self.groups[-1].append((shared, tl.load(pointers, mask, other=0)))

    def commit_group(self):
        self.groups.append([])

    def wait_group(self, n_pending):
        while len(self.groups) > int(n_pending) + 1:
            for shared, value in self.groups.pop(0):
                shared.store(value)


class _Language:
    """In place of Gluon's."""

    allocate_shared_memory = _Shared
    arange = staticmethod(lambda start, end, layout: tl.arange(start, end))
    full = staticmethod(lambda shape, value, dtype, layout: tl.full(shape, value, dtype))
    convert_layout = staticmethod(lambda value, *how: value)
    to_tensor = staticmethod(lambda value: tl.full([], value, tl.int32))

    def __getattr__(self, name):
        return getattr(gl if name.endswith("Layout") else tl, name)


def _annotation(given, original=jit._normalize_ty):
    return "constexpr" if isinstance(given, str) and given == "gl.constexpr" else original(given)


def patches():
    copies = _Copies()
    names = {
        "gl": _Language(),
        "async_copy": copies,
        "copy_async": copies.start,
        "mma_v2": lambda *operands: tl.dot(*operands),
        "as_constants": lambda variant: variant,  # the interpreter takes plain ones
    }
    yield mock.patch.object(jit, "_normalize_ty", _annotation)
    yield mock.patch.object(interpreter.InterpreterBuilder, "create_inline_asm", _inline_asm)
    for file in ("launching", "forward", "transposed", "operands", "results"):
        module = importlib.import_module(f"safe_ragged.kernels.gemm.sm80.{file}")
        yield mock.patch.multiple(module, **{name: names[name] for name in names.keys() & vars(module)})
