"""Shows packed matrices to PEFT as the dense parameters that they stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

from ..transformers.experts import is_experts, packed_weights, up_name
from ..transformers.fp8 import fp8_weights
from ..transformers.linear import Int4Linear


class _StandIn(nn.Parameter):
    """It has a shape, a dtype and a device, but no values."""

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **options: Any) -> Any:
        raise ValueError(
            "peft_config: expected options that leave packed matrices alone, got one that reads or copies them, as "
            "use_dora, modules_to_save, PiSSA and OLoRA do. Drop it for these modules, or load the model dequantised."
        )


def is_packed(module: Any) -> bool:
    if is_experts(module):
        return isinstance(module, FP8Experts) or not hasattr(module, "down_proj")
    return isinstance(module, Int4Linear) or (isinstance(module, FP8Linear) and module.weight.element_size() == 1)


def _stand_in(module: nn.Module, shape: Sequence[int], config: Any) -> nn.Parameter:
    dtype = getattr(torch, config.dtype) if isinstance(config.dtype, str) else config.dtype  # `save_pretrained` does so
    value = torch.empty((), dtype=dtype, device=next(module.parameters()).device)
    return _StandIn(value.expand(shape), requires_grad=False)


def stand_in(experts: Any, n_experts: int, n_in: int, n_out: int) -> nn.Parameter:
    """It has the shape, dtype and device that dense matrices would have in this module, and takes no memory."""
    shape = (n_experts, n_in, n_out) if experts.is_transposed else (n_experts, n_out, n_in)
    return _stand_in(experts, shape, experts.config)


def _dense_parameters(module: Any, config: Any) -> dict[str, nn.Parameter | None]:
    """In a dense module's order: PEFT nests its wrappers in that order, and a file's keys spell the nesting."""
    if not is_experts(module):
        return {"weight": _stand_in(module, (module.out_features, module.in_features), config)}
    dense: dict[str, nn.Parameter | None] = {}
    for name in (up_name(module), "down_proj"):
        w = (fp8_weights if isinstance(module, FP8Experts) else packed_weights)(module, name)
        dense |= {name: stand_in(module, *w.shape), f"{name}_bias": module._parameters.get(f"{name}_bias")}
    return dense


@contextmanager
def as_if_dense(model: nn.Module) -> Iterator[None]:
    """Give each packed module stand-ins for its matrices."""
    config = next(filter(is_experts, model.modules())).config
    changes = [(m, m._parameters, _dense_parameters(m, config)) for m in filter(is_packed, model.modules())]
    for module, own, dense in changes:
        module._parameters = dense | {name: parameter for name, parameter in own.items() if name not in dense}
    try:
        yield
    finally:
        for module, own, _ in changes:
            module._parameters = own
