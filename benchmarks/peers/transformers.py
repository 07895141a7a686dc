"""transformers' expert functions, compiled, as `f(x, ids, weights, w_up, w_down)`."""

import functools

import torch
from transformers.integrations import moe


class _Experts:
    """What transformers' expert functions read from their module."""

    has_gate, has_bias, is_transposed, is_concatenated = True, False, False, True

    def __init__(self, w_up, w_down):
        self.num_experts, self.gate_up_proj, self.down_proj = len(w_up), w_up.mT, w_down.mT

    def _apply_gate(self, pre):
        gate, linear = pre.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * linear


def _grouped(x, ids, weights, w_up, w_down):
    return moe.grouped_mm_experts_forward(_Experts(w_up, w_down), x, ids, weights)


def _batched(x, ids, weights, w_up, w_down):
    return moe.batched_mm_experts_forward(_Experts(w_up, w_down), x, ids, weights)


_compile = functools.partial(torch.compile, fullgraph=True, dynamic=False)
transformers_grouped, transformers_batched = _compile(_grouped), _compile(_batched)
