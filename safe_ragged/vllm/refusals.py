"""Which layers are left to vLLM's own kernels. Each reason completes "since ..." in the log."""

from __future__ import annotations

import re

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from .._core.limits import MAX_HOPPER_SLOTS
from .._ops.backend import backend_for
from ..activations import Activation, ClampedSwiGLU
from .storage import Storage

_PLAIN_GATES: dict[str, Activation] = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "relu2_no_mul": "relu2",
}
# The subclasses among these change only how weights are loaded.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
# The other loaders may bring weights in the layout of one of vLLM's kernels.
_LOADERS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral", "pt", "dummy"}


def activation_of(moe: FusedMoEConfig) -> Activation | None:
    """None also for a constant that only some of vLLM's kernels would heed."""
    name, alpha, limit, offset = moe.activation.value, moe.swiglu_alpha, moe.swiglu_limit, moe.swiglu_beta
    if name == "swigluoai":
        return ClampedSwiGLU() if alpha in (None, 1.702) and limit in (None, 7) and offset in (None, 1) else None
    is_plain = alpha in (None, 1) and offset in (None, 0)
    if limit is None:
        return _PLAIN_GATES.get(name) if is_plain else None
    if limit > 0 and (name == "swigluoai_uninterleave" or (name == "silu" and is_plain)):
        return ClampedSwiGLU(1.0 if alpha is None else alpha, limit, offset=offset or 0.0, interleaved=False)
    return None


def most_tokens(moe: FusedMoEConfig) -> int:
    """In one call. Ranks pool their tokens, after sequence parallelism has padded them to equal shares."""
    return (moe.max_num_tokens + moe.sp_size - 1) * moe.dp_size * moe.pcp_size


def _why_not_device(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cpu":
        return "vLLM has kernels for this CPU" if hasattr(torch.ops._C, "cpu_fused_moe") else None
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if not re.search(r"\bG?H[128]00\b", name):
        return f"we are not known to be as fast on {name}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"we are not known to be as fast in {dtype}"
    return None if backend_for(torch.empty(0, device=device)).NAME == "triton" else "our Triton kernels are off"


def _why_not_engine(config: VllmConfig, moe: FusedMoEConfig) -> str | None:
    parallel, offload = moe.moe_parallel_config, config.offload_config
    if moe.is_lora_enabled:
        return "LoRA is on"
    if parallel.enable_eplb:
        return "EPLB is on"
    if parallel.use_passthrough_all2all or (parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels):
        return f"the all-to-all is {parallel.all2all_backend}"
    if moe.moe_backend != "auto":
        return f"--moe-backend is {moe.moe_backend}"
    if config.kernel_config.monokernel:
        return "--monokernel is on"
    if config.load_config.load_format not in _LOADERS:
        return f"--load-format is {config.load_config.load_format}"
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        return "weights are offloaded"
    if config.model_config.quantization_config is not None:
        return "vLLM's own quantisation settings are in use"
    return None


def _why_not_storage(storage: Storage, layer: RoutedExperts) -> str | None:
    moe = layer.moe_config
    if moe.has_bias and not storage.has_biases:
        return f"vLLM loads no biases beside this {storage.format}"
    if storage.format == "dense":
        return None
    if envs.VLLM_STRICT_QUANT_SCHEME:
        return "VLLM_STRICT_QUANT_SCHEME is on"
    if envs.VLLM_BATCH_INVARIANT and most_tokens(moe) * moe.experts_per_token > MAX_HOPPER_SLOTS:
        return f"a batch-invariant step could have more than {MAX_HOPPER_SLOTS} slots"
    # vLLM itself refuses a large block of FP8 that would span the gate and the linear half, or two shards.
    height, step = storage.scheme.block[0], max(storage.scheme.block[1], 8)
    is_sharded_by_blocks = storage.format == "mxfp4" and type(layer).__name__ == "GptOssRoutedExperts"
    inner = moe.intermediate_size if is_sharded_by_blocks else moe.intermediate_size_per_partition
    if height == 1 and (moe.hidden_dim % step or inner % step):
        return f"a width is no multiple of {step}"
    return None


def why_not(config: VllmConfig, layer: RoutedExperts, storage: Storage | None, method_name: str) -> str | None:
    moe = layer.moe_config
    if reason := _why_not_engine(config, moe):
        return reason
    # Ergo normalises each expert's output, through a hook that only vLLM's kernels call.
    is_usual = type(layer).__name__ in _LAYERS and type(moe) is FusedMoEConfig and layer.params_dtype == moe.in_dtype
    if not is_usual or config.model_config.architecture.startswith("Ergo"):
        return "the model changes how its experts run"
    if activation_of(moe) is None:
        constants = {"alpha": moe.swiglu_alpha, "limit": moe.swiglu_limit, "beta": moe.swiglu_beta}
        given = "".join(f", {name} {value}" for name, value in constants.items() if value is not None)
        return f"the activation is {moe.activation.value}{given}"
    if storage is None:
        return f"the scheme of {method_name} is not known"
    if moe.num_local_experts == 0:
        return "this rank has no experts"
    return _why_not_storage(storage, layer) or _why_not_device(torch.device(moe.device), moe.in_dtype)
