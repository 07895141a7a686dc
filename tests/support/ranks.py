"""What each process of the distributed tests runs: the manual's script, then the cases with its functions.

A case returns the results of two processes and those of one. Each rank saves them in the working folder.
"""

import importlib.util
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from safe_ragged import MoE, topk_route
from tests.support import oracle, published
from tests.support.checkpoints import load
from tests.support.manual import blocks
from tests.support.models import OperatorLog, loss_of, output_and_gradients, small_model, token_ids

manual = {}


def gathered(results):
    return {name: (t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for name, t in results.items()}


def expert_map(activation="swiglu", idle_rank=False, compiled=False):
    """Rank 0 holds experts 4, 0 and 2 in that order, and rank 1 the other two."""
    torch.manual_seed(0)
    width = 48 if activation == "swiglu" else 24
    shapes = {"x": (13, 16), "router": (16, 5)}
    experts = {"w_up": (5, 16, width), "w_down": (5, 24, 16), "b_up": (5, width), "b_down": (5, 16)}
    whole = {name: (torch.randn(shape) / 3).requires_grad_() for name, shape in (shapes | experts).items()}
    mine = torch.tensor([[4, 0, 2], [1, 3]][dist.get_rank()])
    local = {name: (t[mine] if name in experts else t).detach().requires_grad_() for name, t in whole.items()}
    table = torch.full((5,), -1).index_put((mine,), torch.arange(len(mine)))
    shift = torch.tensor([0.0, -9, 0, -9, 0]) if idle_rank else None

    def one(x, router, **matrices):
        weights, ids, _ = topk_route(x @ router, 2, bias=shift)
        assert (ids % 2 == 1).any() != idle_rank
        function = oracle.swiglu if activation == "swiglu" else activation
        return oracle.experts(x, ids, weights, **matrices, activation=function)

    def two(x, router, **matrices):
        weights, ids, _ = topk_route(x @ router, 2, bias=shift)
        return manual["sharded_experts"](x, ids, weights, **matrices, expert_map=table, activation=activation)

    def results(layer, leaves):
        out = layer(**leaves)
        loss_of(out).backward()
        return {"output": out, **{name: leaf.grad for name, leaf in leaves.items()}}

    got = results(torch.compile(two, fullgraph=True, backend="aot_eager") if compiled else two, local)
    return got, {name: t[mine] if name in experts else t for name, t in results(one, whole).items()}


def expert_parallel(family, idle_rank=False):
    model, ids = small_model(family, num_hidden_layers=2), token_ids()
    if idle_rank:
        for layer in model.model.layers:
            layer.mlp.router.bias.data[2:] = -100
    expected = output_and_gradients(model, ids)
    folder = f"{family}_{idle_rank}"
    model.save_pretrained(folder)
    dist.barrier()

    parallel = manual["load_expert_parallel"](folder)
    got = output_and_gradients(parallel, ids)
    with torch.no_grad(), OperatorLog() as log:  # later releases exchange tokens in another way without gradients
        got["inference"], expected["inference"] = parallel(ids).logits, expected["output"]
    assert [len(call[2]) for call in log.calls["experts"]] == [model.model.layers[0].mlp.experts.num_experts // 2] * 2
    if idle_rank:
        assert not expected["model.layers.0.mlp.experts.down_proj"][2:].any()
    return got, expected


def fsdp(family):
    model, ids, rank = small_model(family, num_hidden_layers=2), token_ids(), dist.get_rank()
    expected = gathered(output_and_gradients(model, ids))
    model.zero_grad()
    model.set_experts_implementation("safe_ragged")
    got = output_and_gradients(manual["shard"](model), ids[rank, None])
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return got, expected | {"output": expected["output"][rank, None]}


def fsdp_lora(family, shard_experts=False):
    """PEFT's own path in one process, and the patched one in two. FSDP's hooks may be under the wrappers too."""
    from safe_ragged.peft import patch
    from tests.support.adapters import adapted

    model, ids, rank = adapted(small_model(family, num_hidden_layers=2)), token_ids(), dist.get_rank()
    expected = gathered(output_and_gradients(model, ids))
    patch(model).zero_grad()
    for layer in model.get_base_model().model.layers:
        if shard_experts:
            fully_shard(layer.mlp.experts.get_base_layer(), mesh=manual["mesh"])
        fully_shard(layer, mesh=manual["mesh"])
    got = output_and_gradients(fully_shard(model, mesh=manual["mesh"]), ids[rank, None])
    assert len(got) == 9 and all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return got, expected | {"output": expected["output"][rank, None]}


def fsdp_layer(in_place=False):
    torch.manual_seed(0)
    # Five experts do not split evenly.
    layer, x, rank = MoE(16, 24, 5, 2, bias=True), torch.randn(2, 7, 16), dist.get_rank()

    def results(tokens):
        out = layer(tokens)
        if in_place:  # as a shared expert is added
            out += tokens.tanh()
        loss_of(out).backward()
        return gathered({"output": out, **{name: p.grad for name, p in layer.named_parameters()}})

    expected = results(x)
    layer.zero_grad()
    fully_shard(layer, mesh=manual["mesh"], reshard_after_forward=True)
    return results(x[rank, None]), expected | {"output": expected["output"][rank, None]}


def packed_checkpoint(is_expert_parallel):
    """transformers' plan shards it dense. FSDP2 shards it packed, and its mixed precision must not cast that."""
    folder, ids = Path(f"packed_{is_expert_parallel}"), token_ids()
    if dist.get_rank() == 0:
        formats = {"down_proj": published.nvfp4(), "experts.*proj$": published.fp8((16, 32))}
        with mock.patch("torch.distributed.is_initialized", lambda: False):  # or else saving waits for the other rank
            published.write(folder, formats | {published.LINEAR: published.packed_int()}, num_experts=4)
    dist.barrier()
    expected = load(folder, dtype=torch.float32 if is_expert_parallel else torch.bfloat16)(ids).logits
    if is_expert_parallel:
        model = manual["load_expert_parallel"](folder)
    else:
        model = fully_shard(load(folder), mesh=manual["mesh"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return {"output": model(ids).logits}, {"output": expected}


CASES = {
    "packed_expert_parallel": partial(packed_checkpoint, True),
    "packed_fsdp": partial(packed_checkpoint, False),
    "expert_map": expert_map,
    "expert_map_general": partial(expert_map, torch.tanh),
    "expert_map_idle_rank": partial(expert_map, idle_rank=True),
    "expert_map_general_idle_rank": partial(expert_map, torch.tanh, idle_rank=True),
    "expert_map_compiled": partial(expert_map, compiled=True),
    "expert_parallel_qwen3_moe": partial(expert_parallel, "qwen3_moe"),
    "expert_parallel_gpt_oss": partial(expert_parallel, "gpt_oss"),
    "expert_parallel_idle_rank": partial(expert_parallel, "gpt_oss", idle_rank=True),
    "fsdp_qwen3_moe": partial(fsdp, "qwen3_moe"),
    "fsdp_gpt_oss": partial(fsdp, "gpt_oss"),
    "fsdp_layer": fsdp_layer,
    "fsdp_layer_in_place": partial(fsdp_layer, in_place=True),
}
if importlib.util.find_spec("peft"):
    CASES["fsdp_lora_qwen3_moe"] = partial(fsdp_lora, "qwen3_moe")
    CASES["fsdp_lora_gpt_oss"] = partial(fsdp_lora, "gpt_oss", shard_experts=True)


def main():
    *script, last = (code for _, code in blocks("docs/distributed.md"))
    exec("\n".join(script), manual)
    for name, case in CASES.items():
        try:
            outcome = [gathered(results) for results in case()]
        except Exception:
            outcome = traceback.format_exc()
        torch.save(outcome, f"{name}.{dist.get_rank()}.pt")
    dist.barrier()
    exec(last, manual)


if __name__ == "__main__":
    main()
