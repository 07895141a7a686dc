"""PEFT's wrapper of a parameter, with a forward pass that hands the factors to the experts."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from ..transformers.experts import NAME, is_experts
from ..weights import LoRA
from .packed import is_packed, is_packed_matrix, matrix_names, merge_refusal, stand_in


def adapts_experts(module: object) -> bool:
    """Whether it is the wrapper of a matrix of experts that follow `experts_implementation`."""
    if not isinstance(module, lora.ParamWrapper):
        return False
    base = module.get_base_layer()
    return is_experts(base) and module.parameter_name in matrix_names(base)


# PEFT knows its wrappers by the name of their class.
class ParamWrapper(lora.ParamWrapper):
    """It has no state of its own, so a wrapper changes to this class and back in place."""

    def _factors(self, adapter: str) -> tuple[Tensor, Tensor]:
        """PEFT keeps A as `[experts * rank, in]`, but B as `[out, rank * experts]`."""
        a, b = self.lora_A[adapter].weight, self.lora_B[adapter].weight
        return a.unflatten(0, (self.num_experts, -1)).mT, b.unflatten(1, (-1, self.num_experts)).permute(2, 1, 0)

    def _lora(self, adapters: list[str]) -> LoRA:
        """Several adapters add up to one, of the sum of their ranks."""
        if len(adapters) == 1:
            return LoRA(*self._factors(adapters[0]), self.scaling[adapters[0]])
        parts = [(*self._factors(adapter), self.scaling[adapter]) for adapter in adapters]
        return LoRA(torch.cat([a for a, _, _ in parts], 2), torch.cat([b * scale for _, b, scale in parts], 1))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        adapters = [adapter for adapter in self.active_adapters if adapter in self.lora_A]
        if self.disable_adapters or self.merged or not adapters:
            return super().forward(x, *args, **kwargs)
        experts = self.get_base_layer()
        if (got := experts.config._experts_implementation) != NAME:
            if is_packed(experts):
                raise ValueError(
                    f'experts_implementation: expected "{NAME}" for adapters on packed experts, got "{got}"'
                )
            message = f'PEFT merges the adapters on each call, since experts_implementation is "{got}" and not "{NAME}"'
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return super().forward(x, *args, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        # The base layer is the experts, or the wrapper of their other matrix, which passes this on.
        kwargs["lora_down" if self.parameter_name == "down_proj" else "lora_up"] = self._lora(adapters)
        return self.base_layer(x, *args, **kwargs)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        if is_packed_matrix(self.get_base_layer(), self.parameter_name):
            raise merge_refusal()
        super().merge(*args, **kwargs)

    def get_param(self) -> Tensor:
        """PEFT asks for the parameter to learn its device and dtype."""
        experts = self.get_base_layer()
        if not is_packed_matrix(experts, self.parameter_name):
            return super().get_param()
        return stand_in(experts, self.num_experts, self.in_features, self.out_features)
