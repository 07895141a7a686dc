"""Shows packed matrices to PEFT as the dense parameters that they stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.nn.utils import parametrize
from transformers import PreTrainedConfig
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

from ..transformers.experts import is_experts, up_name
from ..transformers.fp8 import fp8_weights
from ..transformers.packed import packed_weights


class _StandIn(nn.Parameter):
    """It has a shape, a dtype and a device, but no values."""

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **options: Any) -> Any:
        raise ValueError(
            "peft_config: expected options that leave packed matrices alone, got one that reads or copies them, as "
            "use_dora, modules_to_save, PiSSA and OLoRA do. Drop it for these modules, or load the model dequantised."
        )


def matrix_names(experts: nn.Module) -> tuple[str, str]:
    return up_name(experts), "down_proj"


def is_packed_matrix(module: nn.Module, name: str) -> bool:
    """Whether codes have taken the place of this matrix, under its name or under another."""
    if parametrize.is_parametrized(module, name):
        return False
    w = module._parameters.get(name, vars(module).get(name))
    return w is None or not w.is_floating_point() or w.element_size() == 1


def is_packed(module: nn.Module) -> bool:
    """Whether it is experts or a linear layer with a packed matrix. PEFT knows other libraries' layers by itself."""
    if is_experts(module):
        return any(is_packed_matrix(module, name) for name in matrix_names(module))
    is_ours = isinstance(module, nn.Linear) and type(module).__module__.startswith("safe_ragged.")
    return (is_ours or isinstance(module, FP8Linear)) and is_packed_matrix(module, "weight")


def adapts_packed(layer: BaseTunerLayer) -> bool:
    """Whether one of PEFT's layers is for a packed matrix, or for one of the tensors that it is made of."""
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    if is_experts(base) and name in matrix_names(base):
        return is_packed_matrix(base, name)
    return is_packed(base) and not name.endswith("bias")


def merge_refusal() -> ValueError:
    return ValueError(
        "model: expected dense matrices to merge an adapter into, got packed ones. Save the adapter, load it onto "
        "the dequantised model, and merge it there."
    )


def _stand_in(module: nn.Module, shape: Sequence[int], config: PreTrainedConfig) -> nn.Parameter:
    dtype = getattr(torch, config.dtype) if isinstance(config.dtype, str) else config.dtype  # `save_pretrained` does so
    value = torch.empty((), dtype=dtype, device=next(module.parameters()).device)
    return _StandIn(value.expand(shape), requires_grad=False)


def stand_in(experts: Any, n_experts: int, n_in: int, n_out: int) -> nn.Parameter:
    """It has the shape, dtype and device that dense matrices would have in this module, and takes no memory."""
    shape = (n_experts, n_in, n_out) if experts.is_transposed else (n_experts, n_out, n_in)
    return _stand_in(experts, shape, experts.config)


def _dense_parameters(module: Any, config: PreTrainedConfig) -> dict[str, nn.Parameter | None]:
    """In a dense module's order: PEFT nests its wrappers in that order, and a file's keys spell the nesting."""
    if not is_experts(module):
        return {"weight": _stand_in(module, (module.out_features, module.in_features), config)}
    dense: dict[str, nn.Parameter | None] = {}
    for name in matrix_names(module):
        dense |= {key: module._parameters.get(key) for key in (name, f"{name}_bias")}
        if is_packed_matrix(module, name):
            w = (fp8_weights if isinstance(module, FP8Experts) else packed_weights)(module, name)
            dense[name] = stand_in(module, *w.shape)
    return dense


@contextmanager
def as_if_dense(model: nn.Module) -> Iterator[None]:
    """Give each packed module stand-ins for its matrices."""
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    changes = [(m, m._parameters, _dense_parameters(m, configs[0])) for m in filter(is_packed, model.modules())]
    for module, own, dense in changes:
        module._parameters = dense | {name: parameter for name, parameter in own.items() if name not in dense}
    try:
        yield
    finally:
        for module, own, _ in changes:
            module._parameters = own
