"""Plain `generate`, with no compiler and no CUDA graph, beside transformers' own experts."""

import functools

import torch

from .models import MODELS, OURS, build
from .timing import compare_wall_us

SETTINGS = MODELS["Qwen3-30B, 8 of 48 layers"]
BATCHES, N_STEPS, PEERS = (1, 32), 16, ("grouped_mm", "batched_mm")


def _generate(model, implementation, ids):
    """A prompt of one token makes every step a decode step."""
    model.set_experts_implementation(implementation)
    lengths = {"min_new_tokens": N_STEPS, "max_new_tokens": N_STEPS}
    return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)


def _prompt(model, batch):
    return torch.randint(model.config.vocab_size, (batch, 1), device=model.device)


def _warm_up(batch):
    model = build(SETTINGS | {"num_hidden_layers": 1}).eval()
    _generate(model, OURS, _prompt(model, batch))


def warm_up_jobs():
    return [functools.partial(_warm_up, batch) for batch in BATCHES]


def measure(model, batch):
    ids = _prompt(model, batch)
    times = compare_wall_us({name: functools.partial(_generate, model, name, ids) for name in (OURS, *PEERS)}, rounds=5)
    steps = {f"{name} (ms)": time / N_STEPS / 1000 for name, time in times.items()}
    return {"Batch": batch, **steps, "Speed-up": min(times[peer] for peer in PEERS) / times[OURS]}


def run():
    model = build(SETTINGS).eval()
    return [measure(model, batch) for batch in BATCHES]
