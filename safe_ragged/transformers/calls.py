"""The calls through which a transformers model reaches our kernels."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .experts import NAME, is_experts
from .fp8 import LINEARS
from .linear import Int4Linear, PackedLinear


def _is_ours(module: Any) -> bool:
    if is_experts(module):
        return module.config._experts_implementation == NAME
    return type(module) in (PackedLinear, Int4Linear, *LINEARS.values())


def examples_of(model: Any) -> list[tuple[nn.Module, tuple[Tensor, ...], dict[str, Any]]]:
    """Run a few tokens, because only the model knows its routers' dtypes and its adapters."""
    examples = {}

    def note(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        adapters = {name: value for name, value in kwargs.items() if name.startswith("lora_")}
        others = {name: value for name, value in kwargs.items() if name not in adapters}
        inputs = inspect.signature(module.forward).bind(*args, **others).args
        examples[module] = module, tuple(t.flatten(0, 1) if t.dim() > 2 else t for t in inputs), adapters

    with contextlib.ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        hooks = [m.register_forward_pre_hook(note, with_kwargs=True) for m in model.modules() if _is_ours(m)]
        for hook in hooks:
            stack.enter_context(hook)
        for module in model.modules():  # in training, checkpointing would hide which inputs need gradients
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        if hooks:
            model(**{name: tensor.to(model.device) for name, tensor in model.dummy_inputs.items()})
    return list(examples.values())
