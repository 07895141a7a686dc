"""Humming as vLLM's `HummingIndexedExperts` and `HummingGroupedExperts` call it. NVRTC compiles it on first use."""

import functools
import json

import torch
import vllm_moe
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from ..contender import Contender, operands_for
from ..formats import FORMATS, repeated
from .glue import align, moe_ops, new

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


def build(layer, format, padding, gemm_type):
    """vLLM pads in two ways: the "layer" to multiples of 128, or only the "tiles", by Humming's own means.

    `gemm_type` is "indexed", which vLLM takes on one GPU, or "grouped_contiguous", on rows that are sorted first.
    """
    layer, multiples = (layer.padded(), (1, 1)) if padding == "layer" else (layer, (256, 128))
    operands = operands_for(layer, format)
    matrices = (repeated(operands[name], layer.n_experts) for name in ("w_up", "w_down"))
    up, down = (_projection(w, FORMATS[format], multiples) for w in matrices)

    compute = json.dumps({"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": gemm_type})
    gate = {"activation_type": "binary_split", "activation_impl": SWIGLU}

    @functools.cache
    def tuning(projection, n_rows):
        """vLLM passes the choices for all row counts, which take seconds to list, and would each be compiled."""
        config = get_heuristics_config(projection.humming_config, n_rows, gemm_type=gemm_type)
        return config["block_shape"][0], json.dumps(config)

    def matmul(projection, rows, n_slots, processing, **order):
        out = new(n_slots, projection.shape_n)
        rows, group_scales, row_scales = may_process_input(projection.humming_config, rows, **processing)
        projection(
            rows,
            outputs=out,
            input_scale=group_scales if projection.humming_config.input_quant_mode.has_group_scale else row_scales,
            valid_shape_m=n_slots,
            compute_config=compute,
            tuning_config=tuning(projection, n_slots)[1],
            **order,
        )
        return out

    def indexed(x, ids, weights):
        aligned, n_slots = functools.cache(lambda block: align(ids, block, layer.n_experts)), ids.numel()

        def order(projection):
            names = "sorted_ids", "expert_ids", "num_tokens_padded"
            return dict(zip(names, aligned(tuning(projection, n_slots)[0]), strict=True))

        orders = order(up), order(down)
        pre = matmul(up, x, n_slots, {}, top_k=layer.k, **orders[0])
        rows = matmul(down, pre, n_slots, gate, **orders[1])
        return vllm_moe.moe_fused_mul_sum(rows.view(*ids.shape, -1), weights, topk_ids=ids)

    @functools.cache
    def scratch(n_tokens):
        """The arguments of vLLM's sort, after the ids."""
        n_slots, n = n_tokens * layer.k, layer.n_experts
        slots = torch.arange(n_slots, dtype=torch.int32, device=up.weight.device).view(n_tokens, -1)
        space = new(moe_ops.moe_permute_sort_workspace_size(n_slots, n), dtype=torch.int8)
        rows, *others = (torch.empty_like(slots) for _ in range(4))
        return slots, None, n, n, new(n + 1, dtype=torch.int64), rows, space, *others

    def grouped(x, ids, weights):
        moe_ops.moe_prepare_scatter(ids, *scratch(len(x)))
        (offsets, rows), n_slots, out = scratch(len(x))[4:6], ids.numel(), torch.empty_like(x)
        pre = matmul(up, x, n_slots, {"layout": "scatter", "scatter_idx": rows}, expert_layout=offsets)
        results = matmul(down, pre, n_slots, gate, expert_layout=offsets)
        moe_ops.moe_unpermute(results.view(*ids.shape, -1), weights, rows.flatten(), offsets, layer.k, out)
        return out

    return Contender(indexed if gemm_type == "indexed" else grouped, operands)
