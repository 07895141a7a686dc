"""How each of vLLM's quantisation methods holds a layer's matrices, in the terms of `checkpoints`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..checkpoints.config import Layout, Rounding, Scheme
from ..checkpoints.names import Role

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase as Method


@dataclass(frozen=True)
class Storage:
    format: str
    scheme: Scheme
    endings: Mapping[Role, str]
    """What follows `w13_` and `w2_` in the names of the layer's parameters."""
    has_biases: bool = True
    """Whether the method makes parameters for the biases of a model that has some."""
    in_bytes: bool = False
    """Whether integer codes are packed into bytes, where the layout has words."""


def _floats(bits: int, block: tuple[int, int], rounding: Rounding = False) -> Scheme:
    return Scheme("vLLM", "float", bits, block, rounding=rounding)


def _dense(method: Method) -> Storage:
    return Storage("dense", _floats(16, (0, 0)), {"values": "weight"})


def _fp8(block: tuple[int, int], rounding: Rounding, scales: str = "weight_scale", has_biases: bool = False) -> Storage:
    return Storage("fp8", _floats(8, block, rounding), {"values": "weight", "scales": scales}, has_biases)


def _fp8_by_tensor(method: Method) -> Storage:
    """Where the checkpoint has one scale for all rows, each row gets its own here, which is finer and never clips."""
    return _fp8((0, 0), "token")


def _fp8_of_vllm(method: Method) -> Storage:
    if not method.block_quant:
        return _fp8((0, 0), "token", has_biases=True)
    # vLLM has made the blocks smaller if a shard of tensor parallelism would split the checkpoint's.
    height, width = method.moe_block_shape
    return _fp8((height, width), "e8m0" if method.quant_config.scale_fmt == "ue8m0" else True, "weight_scale_inv", True)


def _fp8_of_compressed_tensors(method: Method) -> Storage:
    if method.block_quant:
        height, width = method.weight_block_size
        return _fp8((height, width), True)
    return _fp8((1, 0), "token") if method.weight_quant.strategy == "channel" else _fp8_by_tensor(method)


def _mxfp8(method: Method) -> Storage:
    """Hopper has no product with such blocks, so vLLM leaves the rows unrounded too."""
    return _fp8((1, 32), False)


def _mxfp4(method: Method, values: str = "weight") -> Storage:
    rows, rounding = method.activation_key, False
    if rows is not None and rows.dtype == torch.float8_e4m3fn:
        rounding = True if rows.scale.group_shape.is_per_group() else "token"  # type: ignore[assignment]
    return Storage("mxfp4", _floats(4, (1, 32), rounding), {"values": values, "scales": "weight_scale"})


def _packed_mxfp4(method: Method) -> Storage:
    return _mxfp4(method, "weight_packed")


def _nvfp4_of_compressed_tensors(method: Method) -> Storage:
    endings: dict[Role, str] = {"values": "weight_packed", "scales": "weight_scale", "divisors": "weight_global_scale"}
    return Storage("nvfp4", _floats(4, (1, 16)), endings, has_biases=False)


def _nvfp4_of_modelopt(method: Method) -> Storage | None:
    if method.quant_config.group_size != 16 or method.csf_scales:
        return None
    endings: dict[Role, str] = {"values": "weight", "scales": "weight_scale", "factors": "weight_scale_2"}
    return Storage("nvfp4", _floats(4, (1, 16)), endings, has_biases=False)


def _integers(
    bits: int,
    group: int,
    symmetric: bool,
    names: tuple[str, str, str] = ("weight_packed", "weight_scale", "weight_zero_point"),
    layout: Layout = "plain",
    rounding: Rounding = False,
    has_biases: bool = True,
    in_bytes: bool = False,
) -> Storage | None:
    """`names` are of the values, the scales and the zero points. A `group` of -1 is all inputs."""
    if bits not in (4, 8):
        return None
    roles: tuple[Role, ...] = ("values", "scales") if symmetric else ("values", "scales", "zero_points")
    scheme = Scheme("vLLM", "int", bits, (1, max(group, 0)), symmetric, rounding, layout)
    return Storage(f"int{bits}", scheme, dict(zip(roles, names, strict=False)), has_biases, in_bytes)


_GPTQ_NAMES = "qweight", "scales", "qzeros"


def _gptq(method: Method) -> Storage | None:
    config = method.quant_config
    return _integers(config.weight_bits, config.group_size, True, _GPTQ_NAMES, "gptq") if config.is_sym else None


def _awq(method: Method) -> Storage | None:
    config = method.quant_config
    return _integers(4, config.group_size, False, _GPTQ_NAMES, "awq", has_biases=False) if config.zero_point else None


def _gptq_or_awq_in_bytes(method: Method) -> Storage | None:
    """For shapes that Marlin does not take. vLLM transposes while it loads, and splits groups that a shard would."""
    config, moe = method.quant_config, method.moe
    group = math.gcd(config.group_size, moe.hidden_dim, moe.intermediate_size_per_partition)
    return _integers(config.weight_bits, group, not config.has_zp, _GPTQ_NAMES, has_biases=False, in_bytes=True)


_STORAGES: dict[str, Callable[[Method], Storage | None]] = {
    "UnquantizedFusedMoEMethod": _dense,
    "Fp8MoEMethod": _fp8_of_vllm,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8_of_compressed_tensors,
    "ModelOptFp8MoEMethod": _fp8_by_tensor,
    "CompressedTensorsW8A8Mxfp8MoEMethod": _mxfp8,
    "ModelOptMxFp8FusedMoE": _mxfp8,
    "GptOssMxfp4MoEMethod": _mxfp4,
    "Mxfp4MoEMethod": _mxfp4,
    "PackedMxfp4MoEMethod": _packed_mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _packed_mxfp4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": _packed_mxfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _nvfp4_of_compressed_tensors,
    "ModelOptNvFp4FusedMoE": _nvfp4_of_modelopt,
    "CompressedTensorsWNA16MoEMethod": lambda it: _integers(it.num_bits, it.group_size, it.symmetric),
    "CompressedTensorsW4A8Fp8MoEMethod": lambda it: _integers(
        it.num_bits, it.group_size, True, rounding="token", has_biases=False
    ),
    "CompressedTensorsW8A8Int8MoEMethod": lambda it: _integers(8, -1, True, ("weight", "weight_scale", "")),
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _gptq_or_awq_in_bytes,
}


def storage_of(method: Method) -> Storage | None:
    """None for a scheme that is not known here. That goes for a subclass too, which may mean anything."""
    describe = _STORAGES.get(type(method).__name__) if type(method).__module__.startswith("vllm.") else None
    return None if describe is None else describe(method)
