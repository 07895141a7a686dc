"""From the parameters that vLLM has loaded to our matrices, in the same memory."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.utils import replace_parameter

from ..checkpoints import Matrix, Stack, header_of
from ..checkpoints.matrices import block_for
from ..checkpoints.names import Role
from ..weights import QuantizedWeights
from .storage import Storage


def _data(layer: RoutedExperts, name: str | None) -> Tensor | None:
    """Some of vLLM's parameters are of a subclass, whose launches could not be replayed."""
    return None if name is None else getattr(layer, name).data


class Names(NamedTuple):
    """The parameters of one projection. A reload may process a stand-in for each, so no tensor is kept."""

    values: str
    bias: str | None
    scheme: str = "dense"
    scales: str | None = None
    zero_points: str | None = None
    factors: str | None = None

    def matrices_in(self, layer: RoutedExperts) -> Tensor | QuantizedWeights:
        values, scales = getattr(layer, self.values).data, _data(layer, self.scales)
        if scales is None:
            return values.mT
        return QuantizedWeights(values, scales, _data(layer, self.zero_points), self.scheme, _data(layer, self.factors))

    def bias_in(self, layer: RoutedExperts) -> Tensor | None:
        return _data(layer, self.bias)


def _prepare_bias(layer: RoutedExperts, name: str) -> str | None:
    """GPTQ's method makes biases for every model, and only a checkpoint can tell that they count."""
    if not (layer.moe_config.has_bias or name in layer._loaded_expert_biases):
        return None
    replace_parameter(layer, name, getattr(layer, name).data.to(layer.params_dtype))
    return name


def check_loaded(layer: RoutedExperts) -> None:
    """vLLM's loader of gpt-oss skips what it has no name for, without a word. Only the biases start from zeros."""
    if type(layer).__name__ == "GptOssRoutedExperts" and layer.w2_bias.any() and not layer.w13_bias.any():
        raise ValueError(
            f"{layer.layer_name}: expected gate_up_proj in the checkpoint, got only down_proj. vLLM does not load a "
            "gpt-oss whose experts each have a gate_proj and an up_proj, as llm-compressor saves them."
        )


def _in_words(role: Role, tensor: Tensor) -> Tensor:
    if role == "zero_points":  # they are packed along the outputs
        return tensor.mT.flatten().view(torch.int32).view(tensor.shape[0], tensor.shape[2], -1).mT
    return tensor.view(torch.int32) if role == "values" else tensor


def prepare(layer: RoutedExperts, storage: Storage, prefix: str, n_parts: int, width: int, n_in: int) -> Names:
    """Bring the parameters of a projection with `n_parts * width` outputs into the layout of `QuantizedWeights`.

    Most have it already. The others are rewritten in their own memory, whose address a CUDA graph may hold.
    """
    keys = {role: f"{prefix}_{ending}" for role, ending in storage.endings.items()}
    bias = _prepare_bias(layer, f"{prefix}_bias")
    if storage.format == "dense":
        return Names(keys["values"], bias)
    loaded = {role: getattr(layer, key).data for role, key in keys.items()}
    if storage.in_bytes:
        loaded = {role: _in_words(role, tensor) for role, tensor in loaded.items()}
    headers = {role: header_of(tensor) for role, tensor in loaded.items()}
    shape, block = (len(loaded["values"]), n_parts * width, n_in), block_for(storage.scheme, width, n_in)
    stack = Stack(((Matrix(prefix, keys, headers, storage.scheme, storage.format, shape, block),),))
    assert stack.packing is not None

    fetch, device = {keys[role]: tensor for role, tensor in loaded.items()}.__getitem__, loaded["values"].device
    roles: list[Role] = [role for role in loaded if role not in ("factors", "divisors")]
    tensors = {role: stack.read(role, fetch, device) for role in roles}
    if storage.format == "nvfp4":  # vLLM keeps the gate's factor and the linear half's in one tensor
        factors = loaded["factors"] if "factors" in loaded else loaded["divisors"].reciprocal()
        tensors["factors"], keys["factors"] = factors.reshape(shape[0], -1), f"{prefix}_weight_scale_2"
    scheme = stack.packing.weights(tensors).scheme
    for role, tensor in tensors.items():
        replace_parameter(layer, keys[role], tensor.flatten().view(tensor.shape))  # dense strides, even for a size of 1
    return Names(keys["values"], bias, scheme, keys["scales"], keys.get("zero_points"), keys.get("factors"))
