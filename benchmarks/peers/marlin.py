"""Marlin as vLLM's `fused_marlin_moe` calls it, with MXFP4, or symmetric int4 in groups of 128."""

import torch
import vllm_moe
from vllm_moe.scalar_type import scalar_types

from .contender import Contender, dense_weights, padded
from .glue import align, glue, moe_ops, new, sum_slots

GROUPS = {"int4": 128, "mxfp4": 32}
TYPES = {"int4": scalar_types.uint4b8.id, "mxfp4": scalar_types.float4_e2m1f.id}


def _round(matrix, format):
    """`[out, in]` to uint8 codes, bfloat16 scales `[out, groups]`, and the matrix that they stand for."""
    groups = matrix.float().unflatten(1, (-1, GROUPS[format]))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-10)
    if format == "int4":
        scales = (largest / 7).bfloat16()
        values = (groups / scales).round().clamp(-8, 7)
        codes = values + 8
    else:
        scales = torch.exp2(torch.log2(largest / 6).ceil()).bfloat16()
        grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=matrix.device)
        sizes = torch.bucketize((groups / scales).abs(), (grid[1:] + grid[:-1]) / 2)
        values, codes = grid[sizes] * groups.sign(), sizes + 8 * (groups < 0)
    return codes.flatten(1).to(torch.uint8), scales[..., 0], (values * scales).flatten(1).bfloat16()


def _pack(w, format):
    """`[experts, out, in]` to Marlin's words and scales, and the matrices that they stand for."""
    _, n_out, n_in = w.shape
    permutation, shifts = vllm_moe.get_weight_perm(4).to(w.device), torch.arange(0, 32, 4, device=w.device)

    def pack(matrix):
        codes, scales, dense = _round(matrix, format)
        codes = vllm_moe.marlin_permute_weights(codes.T.contiguous(), n_in, n_out, permutation)
        words = (codes.unflatten(1, (-1, 8)).long() << shifts).sum(2).int()
        scales = vllm_moe.marlin_permute_scales(scales.T.contiguous(), n_in, n_out, GROUPS[format])
        if format == "mxfp4":
            scales = vllm_moe.mxfp4_marlin_process_scales(scales).view(torch.uint8)
        return words, scales, dense

    words, scales, dense = (torch.stack(parts) for parts in zip(*map(pack, w), strict=True))
    return (words, scales.view(torch.float8_e8m0fnu) if format == "mxfp4" else scales), dense


def build(layer, format):
    layer = padded(layer)
    (up, down), dense = zip(*(_pack(w, format) for w in dense_weights(layer)), strict=True)
    locks = new(4 * torch.cuda.get_device_properties(0).multi_processor_count, dtype=torch.int32).zero_()

    def forward(x, ids, weights):
        block = next((size for size in (8, 16, 32, 48) if ids.numel() / layer.n_experts / size < 0.9), 64)
        order = align(ids, block, layer.n_experts)

        def matmul(rows, words, scales, n_out, last):
            out = new(ids.numel(), n_out)
            operands = rows, out, words, None, scales, None, None, locks
            routing = *order, weights, block, 1 if last else layer.k, last
            sizes = len(rows), n_out, rows.shape[1]
            moe_ops.moe_wna16_marlin_gemm(*operands, *routing, TYPES[format], *sizes, False, True, False, -1, -1, -1)
            return out

        hidden, _ = glue(matmul(x, *up, 2 * layer.inner, last=False), swiglu=True)
        return sum_slots(matmul(hidden, *down, layer.hidden, last=True).view(*ids.shape, -1))

    return Contender(forward, layer.hidden, lambda: dense)
