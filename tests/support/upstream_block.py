"""An MoE block in the shape of gpt-oss-20b's, written only against the installed upstream. Call `load_upstream` first.

Functions are looked up in upstream's modules on each call, so one block serves before and after `compat.patch()`.
"""

import dataclasses

import torch
import triton_kernels as tk
from triton_kernels.tensor_details import layout

WEIGHT_FORMATS = ("bf16", "mxfp4")
HAS_OGS = hasattr(tk, "matmul_ogs")
HAS_ROUTING = hasattr(tk, "routing")
MATMUL = tk.matmul_ogs if HAS_OGS else tk.matmul
CONFIG_FIELDS = {field.name for field in dataclasses.fields(MATMUL.PrecisionConfig)}


def _converted(tensor, target):
    """Up to 3.6 a layout is a class with its options, and from 3.7 on an object."""
    return (
        tk.tensor.convert_layout(tensor, target[0], **target[1])
        if HAS_OGS
        else tk.tensor.convert_layout(tensor, target)
    )


def random_mxfp4(n_experts, n_in, n_out, device, swizzled=True):
    """Return `[experts, in, out]` weights and their scales, in upstream's wrappers, with a variance near 1 / in."""
    values = torch.randint(0, 256, (n_experts, n_out, n_in // 2), dtype=torch.uint8, device=device)
    exponent = 127 - (n_in.bit_length() + 3) // 2
    scales = torch.randint(exponent - 1, exponent + 1, (n_experts, n_out, n_in // 32), dtype=torch.uint8, device=device)
    values, scales = tk.tensor.wrap_torch_tensor(values.mT, dtype=tk.tensor.FP4), tk.tensor.wrap_torch_tensor(scales.mT)
    if swizzled:
        axis = 1 if HAS_OGS else -2
        values = _converted(values, layout.make_default_matmul_mxfp4_w_layout(mx_axis=axis))
        scales = _converted(scales, layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=axis))
        # On Hopper, upstream's kernel reads 64 bytes past them unless `n_in` is a multiple of 128, in eager mode too.
        storage = scales.storage.data.untyped_storage()
        storage.resize_(storage.nbytes() + 64)
    return values, scales


def mx_config(scales):
    """The `PrecisionConfig` of weights with these MX scales."""
    if HAS_OGS:
        return MATMUL.PrecisionConfig(weight_scale=scales)
    block = {"b_microblock_size": 32} if "b_microblock_size" in CONFIG_FIELDS else {}
    return MATMUL.PrecisionConfig(b_mx_scale=scales, **block)


def fused_swiglu(limit=7.0):
    """gpt-oss's activation, for a matmul."""
    specs = "swiglu", tk.swiglu.swiglu_fn, ("alpha", "limit")
    if HAS_ROUTING:
        return MATMUL.FusedActivation(MATMUL.FnSpecs(*specs), (1.702, limit), 2)
    return MATMUL.FusedActivation(MATMUL.FnSpecs(*specs, reduction_n=2), (1.702, limit))


def ogs_routing(logits, k):
    """The `RoutingData`, `GatherIndx` and `ScatterIndx` that `matmul_ogs` takes."""
    if HAS_ROUTING:
        return tk.routing.routing(logits, k)
    chosen = tk.topk.topk(logits, k)
    order = chosen.mask_metadata
    slots, rows = order.col_sorted_indx, order.row_sorted_indx
    metadata = tk.tensor.make_ragged_tensor_metadata(order.col_sum, slots.shape[0])
    data = MATMUL.RoutingData(chosen.vals.flatten()[slots], metadata.slice_sizes, logits.shape[1], k, metadata)
    return data, MATMUL.GatherIndx(slots, rows), MATMUL.ScatterIndx(rows, slots)


def _matmul(*args, **kwargs):
    return (MATMUL.matmul_ogs if HAS_OGS else MATMUL.matmul)(*args, **kwargs)


class Projection(torch.nn.Module):
    """The random weights of one ragged matmul."""

    def __init__(self, weights, n_experts, n_in, n_out, device):
        super().__init__()
        self.bias = 0.1 * torch.randn(n_experts, n_out, device=device)
        if weights == "mxfp4":
            self.weight, scales = random_mxfp4(n_experts, n_in, n_out, device)
            self.precision = mx_config(scales)
        else:
            self.weight = torch.randn(n_experts, n_in, n_out, dtype=torch.bfloat16, device=device).mul_(n_in**-0.5)
            self.precision = MATMUL.PrecisionConfig()

    def forward(self, x, metadata, **options):
        return _matmul(x, self.weight, self.bias, metadata, precision_config=self.precision, **options)


class UpstreamBlock(torch.nn.Module):
    """Router, top-k, metadata, two ragged matmuls with a clamped SwiGLU between them, and the sum over k."""

    def __init__(self, weights, device, n_experts=32, k=4, hidden=2880, inner=2880):
        super().__init__()
        self.k = k
        self.router = torch.randn(hidden, n_experts, dtype=torch.bfloat16, device=device) * hidden**-0.5
        self.up = Projection(weights, n_experts, hidden, 2 * inner, device)
        self.down = Projection(weights, n_experts, inner, hidden, device)

    def forward(self, x):
        n_tokens, hidden = x.shape
        logits = _matmul(x, self.router, None)
        if HAS_OGS:
            data, gather, scatter = ogs_routing(logits, self.k)
            rows = self.up(x, data, gather_indx=gather, fused_activation=fused_swiglu())
            return self.down(rows, data, scatter_indx=scatter, gammas=data.gate_scal)
        chosen = tk.topk.topk(logits, self.k)
        slots = chosen.mask_metadata.col_sorted_indx
        metadata = tk.tensor.make_ragged_tensor_metadata(chosen.mask_metadata.col_sum, n_tokens * self.k)
        rows = self.up(x, metadata, gather_indx=slots // self.k, fused_activation=fused_swiglu())
        rows = self.down(rows, metadata, scatter_indx=slots, gammas=chosen.vals.flatten()[slots])
        return tk.reduce.reduce(rows.view(n_tokens, self.k, hidden), dim=1)[0]
