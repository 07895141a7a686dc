"""vLLM's Triton kernel, with FP8 weights and rows."""

import functools

import torch
import triton.language as tl
import vllm_moe

from .contender import ROUNDED_ROWS, Contender, fp8_weights
from .glue import align, glue, new, sum_slots

DTYPE, BLOCK = "fp8_w8a8", [128, 128]


@functools.cache
def _config(layer, n_tokens):
    """From this GPU's tuned table, else from another Hopper's, else vLLM's default."""
    for device_name in (None, "NVIDIA_H200", "NVIDIA_H100_80GB_HBM3"):
        vllm_moe.DEVICE_NAME = device_name
        if tuned := vllm_moe.get_moe_configs.__wrapped__(layer.n_experts, layer.inner, DTYPE, *BLOCK):
            return tuned[min(tuned, key=lambda count: abs(count - n_tokens))]
    return vllm_moe.get_default_config(n_tokens, layer.n_experts, layer.inner, layer.hidden, layer.k, DTYPE, BLOCK)


def build(layer, format):
    assert format == "fp8"
    up, down, dense = fp8_weights(layer)

    def forward(x, ids, weights):
        config = {"SPLIT_K": 1, **_config(layer, len(x))}
        block = config["BLOCK_SIZE_M"]
        if 4 * ids.numel() <= layer.n_experts:  # vLLM does not sort so few slots
            order = None, ids.view(-1), torch.full((1,), ids.numel() * block, dtype=torch.int32, device=x.device)
        else:
            order = align(ids, block, layer.n_experts)

        def matmul(rows, row_scales, values, scales, last):
            out = new(*ids.shape, values.shape[1])
            operands = rows, values, out, row_scales, scales, weights
            formats = True, False, False, False, False  # only FP8, and no scales by channel
            k = 1 if last else layer.k
            vllm_moe.invoke_fused_moe_triton_kernel(*operands, *order, last, k, config, tl.bfloat16, *formats, BLOCK)
            return out

        pre = matmul(*glue(x, fp8=True), *up, last=False)
        return sum_slots(matmul(*glue(pre.flatten(0, 1), swiglu=True, fp8=True), *down, last=True))

    return Contender(forward, layer.hidden, dense, ROUNDED_ROWS)
