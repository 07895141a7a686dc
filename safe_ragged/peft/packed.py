"""Shows packed matrices to PEFT as the dense parameters that they stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Experts

from ..transformers.experts import packed_weights, up_name
from ..transformers.fp8 import fp8_weights
from ..transformers.linear import Int4Linear


def is_experts(module: nn.Module) -> bool:
    """Whether it takes its forward pass from `experts_implementation`."""
    return hasattr(module, "is_concatenated")


def is_packed(experts: Any) -> bool:
    return isinstance(experts, FP8Experts) or not hasattr(experts, "down_proj")


def _one_nan(module: nn.Module, shape: Sequence[int], dtype: torch.dtype | None) -> nn.Parameter:
    value = torch.full((), torch.nan, dtype=dtype, device=next(module.parameters()).device)
    return nn.Parameter(value.expand(shape), requires_grad=False)


def stand_in(experts: Any, n_experts: int, n_in: int, n_out: int) -> nn.Parameter:
    """It has the shape, dtype and device that dense matrices would have in this module, and takes no memory."""
    shape = (n_experts, n_in, n_out) if experts.is_transposed else (n_experts, n_out, n_in)
    return _one_nan(experts, shape, experts.config.dtype)


def _dense_parameters(module: Any) -> dict[str, nn.Parameter | None]:
    """In a dense module's order: PEFT nests its wrappers in that order, and a file's keys spell the nesting."""
    if isinstance(module, Int4Linear):
        return {"weight": _one_nan(module, (module.out_features, module.in_features), module.weight_scale.dtype)}
    dense: dict[str, nn.Parameter | None] = {}
    if is_experts(module) and is_packed(module):
        for name in (up_name(module), "down_proj"):
            w = (fp8_weights if isinstance(module, FP8Experts) else packed_weights)(module, name)
            dense |= {name: stand_in(module, *w.shape), f"{name}_bias": module._parameters.get(f"{name}_bias")}
    return dense


@contextmanager
def as_if_dense(model: nn.Module) -> Iterator[None]:
    """Give each packed module stand-ins for its matrices."""
    changes = [
        (module, module._parameters, dense) for module in model.modules() if (dense := _dense_parameters(module))
    ]
    for module, own, dense in changes:
        module._parameters = dense | {name: parameter for name, parameter in own.items() if name not in dense}
    try:
        yield
    finally:
        for module, own, _ in changes:
            module._parameters = own
