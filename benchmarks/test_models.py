"""The whole-model benchmark does the work of the real models, here with small ones on the CPU."""

import pickle

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import DynamicCache

from benchmarks import generation, models
from benchmarks.models import Workload
from tests.support.models import assert_same, token_ids

SMALL = {
    "vocab_size": 50,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "intermediate_size": 8,
    "moe_intermediate_size": 8,
}


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(models, "DEVICE", "cpu")
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("name", models.MODELS)
@pytest.mark.parametrize(("length", "context"), [(1, 6), (6, 6), (6, None)], ids=["decode", "prefill", "training"])
def test_a_step_is_the_models_own_forward_in_two_graphs(length, context, name):
    model, ids = models.build(models.MODELS[name] | SMALL).float(), token_ids(2, length)
    model.set_experts_implementation("safe_ragged")
    counters.clear()
    result = models.make_step(model, Workload("", 2, length, context, ()), ids, backend="eager")()
    assert counters["stats"]["unique_graphs"] == 2

    def with_gradients(result):
        return {"result": result} | {name: p.grad for name, p in model.named_parameters() if context is None}

    got = with_gradients(result)
    model.zero_grad()
    model.set_experts_implementation("eager")
    cache = DynamicCache()
    for i, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = i
        past = torch.zeros(2, model.config.num_key_value_heads, 6 - length, layer.self_attn.head_dim)
        cache.update(past, past, i)
    if context is None:
        result = model(ids, labels=ids).loss
        result.backward()
    else:
        result = model(ids, past_key_values=cache).logits[:, -1:]
    assert_same(got, with_gradients(result))


def test_plain_generate_has_a_cache_for_each_layer_and_the_same_tokens_on_every_side():
    model = models.build(generation.SETTINGS | SMALL).float().eval()
    ids = generation._prompt(model, 2)
    assert [layer.get_seq_length() for layer in model(ids).past_key_values.layers] == [1, 1]
    ours, *peers = (generation._generate(model, name, ids) for name in (models.OURS, *generation.PEERS))
    assert ours.shape == (2, 1 + generation.N_STEPS)
    assert all(ours.equal(tokens) for tokens in peers)


def test_a_failure_costs_only_its_own_cell(monkeypatch):
    def first_call(model, workload, implementation):
        if (workload.batch, implementation) == (32, "batched_mm"):
            raise torch.OutOfMemoryError
        return {"safe_ragged": 2.0, "grouped_mm": 6.0, "batched_mm": 4.0}[implementation]

    monkeypatch.setattr(models, "MODELS", {"small": models.MODELS["Granite-1B"] | SMALL})
    monkeypatch.setattr(models, "_first_call", first_call)
    monkeypatch.setattr(models, "_measure", lambda model, workload, steps: (steps, {}, {}))
    rows = models.run()
    assert [row["Speed-up"] for row in rows] == [2, 3, 3, 3]
    assert [row.get("Failed") for row in rows] == [None, "batched_mm: OutOfMemoryError", None, None]


def test_the_warm_up_covers_every_cell_and_can_go_to_other_processes():
    jobs = pickle.loads(pickle.dumps(models.warm_up_jobs()))
    cells = {(job.args[0]["model_type"], *job.args[1:]) for job in jobs}
    assert len(cells) == len(models.MODELS) * sum(1 + len(workload.peers) for workload in models.WORKLOADS)
