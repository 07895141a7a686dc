"""The names that a model holds if it was pickled when each format had its own quantizer. No load uses them."""

from __future__ import annotations

from typing import Any

from transformers.core_model_loading import MergeModulelist, SplitModulelist
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import use_experts_implementation
from transformers.quantizers.base import HfQuantizer

from .experts import require_our_experts as _require_our_experts  # noqa: F401

# The class follows `experts_implementation` only once a load has decorated it, and unpickling is no load.
if not hasattr(FP8Experts.forward, "__wrapped__"):
    use_experts_implementation(FP8Experts, experts_interface=ALL_FP8_EXPERTS_FUNCTIONS)


class _Loaded(HfQuantizer):
    is_trainable = is_compileable = is_qat_trainable = True

    def is_serializable(self) -> bool:
        return True


PackedMxfp4 = PackedFP8 = PackedInt4 = _Loaded


class _Unstack(SplitModulelist):
    """In transformers 5.17 its base drops every dimension of size 1, such as that of scales by channel."""

    def convert(self, input_dict: dict[str, Any], *others: Any, **options: Any) -> dict[str, Any]:
        stack = next(iter(input_dict.values()))
        shape = (stack[0] if isinstance(stack, list) else stack).shape[1:]
        return {key: part.reshape(shape) for key, part in super().convert(input_dict, *others, **options).items()}


class _Stack(MergeModulelist):
    @property
    def reverse_op(self) -> _Unstack:
        return _Unstack(self.dim)
