"""Where we enter vLLM: when a layer chooses its method, and when a model's weights have been loaded."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from .._ops.backend import backend_for, build_name
from . import SWITCH, logger
from .method import MEMBERS, SafeRaggedExperts, is_ready, take_over
from .refusals import activation_of, most_tokens, why_not
from .routing import take_over_topk
from .storage import storage_of

# We define these, so nothing would fail if vLLM had ceased to ask for them.
_OVERRIDDEN = {
    FusedMoEMethodBase: MEMBERS.keys() - {"all_to_all", "run"},
    FusedTopKRouter: ["_compute_routing"],
    RoutedExperts: ["_get_quant_method", "expert_map"],
    MoERunner: ["process_weights_after_loading"],
    envs: ["environment_variables"],
}


@dataclasses.dataclass
class _Loading:
    """What this process knows of the models that it loads."""

    reasons: WeakKeyDictionary[RoutedExperts, str] = dataclasses.field(default_factory=WeakKeyDictionary)
    runners: WeakKeyDictionary[MoERunner, int] = dataclasses.field(default_factory=WeakKeyDictionary)
    """Those that wait for their weights, each with the identity of its engine: a start may have failed before."""
    summaries: set[str] = dataclasses.field(default_factory=set)
    """Of each model so far: a draft model may follow the one that is served."""


_loading = _Loading()


def _choose(layer: RoutedExperts, method: FusedMoEMethodBase) -> None:
    config = get_current_vllm_config()
    try:
        storage = storage_of(method)
        reason = why_not(config, layer, storage, type(method).__name__)
    except AttributeError as error:
        reason = f"this vLLM lacks a name that we need ({error})"
    if reason is not None:
        _loading.reasons[layer] = reason
        return
    activation = activation_of(layer.moe_config)
    assert storage is not None and activation is not None
    take_over(method, storage, activation)
    # vLLM uses a folder that the user names whatever the cache's key.
    compilation = config.compilation_config
    if compilation.cache_dir and os.path.basename(compilation.cache_dir) != "safe_ragged":
        compilation.cache_dir = os.path.join(compilation.cache_dir, "safe_ragged")


def _summary(layers: list[RoutedExperts]) -> str:
    others = [layer for layer in layers if not isinstance(layer.quant_method, SafeRaggedExperts)]
    reasons = Counter(_loading.reasons.get(layer, "the model chooses its own kernel") for layer in others)
    parts = [f"vLLM runs {count}, since {reason}" for reason, count in reasons.items()]
    return "; ".join([f"safe_ragged runs {len(layers) - len(others)} of {len(layers)} MoE layers", *parts])


def _call(layer: RoutedExperts, n_tokens: int) -> None:
    moe = layer.moe_config
    x = torch.zeros(n_tokens, moe.hidden_dim, dtype=moe.in_dtype, device=moe.device)
    # Shared experts that vLLM has joined to the routed ones take slots too.
    slots = n_tokens, moe.experts_per_token + layer.expert_map_manager.num_fused_shared_experts
    layer.quant_method.run(layer, x, x.new_zeros(slots, dtype=torch.int32), x.new_zeros(slots, dtype=torch.float32))


def _warm_up(runners: list[MoERunner]) -> None:
    """vLLM itself tries only some token counts before it serves."""
    moe = runners[0].moe_config
    like = torch.empty(0, dtype=moe.in_dtype, device=moe.device)
    calls: dict[Callable[[int], object], Hashable] = {}
    for runner in runners:
        layer = runner.routed_experts
        calls[functools.partial(_call, layer)] = tuple(parameter.shape for parameter in layer.parameters())
        if not layer.quant_method.batch_invariant:  # a token must get the same weights in any batch
            take_over_topk(runner.router, like)
    backend_for(like).warm_up(calls, max(most_tokens(runner.moe_config) for runner in runners))


def _finish_loading(engine: int) -> None:
    """vLLM processes the weights of all layers before it calls any runner, so the first can act for all."""
    runners = [runner for runner, its_engine in _loading.runners.items() if its_engine == engine]
    _loading.runners.clear()
    _loading.summaries.add(summary := _summary([runner.routed_experts for runner in runners]))
    init_logger(logger.name).info_once("%s", summary)
    if ours := [runner for runner in runners if is_ready(runner.routed_experts.quant_method)]:
        _warm_up(ours)


def install() -> None:
    """Raise `AttributeError`, with nothing changed, if a name is gone."""
    for owner, names in _OVERRIDDEN.items():
        for name in names:
            getattr(owner, name)
    if SWITCH in envs.environment_variables:
        return
    get_method, make_runner = RoutedExperts._get_quant_method, MoERunner.__init__
    after_loading = MoERunner.process_weights_after_loading

    @functools.wraps(get_method)
    def get_our_method(layer: RoutedExperts, *args: object, **kwargs: object) -> FusedMoEMethodBase:
        _choose(layer, method := get_method(layer, *args, **kwargs))
        return method

    @functools.wraps(make_runner)
    def make_and_note_runner(runner: MoERunner, *args: object, **kwargs: object) -> None:
        make_runner(runner, *args, **kwargs)
        _loading.runners[runner] = id(get_current_vllm_config().compilation_config.static_forward_context)

    @functools.wraps(after_loading)
    def finish_loading(runner: MoERunner) -> None:
        after_loading(runner)
        if runner in _loading.runners:
            _finish_loading(_loading.runners[runner])

    RoutedExperts._get_quant_method = get_our_method
    MoERunner.__init__, MoERunner.process_weights_after_loading = make_and_note_runner, finish_loading
    # The key of vLLM's compiled code holds the value of each variable here, and Ray's workers inherit those so named.
    # Which layers are ours counts too: vLLM pads some of its own.
    envs.environment_variables[SWITCH] = lambda: f"{build_name()}: {sorted(_loading.summaries)}"
