"""The expert layer as an experts implementation of transformers."""

from __future__ import annotations

try:
    import transformers

    if tuple(int(part) for part in transformers.__version__.split(".")[:2]) < (5, 17):
        raise ImportError(f"found transformers {transformers.__version__}")
except ImportError as error:
    raise ImportError(f"safe_ragged.transformers needs transformers 5.17 or later: {error}") from error

from transformers import modeling_utils
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .adapters import hook_adapters
from .experts import NAME, OPTIONS, forward
from .fp8 import fp8_forward
from .loading import get_hf_quantizer, hook_loading
from .on_load import QuantizeExperts
from .trl import keeping_packed_for_trl

__all__ = ["QuantizeExperts", "register"]


def register(*, batch_invariant: bool | None = None) -> None:
    """Make `experts_implementation="safe_ragged"` known to transformers. It may be called again.

    A load that asks for it keeps a checkpoint's quantised matrices packed, and is checked. Others are left alone.
    A model with our experts then takes PEFT's adapters through any loader, and runs them unmerged.

    Args:
        batch_invariant: Set that option of `moe_experts` for the experts of all models. It starts as False.

    >>> import torch
    >>> from transformers import AutoModelForCausalLM, MixtralConfig
    >>> register()
    >>> config = MixtralConfig(vocab_size=10, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    >>> model = AutoModelForCausalLM.from_config(config, experts_implementation="safe_ragged")
    >>> tuple(model(torch.tensor([[1, 2, 3]])).logits.shape)
    (1, 3, 10)
    """
    if batch_invariant is not None:
        OPTIONS["batch_invariant"] = bool(batch_invariant)
    ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, fp8_forward)
    modeling_utils.get_hf_quantizer = keeping_packed_for_trl(get_hf_quantizer)
    hook_loading()
    hook_adapters()
