"""The expert layer of each contender, as `f(x, ids, weights, w_up, w_down)`. All of them sort the ids themselves."""

import functools

import torch
from transformers.integrations import moe

from tests.support.upstream import load_upstream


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


@_compile
def _tokens_and_weights(slots, weights):
    return slots // weights.shape[1], weights.flatten()[slots]


@_compile
def _sum_slots(rows, k):
    """Inductor makes a much faster kernel of these additions than of `sum`."""
    return sum(part.float() for part in rows.view(-1, k, rows.shape[1]).unbind(1)).to(rows.dtype)


def upstream_layer(x, ids, weights, w_up, w_down, logits, constraints):
    """Upstream sorts given int32 ids through its `topk`. Its fused SwiGLU is gpt-oss's, which costs the same.

    The steps between its kernels are compiled, each into one launch. `constraints` apply to the projection up, the
    only one in which upstream can split K.
    """
    upstream, k = load_upstream(), ids.shape[1]
    matmul = upstream.matmul
    order = upstream.topk.topk(logits, k, apply_softmax=False, y_indx=ids).mask_metadata
    metadata = upstream.tensor.make_ragged_tensor_metadata(order.col_sum, ids.numel())
    tokens, gammas = _tokens_and_weights(order.col_sorted_indx, weights)
    specs = matmul.FnSpecs("swiglu", upstream.swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2)
    swiglu = matmul.FusedActivation(specs, (1.0, None))
    with matmul.scoped_opt_flags_constraints(constraints):
        hidden = matmul.matmul(x, w_up, None, metadata, gather_indx=tokens, fused_activation=swiglu)
    return _sum_slots(
        matmul.matmul(hidden, w_down, None, metadata, scatter_indx=order.col_sorted_indx, gammas=gammas), k
    )
