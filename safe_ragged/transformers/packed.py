"""Packed matrices inside a module of transformers: experts, or a linear layer.

Each tensor is a frozen parameter, so that it is moved, offloaded and sharded like any other. Those of floats are held
as their bytes: casts and FSDP2's mixed precision convert every floating-point parameter, and no other.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints import Header, Packing, Recipe, Stack, find_matrices, header_of, resolve
from ..checkpoints.layouts import bytes_of
from ..checkpoints.names import Role
from ..weights import QuantizedWeights

ENDINGS: dict[Role, str] = {
    "values": "_packed",
    "scales": "_scale",
    "zero_points": "_zero_point",
    "factors": "_factor",
    "divisors": "_divisor",
    "input_scales": "_input_scale",
}


def packings(module: Any) -> Mapping[str, Packing]:
    """By the name of the matrix: "weight", or that of a projection of experts."""
    return getattr(module, "_packings", {})


def stored(module: nn.Module, tensor: Tensor) -> Tensor:
    """A tensor of a `Packing`, as its parameter holds it. Those of a linear layer have no dimension of experts."""
    if tensor.is_floating_point():  # the two types of bytes keep a `state_dict` from passing float16 off as bfloat16
        tensor = bytes_of(tensor).view(torch.int8 if tensor.dtype == torch.float16 else torch.uint8)
    return tensor[0] if isinstance(module, nn.Linear) else tensor


def typed(module: nn.Module, header: Header, parameter: Tensor) -> Tensor:
    """The reverse of `stored`."""
    tensor = parameter if parameter.dtype == header.dtype else parameter.view(header.dtype)
    return tensor[None] if isinstance(module, nn.Linear) else tensor


def pack(module: Any, name: str, stack: Stack) -> None:
    """Replace a matrix of a model that is not loaded yet by empty packed tensors."""
    assert stack.packing is not None
    del module._parameters[name]
    for role, (shape, dtype) in stack.packing.headers.items():
        empty = stored(module, torch.empty(shape, dtype=dtype, device="meta"))
        module.register_parameter(name + ENDINGS[role], nn.Parameter(empty, requires_grad=False))
    if not packings(module):
        module.register_load_state_dict_pre_hook(_accept_typed_tensors)
    module._packings = {**packings(module), name: stack.packing}


def tensor_of(module: Any, name: str, role: Role) -> Tensor:
    return typed(module, module._packings[name].headers[role], getattr(module, name + ENDINGS[role]))


def tensors_of(module: Any, name: str) -> dict[Role, Tensor]:
    roles = [role for role in module._packings[name].headers if role not in ("divisors", "input_scales")]
    return {role: tensor_of(module, name, role) for role in roles}


def static_scales(module: Any, name: str) -> Tensor | None:
    """`[experts]`, if the checkpoint gives the scales of the rows. Gate and linear half share the larger of theirs."""
    if name not in packings(module) or module._packings[name].rounding != "static":
        return None
    return tensor_of(module, name, "input_scales").amax(1)


def is_packed(module: nn.Module, name: str | None = None) -> bool:
    """Whether the module's matrix of that name is packed, or without a name, any of them."""
    parameters = module._parameters
    for each in [name] if name else ["weight", "gate_up_proj", "up_proj", "down_proj"]:
        if f"{each}_packed" in parameters or f"{each}_blocks" in parameters:
            return True
        if f"{each}_scale_inv" in parameters and getattr(module, each).element_size() == 1:  # transformers' own FP8
            return True
    return False


def packed_weights(module: Any, name: str) -> QuantizedWeights:
    """`[experts, in, out]`, or `[1, in, out]` for a linear layer's "weight"."""
    if name in packings(module):
        return module._packings[name].weights(tensors_of(module, name))
    # A model that was pickled before modules had packings.
    if (blocks := getattr(module, f"{name}_blocks", None)) is not None:
        return QuantizedWeights.from_mxfp4(blocks, getattr(module, f"{name}_scales"))
    packed, scales = getattr(module, f"{name}_packed"), getattr(module, f"{name}_scale")
    return QuantizedWeights.from_int4(packed, scales, zero_points=getattr(module, f"{name}_zero_point", None))


def _is_stored(module: Any, name: str, state: Mapping[str, Tensor], prefix: str) -> bool:
    keys = name + ENDINGS["values"], name + ENDINGS["scales"]
    return all(prefix + key in state and state[prefix + key].dtype == getattr(module, key).dtype for key in keys)


def _accept_typed_tensors(module: Any, state: dict[str, Tensor], prefix: str, *others: object) -> None:
    """Read what a checkpoint or an older `state_dict` has. A plain copy would convert its floats to integers."""
    own = {f"_.{key.removeprefix(prefix)}": value for key, value in state.items() if key.startswith(prefix)}
    headers = {key: header_of(value) for key, value in own.items() if isinstance(value, Tensor)}
    for group in find_matrices(headers):
        name = group.dense_key.removeprefix("_.")
        if name not in packings(module) or _is_stored(module, name, state, prefix):
            continue
        packing = module._packings[name]
        try:
            stack = Stack(((resolve(group, headers, Recipe((module._stacks[name].first.scheme,))),),))
        except ValueError as error:
            raise ValueError(f"state_dict: {str(error).replace('_.', prefix)}") from None
        if stack.packing is None or (stack.packing.format, stack.block) != (packing.format, packing.block):
            raise ValueError(
                f"{prefix}{name}: expected {packing.format} {packing.block}, got {stack.first.description}"
            )
        for role, key in group.tensors:
            if role != "bias":
                del state[prefix + key.removeprefix("_.")]
        for role in stack.packing.headers.keys() & packing.headers.keys():
            tensor = stack.read(role, own.__getitem__)
            state[prefix + name + ENDINGS[role]] = stored(module, _exactly(f"{prefix}{name}", tensor, packing, role))


def _exactly(key: str, tensor: Tensor, packing: Packing, role: Role) -> Tensor:
    if tensor.dtype == (dtype := packing.headers[role].dtype):
        return tensor
    got, as_float = (torch.float8_e8m0fnu if each == torch.uint8 else each for each in (tensor.dtype, dtype))
    converted = tensor.view(got).float().to(as_float)
    if not torch.equal(converted.float(), tensor.view(got).float()):
        raise ValueError(f"{key}: expected {role} that {dtype} holds exactly, got others in {tensor.dtype}")
    return converted.view(dtype)
