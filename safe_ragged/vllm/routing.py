"""Our top-k in the place of vLLM's, for a single token.

There it is a noticeable part of the layer. A larger batch may hold a CUDA graph's padding, whose slots vLLM's drops.
"""

from __future__ import annotations

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from .._core.limits import MAX_TOPK_EXPERTS
from .._ops.backend import backend_for


def _topk(router: FusedTopKRouter, logits: Tensor) -> tuple[Tensor, Tensor]:
    """With float32 weights, as vLLM's has."""
    sigmoid, normalize = router.scoring_func == "sigmoid", bool(router.renormalize)
    return backend_for(logits).topk(logits, router.top_k, sigmoid, normalize, None, 1.0, None, False, True)


class _OneTokenRouter(FusedTopKRouter):
    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, indices_type: torch.dtype | None, **options: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if len(router_logits) == 1:
            return _topk(self, router_logits)
        return super()._compute_routing(hidden_states, router_logits, indices_type, **options)


def take_over_topk(router: FusedMoERouter, like: Tensor) -> None:
    """Only of the plain router. `like` has the model's device and dtype."""
    is_plain = type(router) is FusedTopKRouter
    if is_plain and router.scoring_func in ("softmax", "sigmoid") and router.global_num_experts <= MAX_TOPK_EXPERTS:
        router.__class__ = _OneTokenRouter
        for dtype in (like.dtype, torch.float32):  # compile now, for either kind of logits
            _topk(router, like.new_zeros(1, router.global_num_experts, dtype=dtype))
