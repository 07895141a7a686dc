"""DeepGEMM's contiguous grouped FP8 matmul, between vLLM's scatter and gather. nvcc compiles it on first use."""

import functools

import deep_gemm
import torch
import triton
import vllm_moe

from ..contender import Contender, operands_for
from ..formats import repeated
from .glue import glue, new


def build(layer, format):
    assert format == "fp8"
    operands = operands_for(layer, format)
    up, down = ((w.values, w.scales) for w in repeated([operands["w_up"], operands["w_down"]], layer.n_experts))
    matmul = functools.partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, use_psum_layout=True)
    block = deep_gemm.get_mk_alignment_for_contiguous_layout()
    n_experts, hidden = layer.n_experts, layer.hidden

    def forward(x, ids, weights):
        n_rows = triton.cdiv(ids.numel() + min(ids.numel(), n_experts) * (block - 1), block) * block
        tokens = glue(x, fp8=True)
        rows = new(n_rows, hidden, dtype=torch.float8_e4m3fn)
        scales = new(n_rows, hidden // 128, dtype=torch.float32).zero_()
        starts, ends = new(n_experts, dtype=torch.int32), new(n_experts, dtype=torch.int32)
        positions = new(*ids.shape, dtype=torch.int32)
        counts = vllm_moe.count_expert_num_tokens(ids, n_experts, None)
        vllm_moe.ep_scatter(*tokens, ids, counts, None, starts, rows, scales, ends, positions, block, 128, False, True)
        pre, results, out = new(n_rows, 2 * layer.inner), new(n_rows, hidden), new(len(x), hidden)
        matmul((rows, deep_gemm.get_mn_major_tma_aligned_tensor(scales)), up, pre, ends)
        gated = vllm_moe.silu_mul_per_token_group_quant_fp8_colmajor(
            pre, use_ue8m0=False, expert_ends=ends, expert_alignment=block
        )
        matmul(gated, down, results, ends)
        vllm_moe.ep_gather(results, ids, weights, positions, None, out)
        return out

    return Contender(forward, operands)
