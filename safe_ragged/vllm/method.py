"""What takes the place of a quantisation method's kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import (
    FUSED_MOE_UNQUANTIZED_CONFIG,
    FusedMoEConfig,
    FusedMoEParallelConfig,
    FusedMoEQuantConfig,
)
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEPrepareAndFinalizeModular
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from ..activations import Activation
from ..moe import moe_experts
from .storage import Storage
from .weights import Names, check_loaded, prepare


class SafeRaggedExperts:
    """Overrides one of vLLM's methods, and leaves it only the making of parameters.

    There is no `FusedMoEKernel`, which would have the output copied into a buffer of its own.
    """

    is_monolithic = skip_forward_padding = has_unpadded_output = accepts_quantized_input = False
    supports_internal_mk = True  # the runner leaves dispatch and combine to `apply`
    topk_indices_dtype = torch.int32

    moe: FusedMoEConfig
    storage: Storage
    activation: Activation
    batch_invariant: bool
    up: Names
    down: Names
    all_to_all: FusedMoEPrepareAndFinalizeModular | None = None

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype,
        moe_parallel_config: FusedMoEParallelConfig,
    ) -> tuple[int, int]:  # fmt: skip
        """gpt-oss is sharded by whole blocks of 32 inputs, and Hopper's kernel takes them in pairs."""
        padding = -intermediate_size_per_partition % 64 if self.storage.format == "mxfp4" else 0
        return hidden_size, intermediate_size_per_partition + padding

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        """vLLM hands us the rows as they are."""
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """vLLM calls it after each reload too, with the parameters in the checkpoint's layout again."""
        check_loaded(layer)
        moe = self.moe
        hidden, inner = moe.hidden_dim, moe.intermediate_size_per_partition
        self.up = prepare(layer, self.storage, "w13", moe.w13_num_shards, inner, hidden)
        self.down = prepare(layer, self.storage, "w2", 1, hidden, inner)
        if moe.dp_size > 1 or moe.moe_parallel_config.use_all2all_kernels:
            self.all_to_all = maybe_make_prepare_finalize(moe, FUSED_MOE_UNQUANTIZED_CONFIG, allow_new_interface=True)

    def run(self, layer: RoutedExperts, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """This rank's experts. The tensors get the strides and dtypes that the kernels were warmed up with."""
        up, down = self.up, self.down
        return moe_experts(
            x.contiguous(), expert_ids.contiguous(), weights.float().contiguous(), up.matrices_in(layer),
            down.matrices_in(layer), b_up=up.bias_in(layer), b_down=down.bias_in(layer), activation=self.activation,
            expert_map=layer.expert_map, batch_invariant=self.batch_invariant,
        )  # fmt: skip

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor,
        shared_experts: Callable[..., object] | None, shared_experts_input: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """The runner sees to the shared experts."""
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        if self.all_to_all is None:
            return self.run(layer, x, topk_ids, topk_weights)
        rows, _, _, ids, weights = self.all_to_all.prepare(
            x, topk_weights, topk_ids, layer.global_num_experts, layer.expert_map, False, FUSED_MOE_UNQUANTIZED_CONFIG,
            defer_input_quant=True,
        )  # fmt: skip
        out = x.new_empty(x.shape)
        partial_sums = self.run(layer, rows, ids, weights)
        self.all_to_all.finalize(out, partial_sums, weights, ids, False, TopKWeightAndReduceNoOP())
        return out


MEMBERS = {name: member for name, member in vars(SafeRaggedExperts).items() if not name.startswith("__")}


@functools.cache
def _subclass(stock: type) -> type:
    """vLLM's loaders branch on its name, and Python swaps an object's class only if `stock` is the first base."""
    return type(stock.__name__, (stock, SafeRaggedExperts), {**MEMBERS, "__module__": __name__})


def is_ready(method: FusedMoEMethodBase) -> bool:
    """Whether it is ours, and has its weights. A model may make a layer and drop it."""
    return isinstance(method, SafeRaggedExperts) and hasattr(method, "down")


def take_over(method: FusedMoEMethodBase, storage: Storage, activation: Activation) -> None:
    method.__class__ = _subclass(method.__class__)
    method.storage, method.activation, method.batch_invariant = storage, activation, envs.VLLM_BATCH_INVARIANT
    # vLLM's table of back ends shows this class, and some models choose shortcuts by it.
    method.experts_cls = SafeRaggedExperts
