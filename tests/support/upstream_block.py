"""An MoE block in the shape of gpt-oss-20b's, written only against upstream's API. Call `load_upstream` first.

Functions are looked up in upstream's modules on each call, so one block serves before and after `compat.patch()`.
"""

import torch
import triton_kernels.matmul as tk_matmul
import triton_kernels.reduce as tk_reduce
import triton_kernels.swiglu as tk_swiglu
import triton_kernels.tensor as tk_tensor
import triton_kernels.topk as tk_topk
from triton_kernels.tensor_details import layout

WEIGHT_FORMATS = ("bf16", "mxfp4")


def random_mxfp4(n_experts, n_in, n_out, device, swizzled=True):
    """Return `[experts, in, out]` weights and their scales, in upstream's wrappers, with a variance near 1 / in."""
    values = torch.randint(0, 256, (n_experts, n_out, n_in // 2), dtype=torch.uint8, device=device)
    exponent = 127 - (n_in.bit_length() + 3) // 2
    scales = torch.randint(exponent - 1, exponent + 1, (n_experts, n_out, n_in // 32), dtype=torch.uint8, device=device)
    values, scales = tk_tensor.wrap_torch_tensor(values.mT, dtype=tk_tensor.FP4), tk_tensor.wrap_torch_tensor(scales.mT)
    if swizzled:
        values = tk_tensor.convert_layout(values, layout.make_default_matmul_mxfp4_w_layout(mx_axis=-2))
        scales = tk_tensor.convert_layout(scales, layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=-2))
        # On Hopper, upstream's kernel reads 64 bytes past them unless `n_in` is a multiple of 128, in eager mode too.
        storage = scales.storage.data.untyped_storage()
        storage.resize_(storage.nbytes() + 64)
    return values, scales


class Projection(torch.nn.Module):
    """The random weights of one ragged matmul."""

    def __init__(self, weights, n_experts, n_in, n_out, device):
        super().__init__()
        self.bias = 0.1 * torch.randn(n_experts, n_out, device=device)
        if weights == "mxfp4":
            self.weight, scales = random_mxfp4(n_experts, n_in, n_out, device)
            self.precision = tk_matmul.PrecisionConfig(b_mx_scale=scales, b_microblock_size=32)
        else:
            self.weight = torch.randn(n_experts, n_in, n_out, dtype=torch.bfloat16, device=device).mul_(n_in**-0.5)
            self.precision = tk_matmul.PrecisionConfig()

    def forward(self, x, metadata, **options):
        return tk_matmul.matmul(x, self.weight, self.bias, metadata, precision_config=self.precision, **options)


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
        chosen = tk_topk.topk(tk_matmul.matmul(x, self.router, None), self.k)
        slots = chosen.mask_metadata.col_sorted_indx
        metadata = tk_tensor.make_ragged_tensor_metadata(chosen.mask_metadata.col_sum, n_tokens * self.k)
        specs = tk_matmul.FnSpecs("swiglu", tk_swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2)
        activation = tk_matmul.FusedActivation(specs, (1.702, 7.0))
        rows = self.up(x, metadata, gather_indx=slots // self.k, fused_activation=activation)
        rows = self.down(rows, metadata, scatter_indx=slots, gammas=chosen.vals.flatten()[slots])
        return tk_reduce.reduce(rows.view(n_tokens, self.k, hidden), dim=1)[0]
