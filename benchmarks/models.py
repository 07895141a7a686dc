"""Whole transformers models with our experts and with the built-in ones, in bfloat16 with random weights.

Every side runs the same code. To keep compilation short, one decoder layer is compiled and all layers share it; the
final norm, the head and the loss are a second graph, and the embeddings stay eager. A step is timed as one CUDA graph,
and a large one also by the wall clock. A training step is the forward and backward pass, without an optimizer.
"""

from __future__ import annotations

import gc
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.timing import compare_device_us, compare_wall_us
from safe_ragged.transformers import register

OURS = "safe_ragged"
DEVICE = "cuda"

MODELS: dict[str, dict[str, Any]] = {
    "Granite-1B": {
        "model_type": "granitemoe",
        "num_hidden_layers": 24,
        "vocab_size": 49155,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "intermediate_size": 512,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
    # The vocabulary is whole, so the head, which no side speeds up, has six times its share of the real model.
    "Qwen3-30B, 8 of 48 layers": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 8,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}


@dataclass(frozen=True)
class Workload:
    """`batch` sequences of `length` new tokens, at the end of a cache of `context`. Without a cache it trains."""

    name: str
    batch: int
    length: int
    context: int | None
    peers: tuple[str, ...]
    """`eager` cannot be compiled whole, and `deepgemm` and `sonicmoe` are kernels that transformers downloads."""
    tuned: bool = False
    """Use Inductor's coordinate descent on every side. Only then does `batched_mm` read its weights without a copy."""


# `batched_mm` takes one expert's weights for each slot, which is 200 GB or more at 8,192 tokens.
WORKLOADS = (
    Workload("decode, batch 1", 1, 1, 256, ("grouped_mm", "batched_mm"), tuned=True),
    Workload("decode, batch 32", 32, 1, 256, ("grouped_mm", "batched_mm")),
    Workload("prefill, 4 x 2,048 tokens", 4, 2048, 2048, ("grouped_mm",)),
    Workload("training, 4 x 2,048 tokens", 4, 2048, None, ("grouped_mm",)),
)


@dataclass
class LayerCache:
    """One layer's static cache. transformers' own would move on at every replay, and compile each layer anew."""

    keys: Tensor
    values: Tensor
    positions: Tensor

    def update(self, keys: Tensor, values: Tensor, *unused: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.positions, keys), self.values.index_copy_(2, self.positions, values)


def build(settings: dict[str, Any]) -> Any:
    """Make the model on the device, with weights that spread the tokens over the experts."""
    register()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.bfloat16)
    # Untrained attention gives all tokens nearly the same vector. At its usual size that vector would pick the experts.
    model.model.embed_tokens.weight.data.normal_()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.mul_(0.1)
    return model


def _layer(layer: Any, hidden: Tensor, rotary: Any, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
    return layer(hidden, position_embeddings=rotary, attention_mask=mask, past_key_values=cache)


def _head(model: Any, hidden: Tensor, labels: Tensor | None, scaling: float) -> Tensor:
    """The loss, or without labels the last token's logits."""
    logits = model.lm_head(model.model.norm(hidden[:, -1:] if labels is None else hidden))
    if scaling != 1:
        logits = logits / scaling
    return logits if labels is None else model.loss_function(logits, labels, vocab_size=logits.shape[-1])


def make_step(model: Any, workload: Workload, ids: Tensor, backend: str = "inductor") -> Callable[[], Tensor]:
    """Return one step of `workload` on `ids`, `[batch, length]`, with the experts that the model has at each call."""
    config, body, context = model.config, model.model, workload.context
    options = {"coordinate_descent_tuning": True} if workload.tuned else None
    run_layer = torch.compile(_layer, fullgraph=True, dynamic=False, backend=backend, options=options)
    run_head = torch.compile(_head, fullgraph=True, dynamic=False, backend=backend)
    multiplier, scaling = getattr(config, "embedding_multiplier", 1), getattr(config, "logits_scaling", 1)

    training, end = context is None, context or workload.length
    positions = torch.arange(end - workload.length, end, device=DEVICE)
    # `generate` passes a mask at each decode step with a static cache.
    mask = torch.ones(workload.batch, 1, 1, end, dtype=torch.bool, device=DEVICE) if workload.length == 1 else None
    shape = workload.batch, config.num_key_value_heads, end, body.layers[0].self_attn.head_dim
    past = partial(torch.zeros, shape, dtype=model.dtype, device=DEVICE)
    caches = [None if training else LayerCache(past(), past(), positions) for _ in body.layers]
    for layer in body.layers:
        layer.self_attn.layer_idx = 0  # or each layer would get a graph of its own
    model.train(training)

    @torch.set_grad_enabled(training)
    def step() -> Tensor:
        if training:
            model.zero_grad()
        hidden = body.embed_tokens(ids)
        if multiplier != 1:
            hidden = hidden * multiplier
        rotary = body.rotary_emb(hidden, positions[None])
        for layer, cache in zip(body.layers, caches, strict=True):
            hidden = run_layer(layer, hidden, rotary, mask, cache)
        result = run_head(model, hidden, ids if training else None, scaling)
        if training:
            result.backward()
        return result.detach()

    return step


def _first_call(model: Any, workload: Workload, implementation: str) -> Callable[[], Tensor]:
    """Return the step of `implementation`, compiled and known to give finite numbers."""
    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (workload.batch, workload.length), device=DEVICE)
    any_step = make_step(model, workload, ids)

    def step() -> Tensor:
        if model.config._experts_implementation != implementation:
            model.set_experts_implementation(implementation)
        return any_step()

    if not step().isfinite().all():
        raise FloatingPointError("the result is not finite")
    return step


def _peak_gib(model: Any, step: Callable[[], Tensor]) -> float:
    """The most that a step holds, with the weights and their gradients but nothing else of this process."""
    model.zero_grad()
    gc.collect()
    others = torch.cuda.memory_allocated() - sum(parameter.nbytes for parameter in model.parameters())
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - others) / 2**30


def _measure(
    model: Any, workload: Workload, steps: dict[str, Callable[[], Tensor]]
) -> tuple[dict[str, float], dict[str, float], dict[str, float]]:
    """Return each step's microseconds on the device and by the wall clock, and its peak GiB, where they apply."""
    wall = compare_wall_us(steps, rounds=21, batch_us=100_000) if workload.length > 1 else {}
    peaks = {name: _peak_gib(model, step) for name, step in steps.items() if workload.context is None}
    return compare_device_us({name: [step] for name, step in steps.items()}, rounds=11 if wall else 21), wall, peaks


def _speed_up(times: dict[str, float]) -> float:
    return min((time for key, time in times.items() if key != OURS), default=math.nan) / times.get(OURS, math.nan)


def _row(name: str, model: Any, workload: Workload) -> dict[str, str | float]:
    torch.compiler.reset()
    steps, failures = {}, []
    for implementation in (OURS, *workload.peers):
        try:
            steps[implementation] = _first_call(model, workload, implementation)
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{implementation}: {type(error).__name__}")
    times, wall, peaks = _measure(model, workload, steps)
    model.zero_grad()
    return {
        "Model": name,
        "Step": workload.name,
        **{f"{key} (ms)": times.get(key, math.nan) / 1000 for key in (OURS, "grouped_mm", "batched_mm")},
        "Speed-up": _speed_up(times),
        "Wall speed-up": _speed_up(wall),
        **{f"{key} peak (GiB)": peaks.get(key, math.nan) for key in (OURS, "grouped_mm")},
        **({"Failed": ", ".join(failures)} if failures else {}),
    }


def run() -> list[dict[str, str | float]]:
    """One row for each model and workload. The speed-up is over the faster peer; what was not measured is NaN."""
    rows = []
    for name, settings in MODELS.items():
        try:
            model = build(settings)
            for workload in WORKLOADS:
                rows.append(_row(name, model, workload))
        except Exception:
            traceback.print_exc()  # a fault on the device fails all that follows, but the rows so far are good
        model = None
    return rows


def _warm_up(settings: dict[str, Any], workload: Workload, implementation: str) -> None:
    torch.compiler.reset()
    _first_call(build(settings | {"num_hidden_layers": 1}), workload, implementation)
    gc.collect()
    torch.cuda.empty_cache()  # the process may go on to another job


def warm_up_jobs() -> list[Callable[[], None]]:
    """Jobs that fill the compilers' caches for `run`, each with a model of one layer. The longest come first."""
    workloads = sorted(WORKLOADS, key=lambda workload: (not workload.tuned, workload.context is not None))
    return [
        partial(_warm_up, settings, workload, implementation)
        for workload in workloads
        for settings in MODELS.values()
        for implementation in (OURS, *workload.peers)
    ]
