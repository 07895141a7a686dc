"""vLLM's Triton kernel: in bfloat16, or with FP8 weights and rows."""

import functools
import json
import math
import re
from pathlib import Path

import torch
import triton.language as tl
import vllm_moe

from ..contender import Contender, operands_for
from ..formats import FORMATS, repeated
from .glue import align, glue, new, sum_slots


@functools.cache
def _nearest_table(layer, dtype, block):
    """The tiles by token count that were tuned on a Hopper for the most similar layer: on this GPU, if both have it."""
    ending = vllm_moe.get_config_file_name(0, 0, dtype, block and list(block)).partition("device_name=")[2]
    own_gpu, rest = re.fullmatch(r"(\w+)(.*)", ending).groups()
    distances = {}
    for path in Path(vllm_moe.__file__).with_name("configs").iterdir():
        if found := re.fullmatch(r"E=(\d+),N=(\d+),device_name=(\w+)" + re.escape(rest), path.name):
            ratios = int(found[1]) / layer.n_experts, int(found[2]) / layer.inner
            distances[path] = sum(abs(math.log(ratio)) for ratio in ratios), found[3] != own_gpu, path.name
    table = json.loads(min(distances, key=distances.get).read_text())
    return {int(count): config for count, config in table.items() if count.isdecimal()}


def build(layer, format, tiles):
    """`tiles` is "tuned" or "default"."""
    operands, rounding = operands_for(layer, format), FORMATS[format].rows
    dtype, block = "fp8_w8a8" if rounding else None, (128, 128) if rounding is True else None
    up, down = (
        (w.values, w.scales.float()) if rounding else (w.mT, None)
        for w in repeated([operands["w_up"], operands["w_down"]], layer.n_experts)
    )

    def config_for(n_tokens):
        if tiles == "default":
            return vllm_moe.get_default_config(
                n_tokens, layer.n_experts, layer.inner, layer.hidden, layer.k, dtype, block
            )
        table = _nearest_table(layer, dtype, block)
        return table[min(table, key=lambda count: abs(count - n_tokens))]

    def forward(x, ids, weights):
        config = config_for(len(x))
        height = config["BLOCK_SIZE_M"]
        if 4 * ids.numel() <= layer.n_experts:  # vLLM does not sort so few slots
            order = None, ids.view(-1), torch.full((1,), ids.numel() * height, dtype=torch.int32, device=x.device)
        else:
            order = align(ids, height, layer.n_experts)

        def matmul(rows, row_scales, values, scales, last):
            out = new(*ids.shape, values.shape[1])
            tensors = rows, values, out, row_scales, scales, weights, *order
            formats = bool(rounding), False, False, False, rounding == "token"  # FP8, three of integers, by channel
            k = 1 if last else layer.k
            vllm_moe.invoke_fused_moe_triton_kernel(*tensors, last, k, config, tl.bfloat16, *formats, block)
            return out

        pre = matmul(*glue(x, fp8=rounding), *up, last=False)
        return sum_slots(matmul(*glue(pre.flatten(0, 1), swiglu=True, fp8=rounding), *down, last=True))

    return Contender(forward, operands)
