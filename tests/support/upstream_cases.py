"""Calls of the installed upstream's matmul, reduce and swiglu. `CASES` maps "function-name" to a maker of arguments."""

import dataclasses
import inspect

import torch
import triton_kernels as tk
from triton_kernels.numerics import InFlexData, OutFlexData
from triton_kernels.numerics_details import mxfp
from triton_kernels.tensor import wrap_torch_tensor
from triton_kernels.tensor_details import layout

from safe_ragged import make_ragged_tensor_metadata
from safe_ragged.compat.upstream import found
from tests.support.upstream_block import HAS_OGS, HAS_ROUTING, MATMUL, fused_swiglu, mx_config, random_mxfp4

SIZES, ROWS, K, N = [3, 0, 17, 6], 26, 128, 256
FP8 = torch.float8_e4m3fn
NAME = found.matmul_name
A, B, C, C_SCALE = ("x", "w", "y", "out_scale") if HAS_OGS else ("a", "b", "c", "c_mx_scale")
Config = MATMUL.PrecisionConfig
WITHOUT_SPLIT_K = Config(enforce_bitwise_invariance=True)  # whose heuristic divides by the row count


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def dense(a, b, **options):
    return {A: a, B: b, "bias": None} | options


def metadata_of(sizes=SIZES):
    return make_ragged_tensor_metadata(torch.tensor(sizes), ROWS)


def routing_data(sizes=SIZES, k=1):
    hist = torch.tensor(sizes, dtype=torch.int32)
    return MATMUL.RoutingData(
        None, hist, 4, k, found.compute_expt_data(hist, 4, ROWS) if HAS_ROUTING else metadata_of(sizes)
    )


def ragged(sizes=SIZES, **options):
    slices = {"routing_data": routing_data(sizes)} if HAS_OGS else {"a_ragged_metadata": metadata_of(sizes)}
    return dense(randn(ROWS, K), randn(4, K, N), **slices) | options


def indexed(k=2):
    slots = torch.randperm(ROWS, dtype=torch.int32)
    indices = {"gather_indx": slots // k, "scatter_indx": slots}
    if HAS_OGS:
        rows = slots.argsort().int()
        indices = {"gather_indx": MATMUL.GatherIndx(slots, rows), "scatter_indx": MATMUL.ScatterIndx(rows, slots)}
        indices["routing_data"] = routing_data(k=k)
    factors = {"betas": torch.rand(ROWS), "gammas": torch.rand(ROWS), "out_alpha": 0.5}
    return ragged(**{A: randn(ROWS // k, K)}, bias=torch.randn(4, N), **indices, **factors)


def mxfp4(swizzled=False, bare=False):
    b, scales = random_mxfp4(4, K, N, torch.get_default_device(), swizzled)
    if bare:
        b, scales = b.storage.data, scales.storage.data
    return ragged(**{B: b}, precision_config=mx_config(scales))


def fp8():
    flex = MATMUL.FlexCtx(
        lhs_data=InFlexData(FP8, torch.tensor([0.5])),
        rhs_data=InFlexData(FP8, torch.tensor([0.25])),
        out_data=OutFlexData(FP8, expected_scale=torch.tensor([2.0]), actual_scale=torch.tensor([1e-3])),
    )
    config = Config(flex_ctx=flex, out_dtype=FP8, flexpoint_saturate_inf=True)
    return ragged(**{A: randn(ROWS, K, dtype=FP8), B: randn(4, N, K, dtype=FP8).mT}, precision_config=config)


def mx_output(wrap=lambda scales: scales, name="MXFP8", dtype=FP8, rows=ROWS, call=ragged):
    config = Config(**{C_SCALE: wrap(torch.zeros(rows, N // 32, dtype=torch.uint8))}, out_dtype=dtype)
    specs = MATMUL.FnSpecs(f"QUANTIZE_{name}", getattr(mxfp, f"quantize_{name.lower()}_fn"), ())
    return call() | {"precision_config": config, "epilogue": MATMUL.Epilogue(specs, effective_itemsize=6.0)}


def swizzled_output(is_ragged):
    def wrap(scales):
        # Enough blocks of 128 rows for each slice to start one.
        data = scales.new_zeros(1, len(SIZES), N // 128, 2, 256)
        swizzled = layout.BlackwellActMXScaleLayout(metadata_of() if is_ragged else None)
        return wrap_torch_tensor(data, shape=list(scales.shape), layout=swizzled)

    return mx_output(wrap, call=ragged if is_ragged else lambda: dense(randn(ROWS, K), randn(K, N)))


def accumulating():
    c = randn(ROWS, N)
    return ragged(**{f"{C}_acc_in": c, C: c})


def ragged_inner():
    if HAS_OGS:  # which needs each slice of one operand padded to its blocks
        inner = MATMUL.InnerRoutingData(routing_data(), block_k=16, x_is_padded=True)
        return dense(randn(32, 64), randn(ROWS, N), precision_config=WITHOUT_SPLIT_K, inner_routing_data=inner)
    return dense(randn(32, ROWS), randn(ROWS, N), a_ragged_metadata=metadata_of(), b_ragged_metadata=metadata_of())


def with_upstream_metadata():
    metadata = tk.tensor.make_ragged_tensor_metadata_torch(torch.tensor(SIZES, dtype=torch.int32), ROWS)
    if HAS_OGS:  # with a method for a histogram, as in vLLM
        return ragged(routing_data=MATMUL.RoutingData(None, metadata.block_sizes, 4, 1, metadata, 40))
    return ragged(a_ragged_metadata=dataclasses.replace(metadata, expected_slice_size=40))


def summed(**options):
    return {"x": randn(9, 4, 64), "dim": 1} | options


def masked_sum():
    return summed(mask=(torch.rand(9, 4, 1) < 0.6).expand(9, 4, 64), scale=torch.rand(9, 4, 1).expand(9, 4, 64))


def unpadded(n_rows):
    """The option of `reduce` that skips the other rows, from 3.7 on."""
    known = "unpadded_batch_size" in inspect.signature(tk.reduce.reduce).parameters
    return {"unpadded_batch_size": torch.tensor([n_rows], dtype=torch.int32)} if known else {}


def gated(**options):
    return {"a": randn(3, 5, 64), "alpha": 1.702, "precision_config": tk.swiglu.PrecisionConfig(7.0)} | options


def gated_with_scales():
    flex = tk.swiglu.FlexCtx(out_data=OutFlexData(FP8, torch.tensor([2.0]), torch.zeros(1)))
    return gated(a=randn(9, 256, dtype=FP8), precision_config=tk.swiglu.PrecisionConfig(None, flex))


_MATMULS = {
    "dense": lambda: dense(randn(ROWS, K), randn(K, N)),
    "batched": lambda: dense(randn(2, ROWS, K), randn(2, N, K).mT, precision_config=WITHOUT_SPLIT_K),
    "one_batch": lambda: dense(wrap_torch_tensor(randn(ROWS, K)), randn(1, K, N)),
    "empty": lambda: dense(randn(0, K), randn(K, N), precision_config=WITHOUT_SPLIT_K),
    "indexed": indexed,
    "swiglu": lambda: ragged(fused_activation=fused_swiglu(float("inf"))),
    "float32": lambda: ragged(precision_config=Config(out_dtype=torch.float32)),
    "fp8": fp8,
    "mxfp4": mxfp4,
    "mxfp4_bare": lambda: mxfp4(bare=True),
    "mxfp4_swizzled": lambda: mxfp4(swizzled=True),
    "mxfp8_output": lambda: mx_output(wrap_torch_tensor),
    "buffer": lambda: ragged([3, 0, 10, 5], precision_config=WITHOUT_SPLIT_K, **{C: randn(1, ROWS, N)}),
}
_OTHERS = {"swiglu-plain": gated, "swiglu-strided": lambda: gated(a=randn(5, 96)[:, :64])}
_OTHERS["swiglu-scales"] = gated_with_scales

if HAS_OGS:
    _MATMULS["one_slot"] = lambda: indexed(k=1)
else:
    _MATMULS["broadcast"] = lambda: dense(randn(ROWS, K), randn(2, K, N))
if HAS_ROUTING:
    _OTHERS["swiglu-routed"] = lambda: gated(a=randn(ROWS, 64), routing_data=routing_data())
else:
    _MATMULS |= {"accumulating": accumulating, "ragged_inner": ragged_inner, "their_metadata": with_upstream_metadata}
    _OTHERS |= {
        "reduce-plain": lambda: summed(dim=-3, y_dtype=torch.float32),
        "reduce-masked": masked_sum,
        "reduce-buffer": lambda: summed(y=randn(9, 64), **unpadded(5)),
        "reduce-swiglu": lambda: summed(postprocess_fn1=tk.reduce.PostprocessFn(fused_swiglu().specs, (1.702, 7.0))),
        "reduce-mx_output": lambda: summed(y_has_mx=True, y_dtype=FP8),
    }
if hasattr(mxfp, "quantize_mxfp4_fn"):
    _MATMULS["mxfp4_output"] = lambda: mx_output(name="MXFP4", dtype=torch.uint8)
HAS_SWIZZLED_OUTPUT = not HAS_OGS and "Y_MX_SCALE_LAYOUT" in MATMUL._matmul.arg_names
if HAS_SWIZZLED_OUTPUT:
    _MATMULS |= {"swizzled_output": lambda: swizzled_output(False), "ragged_output": lambda: swizzled_output(True)}

CASES = {f"{NAME}-{name}": case for name, case in _MATMULS.items()} | _OTHERS
