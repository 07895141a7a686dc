"""Humming as vLLM's `HummingIndexedExperts` calls it. NVRTC compiles it on first use."""

import functools
import json

import torch
import vllm_moe
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from .contender import Contender, dense_weights, padded
from .glue import align, new

# Of the weights, and of the rows.
SCHEMAS = {
    "int4": ({"dtype": "int4", "group_size": 128}, {}),
    "mxfp4": ({"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}, {}),
    "fp8": (
        {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
        {"dtype": "float8e4m3", "group_size": 128},
    ),
}
COMPUTE = json.dumps({"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": "indexed"})
SWIGLU = (
    '(__fdividef(a, 1.f + [](float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : '
    '"f"(x * 1.4426950408889634f)); return y; }(-a))) * b'
)


def _projection(w, format):
    n_experts, n_out, n_in = w.shape
    schemas = map(dict, SCHEMAS[format])
    projection = HummingLayer(n_out, n_in, *schemas, num_experts=n_experts, torch_dtype=torch.bfloat16).to(w.device)
    projection.load_from_unquantized(w)
    projection.transform()
    return projection


def build(layer, format):
    layer = padded(layer)
    dense = dense_weights(layer)
    up, down = (_projection(w, format) for w in dense)

    @functools.cache
    def tuning(projection, n_rows):
        """vLLM passes the whole list, which would compile every entry."""
        configs = get_heuristics_config(projection.humming_config, gemm_type="indexed")
        config = next(config for low, high, config in configs if low < n_rows <= high)
        return config["block_shape"][0], json.dumps(config)

    def forward(x, ids, weights):
        aligned = functools.cache(lambda block: align(ids, block, layer.n_experts))

        def matmul(projection, rows, n_out, k, **activation):
            out = new(ids.numel(), n_out)
            block, config = tuning(projection, ids.numel())
            slots, experts, n_padded = aligned(block)
            rows, group_scales, row_scales = may_process_input(projection.humming_config, rows, **activation)
            projection(
                rows,
                outputs=out,
                input_scale=group_scales if projection.humming_config.input_quant_mode.has_group_scale else row_scales,
                sorted_ids=slots,
                expert_ids=experts,
                num_tokens_padded=n_padded,
                top_k=k,
                valid_shape_m=ids.numel(),
                compute_config=COMPUTE,
                tuning_config=config,
            )
            return out

        pre = matmul(up, x, 2 * layer.inner, layer.k)
        rows = matmul(down, pre, layer.hidden, 1, activation_type="binary_split", activation_impl=SWIGLU)
        return vllm_moe.moe_fused_mul_sum(rows.view(*ids.shape, -1), weights, topk_ids=ids)

    # Humming rounds the weights itself, so its error includes that rounding: about 0.06 for FP8, and 0.2 for 4 bits.
    return Contender(forward, layer.hidden, lambda: dense, 0.1 if format == "fp8" else 0.3)
