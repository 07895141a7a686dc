"""TRL's trainers dequantise MXFP4 and FP8 checkpoints. An adapter trains beside the packed matrices, so it need not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from .callers import caller_locals
from .experts import NAME


def _trainer_arguments() -> Mapping[str, Any]:
    """Those of the trainer's constructor, if one is running. TRL does not tell its loader what the model is for."""
    return caller_locals("trl.", "peft_config")


def is_preparing_for_vllm() -> bool:
    """Whether a trainer is being built that merges its adapter into the matrices, to send them to vLLM."""
    return bool(getattr(_trainer_arguments().get("args"), "use_vllm", False))


def _is_needless(quantization_config: Any) -> bool:
    """Whether TRL, and not its user, asks to dequantise, for a model in which only an adapter will train."""
    if not getattr(quantization_config, "dequantize", False):
        return False
    trainer = _trainer_arguments()
    options = getattr(trainer.get("args"), "model_init_kwargs", None) or {}
    is_users = trainer.get("quantization_config") is not None or "quantization_config" in options
    return trainer.get("peft_config") is not None and not is_users and not is_preparing_for_vllm()


@functools.cache
def keeping_packed_for_trl(get_hf_quantizer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_hf_quantizer)
    def get(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.get_text_config(decoder=True)._experts_implementation == NAME and _is_needless(quantization_config):
            quantization_config = None
        return get_hf_quantizer(config, quantization_config, *args, **kwargs)

    return get
