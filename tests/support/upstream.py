"""Load whichever upstream is installed, with shims for an older Triton than its own, and run it without a GPU."""

import contextlib
import functools
import importlib.util
import inspect
import types
from unittest import mock

import torch

# The parameters through which upstream's matmul, reduce and swiglu kernels write.
_WRITTEN = {
    **dict.fromkeys(("_matmul", "_p_matmul", "_matmul_ogs", "_p_matmul_ogs"), ("YPtr", "YActualScale")),
    **dict.fromkeys(("_reduce", "_reduce_forward"), ("Y", "YMx", "YFlexActual")),
    "_reduce_grouped": ("Out", "OutMxScale", "OutActualScale"),
    "_swiglu": ("Out", "OutActualScale"),
}
OPAQUE = ("matmul", "matmul_ogs", "reduce", "swiglu")


def old_triton():
    """Whether this is Triton 3.6, on which `reduce` after 3.7, and with it split-K, compiles only with a shim."""
    import triton

    return triton.__version__.startswith("3.6")


@functools.cache
def load_upstream():
    """Return the `triton_kernels` package with its main modules imported, or None if it is not installed."""
    if not (importlib.util.find_spec("triton") and importlib.util.find_spec("triton_kernels")):
        return None
    import triton
    from triton.language import target_info

    if not hasattr(target_info, "is_hip_gfx1250"):
        target_info.is_hip_gfx1250 = triton.constexpr_function(_never)
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8):
        triton.JITFunction.def_file_line_number = triton.JITFunction.def_file_col_number = 1

    import triton_kernels

    for name in (*OPAQUE, "routing", "tensor", "topk"):
        if importlib.util.find_spec(f"triton_kernels.{name}"):
            importlib.import_module(f"triton_kernels.{name}")
    if old_triton() and "tl.cdiv(BLOCK_" in inspect.getsource(getattr(triton_kernels, "reduce", triton_kernels.topk)):
        triton_kernels.matmul.update_opt_flags_constraints({"split_k": 1})
        _fold_reduce_constants(triton_kernels.reduce.forward_specializations)
    return triton_kernels


def _never():
    return False


def _fold_reduce_constants(specializations):
    """Upstream's `reduce` sizes its tiles with `tl.cdiv`, whose result is no constant on Triton 3.6."""
    get = specializations.get

    def get_folded(**specs):
        module = get(**specs)
        kernel = module._reduce_forward
        if "tl.cdiv(BLOCK_" in kernel.src:
            kernel._unsafe_update_src(kernel.src.replace("tl.cdiv(BLOCK_", "triton.cdiv(BLOCK_"))
        return module

    specializations.get = get_folded


def snapshot(value):
    """`value` in a form that `==` compares exactly, with a tensor's dtype, shape, strides and bytes."""
    if isinstance(value, torch.Tensor):
        strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
        flat = value.detach().flatten().clone(memory_format=torch.contiguous_format)
        return value.dtype, tuple(value.shape), strides, flat.view(torch.uint8).cpu().numpy().tobytes()
    if isinstance(value, (tuple, list)):
        return [snapshot(item) for item in value]
    if hasattr(value, "storage"):  # up to 3.6, upstream gives its kernels the wrapper
        return snapshot(value.storage.data)
    if hasattr(value, "block_shape"):
        return snapshot([value.base.dtype, value.shape, value.strides, value.block_shape])
    return value


@contextlib.contextmanager
def recorded_launches(launches):
    """Run upstream's host code on CPU tensors as for an H100, and append each launch to `launches`.

    Its kernels do not run in Triton's interpreter. In their place a pattern is added to each output.
    """
    from triton.runtime.jit import JITFunction

    from tests.support.interpreter import pretend_gpu

    def launch(kernel, *args, grid, warmup, **kwargs):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        launches.append({"kernel": kernel.src, "grid": grid} | {n: snapshot(v) for n, v in arguments.items()})
        for name in _WRITTEN[kernel.__name__]:
            if (output := arguments[name]) is not None:
                output = output if isinstance(output, torch.Tensor) else output.storage.data
                output.copy_(output.float() + torch.arange(output.numel()).view(output.shape) * 5 % 13 + 1)

    properties = types.SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=227 * 1024)
    with (
        pretend_gpu(),
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(torch.cuda, "get_device_properties", lambda *device: properties),
        mock.patch.object(torch.cuda, "get_device_capability", lambda *device: (9, 0)),
        mock.patch.object(torch, "empty", torch.zeros),
    ):
        yield


def record_compat_launches(monkeypatch, package="triton_kernels"):
    """Put the calls from `compat` to upstream's matmul, reduce and swiglu under `recorded_launches`."""
    from safe_ragged.compat.upstream import copy_of

    launches, functions = [], copy_of(package).functions
    for name in functions.keys() & OPAQUE:
        monkeypatch.setitem(functions, name, recorded_launches(launches)(functions[name]))
    return launches
