"""Random weights for OpenAI's own `moe`, from the `gpt-oss` wheel. It needs upstream 3.5."""

import torch
from gpt_oss.triton import moe
from triton_kernels.tensor import convert_layout
from triton_kernels.tensor_details.layout import HopperMXValueLayout

from tests.support.upstream_block import random_mxfp4


def _quantized(n_experts, n_in, n_out, device):
    if device == "cpu":  # `quantize_mx4` launches a kernel
        values, scales = random_mxfp4(n_experts, n_in, n_out, device, swizzled=False)
        return convert_layout(values, HopperMXValueLayout, mx_axis=1), scales
    return moe.quantize_mx4(torch.randn(n_experts, n_in, n_out, dtype=torch.bfloat16, device=device).mul_(n_in**-0.5))


class GptOssBlock(torch.nn.Module):
    """Holds the weights, as gpt-oss's `MLPBlock` does, by default in the shape of gpt-oss-20b."""

    def __init__(self, device, n_experts=32, k=4, hidden=2880, inner=2880):
        super().__init__()
        self.k = k
        self.router = torch.randn(hidden, n_experts, dtype=torch.bfloat16, device=device) * hidden**-0.5
        self.up, self.up_scales = _quantized(n_experts, hidden, 2 * inner, device)
        self.down, self.down_scales = _quantized(n_experts, inner, hidden, device)
        self.router_bias = 0.1 * torch.randn(n_experts, device=device)
        self.up_bias = 0.1 * torch.randn(n_experts, 2 * inner, device=device)
        self.down_bias = 0.1 * torch.randn(n_experts, hidden, device=device)

    def arguments(self):
        """Those of `moe` after the tokens."""
        matrices = self.router, self.up, self.up_scales, self.down, self.down_scales
        return *matrices, self.router_bias, self.up_bias, self.down_bias, self.k, self.router.shape[1]

    def forward(self, x):
        return moe.moe(x, *self.arguments())
