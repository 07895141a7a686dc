"""The gates of transformers that are a `ClampedSwiGLU`.

A release or a user's patch may have changed one. So each is tried when its module is imported, and from then on only
that very function counts.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..activations import ClampedSwiGLU
from .imports import when_imported

ApplyGate = Callable[[Any, Tensor], Tensor]


class Clamp(NamedTuple):
    """How to read an experts module as a `ClampedSwiGLU`. The strings are names of its attributes."""

    limit: str
    alpha: str | None = None
    offset: float = 0.0
    interleaved: bool = False
    calls_act_fn: bool = False
    """Whether it takes its SiLU from `act_fn`."""
    unset: tuple[str, ...] = ()
    """The options that would give it another function."""

    def read(self, experts: Any, has_silu: bool) -> ClampedSwiGLU | None:
        options = [getattr(experts, name, None) for name in self.unset]
        if (self.calls_act_fn and not has_silu) or not all([it is None or it is False for it in options]):
            return None
        alpha, limit = getattr(experts, self.alpha) if self.alpha else 1.0, getattr(experts, self.limit)
        # A tensor may be trained, and a limit of 0 may stand for none.
        if isinstance(alpha, (int, float)) and isinstance(limit, (int, float)) and limit > 0:
            return ClampedSwiGLU(alpha, limit, offset=self.offset, interleaved=self.interleaved)
        return None


_FAMILIES = {
    "deepseek_v4": ("DeepseekV4Experts", Clamp("limit", calls_act_fn=True)),
    "glm5_next": ("Glm5NextTextExperts", Clamp("swiglu_limit")),
    "gpt_oss": ("GptOssExperts", Clamp("limit", "alpha", offset=1.0, interleaved=True)),
    "hy_v4": ("HYV4Experts", Clamp("swiglu_limit")),
    "hy_v4_vl": ("HYV4VLExperts", Clamp("swiglu_limit")),
    "minimax_m3_vl": ("MiniMaxM3VLExperts", Clamp("swiglu_limit", "swiglu_alpha", offset=1.0)),
    "openai_privacy_filter": ("OpenAIPrivacyFilterExperts", Clamp("limit", "alpha", offset=1.0)),
}
_FP8_CLAMPS = (
    Clamp("limit", calls_act_fn=True, unset=("swiglu_alpha", "gate_softcap", "limit_after_act")),
    Clamp("limit", "swiglu_alpha", offset=1.0, unset=("gate_softcap",)),
    Clamp("swiglu_limit", "swiglu_alpha", offset=1.0, unset=("gate_softcap",)),  # in transformers 5.17
)
_confirmed: dict[ApplyGate, list[Clamp]] = {}


class _StandIn(SimpleNamespace):
    def __getattr__(self, name: str) -> None:
        raise RuntimeError(f"the gate reads {name}")  # an AttributeError would let `getattr` take its default


def computes(apply_gate: ApplyGate, clamp: Clamp) -> bool:
    """Try a gate on values both sides of its limit, on a module that has only what `clamp` names."""
    values = torch.logspace(-1, 5, 19, dtype=torch.float64, device="cpu")
    values = torch.cat([-values, values])
    pairs = torch.cartesian_prod(values, values).view(38, 38, 2)
    pre = (pairs if clamp.interleaved else pairs.mT).flatten(1)
    for alpha, limit in ((1.5, 4.0), (0.7, 9.0)):
        experts = _StandIn(**dict.fromkeys(clamp.unset), **{clamp.limit: limit})
        if clamp.alpha:
            setattr(experts, clamp.alpha, alpha)
        if clamp.calls_act_fn:
            experts.act_fn = nn.functional.silu
        known = ClampedSwiGLU(alpha if clamp.alpha else 1.0, limit, offset=clamp.offset, interleaved=clamp.interleaved)
        try:
            torch.testing.assert_close(apply_gate(experts, pre.clone()), known(pre), rtol=1e-12, atol=1e-12)
        except Exception:  # it is someone else's code, and whatever it does then, it is not this function
            return False
    return True


def _confirm(class_name: str, clamps: tuple[Clamp, ...], module: ModuleType) -> None:
    if apply_gate := getattr(getattr(module, class_name, None), "_apply_gate", None):
        _confirmed[apply_gate] = [clamp for clamp in clamps if computes(apply_gate, clamp)]


def clamped_gate(experts: Any, has_silu: bool) -> ClampedSwiGLU | None:
    """The gate of the module's class, if it is known as one. `has_silu` tells whether `act_fn` is plain SiLU."""
    for clamp in _confirmed.get(type(experts)._apply_gate, ()):
        if (gate := clamp.read(experts, has_silu)) is not None:
            return gate
    return None


when_imported("transformers.integrations.finegrained_fp8", partial(_confirm, "FP8Experts", _FP8_CLAMPS))
for _family, (_class_name, _clamp) in _FAMILIES.items():
    when_imported(f"transformers.models.{_family}.modeling_{_family}", partial(_confirm, _class_name, (_clamp,)))
