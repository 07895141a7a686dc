"""Marlin as vLLM's `fused_marlin_moe` calls it, with MXFP4, NVFP4, or symmetric int4 in groups of 128."""

import torch
import vllm_moe
from vllm_moe.scalar_type import scalar_types

from ..contender import Contender, operands_for
from ..formats import repeated
from .glue import align, glue, moe_ops, new, sum_slots


def _pack(w, n_experts):
    """Our matrices as Marlin's words, scales and factors."""
    _, n_in, n_out = w.shape
    permutation, shifts = vllm_moe.get_weight_perm(4).to(w.device), torch.arange(0, 32, 4, device=w.device)

    def pack(values, scales):
        codes = (values.view(torch.int32)[..., None] >> shifts & 15).flatten(1).to(torch.uint8)
        codes = vllm_moe.marlin_permute_weights(codes.T.contiguous(), n_in, n_out, permutation)
        words = (codes.unflatten(1, (-1, 8)).long() << shifts).sum(2).int()
        scales = (scales.view(torch.float8_e8m0fnu) if w.format == "mxfp4" else scales).bfloat16()
        scales = vllm_moe.marlin_permute_scales(scales.T.contiguous(), n_in, n_out, n_in // scales.shape[1])
        if w.format == "mxfp4":
            scales = vllm_moe.mxfp4_marlin_process_scales(scales).view(torch.uint8)
        if w.format == "nvfp4":  # an expert's largest scale is 448, so they need no further factor
            scales, _ = vllm_moe.nvfp4_marlin_process_scales(scales, scale_factor=1.0)
        return words, scales

    words, scales = repeated([torch.stack(its) for its in zip(*map(pack, w.values, w.scales), strict=True)], n_experts)
    if w.format == "nvfp4":
        factors = vllm_moe.nvfp4_marlin_process_global_scale(repeated(w.factors[:, 0], n_experts), torch.bfloat16)
        return words, scales, factors
    return words, scales.view(torch.float8_e8m0fnu) if w.format == "mxfp4" else scales, None


def build(layer, format):
    layer = layer.padded(64 if layer.hidden % 128 == 0 else 128)
    operands, code = (
        operands_for(layer, format),
        scalar_types.uint4b8 if format == "int4" else scalar_types.float4_e2m1f,
    )
    up, down = (_pack(operands[name], layer.n_experts) for name in ("w_up", "w_down"))
    locks = new(4 * torch.cuda.get_device_properties(0).multi_processor_count, dtype=torch.int32).zero_()

    def forward(x, ids, weights):
        block = next((size for size in (8, 16, 32, 48) if ids.numel() / layer.n_experts / size < 0.9), 64)
        order = align(ids, block, layer.n_experts)

        def matmul(rows, words, scales, factors, n_out, last):
            out = new(ids.numel(), n_out)
            tensors = rows, out, words, None, scales, factors, None, locks
            routing = *order, weights, block, 1 if last else layer.k, last
            sizes = len(rows), n_out, rows.shape[1]
            moe_ops.moe_wna16_marlin_gemm(*tensors, *routing, code.id, *sizes, False, True, False, -1, -1, -1)
            return out

        hidden, _ = glue(matmul(x, *up, 2 * layer.inner, last=False), swiglu=True)
        return sum_slots(matmul(hidden, *down, layer.hidden, last=True).view(*ids.shape, -1))

    return Contender(forward, operands)
