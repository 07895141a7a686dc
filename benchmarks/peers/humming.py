"""Humming as vLLM's `HummingIndexedExperts` calls it. NVRTC compiles it on first use."""

import functools
import json

import torch
import vllm_moe
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from ..contender import Contender, operands_for
from ..formats import FORMATS, repeated
from .glue import align, new

# By a format's kind and block.
WEIGHTS = {
    ("int4", (1, 128)): {"dtype": "int4", "group_size": 128},
    ("mxfp4", None): {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    ("nvfp4", None): {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    ("fp8", (128, 128)): {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    ("fp8", (1, 0)): {"dtype": "float8e4m3"},
    ("fp8", (0, 0)): {"dtype": "float8e4m3", "scale_type": "tensor", "scale_dtype": "float32"},
}
ROWS = {False: {}, "token": {"dtype": "float8e4m3"}, True: {"dtype": "float8e4m3", "group_size": 128}}
COMPUTE = json.dumps({"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": "indexed"})
SWIGLU = (
    '(__fdividef(a, 1.f + [](float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : '
    '"f"(x * 1.4426950408889634f)); return y; }(-a))) * b'
)


def _projection(w, format, multiples):
    """Humming takes a checkpoint's tensors, as we do, and repacks them."""
    n_experts, n_in, n_out = w.shape
    schemas = dict(WEIGHTS[format.kind, format.block]), dict(ROWS[format.rows])
    with w.device:
        projection = HummingLayer(n_out, n_in, *schemas, *multiples, num_experts=n_experts, torch_dtype=torch.bfloat16)
    tensors = {"weight": w.values, "weight_scale": w.scales, "weight_scale_2": w.factors}
    for name, parameter in projection.named_parameters():
        parameter.data = tensors[name].view(parameter.dtype).view(parameter.shape)
    projection.transform()
    return projection


def build(layer, format, padding):
    """vLLM pads in two ways: the "layer" to multiples of 128, or only the "tiles", by Humming's own means."""
    layer, multiples = (layer.padded(), (1, 1)) if padding == "layer" else (layer, (256, 128))
    operands = operands_for(layer, format)
    matrices = (repeated(operands[name], layer.n_experts) for name in ("w_up", "w_down"))
    up, down = (_projection(w, FORMATS[format], multiples) for w in matrices)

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

    return Contender(forward, operands)
