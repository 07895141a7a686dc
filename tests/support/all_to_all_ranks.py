"""What each process of the all-to-all tests runs. A case asserts that its rank's results are those of one process."""

import copy
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from safe_ragged import MoE, torch_private
from safe_ragged.distributed import shard_experts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Model(torch.nn.Module):
    def __init__(self, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        deepseek = {"score": "sigmoid", "choice_bias": True, "scale": 2.5, "router_dtype": torch.float32}
        self.first = torch.nn.Linear(16, 16)
        self.layer = MoE(16, 8, 8, 2, bias=True, router_bias=True, shared_inner=8, **deepseek, **options)
        self.to(DEVICE)

    def forward(self, x, mask, group=None):
        """The output, and the part of the loss that balances."""
        out, routed = self.layer(self.first(x), mask=mask, return_routed=True)
        return out, routed.balance_loss(group=group) + routed.z_loss(group=group), routed.counts


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def mesh_of(*shape):
    return dist.init_device_mesh(DEVICE, shape or (dist.get_world_size(),), mesh_dim_names=("dp", "ep")[not shape :])


def compare(one, many, run=None, idle=None, seed=1):
    """One step of `one` on all tokens, and of `many` on this rank's. Rank 0 is `idle`: "empty" or "masked"."""
    rank, n_ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed)
    sizes = [0 if (i, idle) == (0, "empty") else 4 + seed + 2 * i for i in range(n_ranks)]
    x, mask = torch.randn(sum(sizes), 16).to(DEVICE), (torch.rand(sum(sizes)) < 0.8).to(DEVICE)
    mask[: sizes[0] * (idle == "masked")] = False
    mine = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))

    def step(model, run, rows, group, n_parts):
        model.zero_grad()
        tokens = x[rows].clone().requires_grad_()
        out, balance, counts = run(tokens, mask[rows], group)
        (n_parts * out.sin().sum() + balance).backward()  # the mean over the parts is the loss of all tokens
        model.layer.update_choice_bias(counts, group=group)
        # Without FSDP, nothing averages the gradients outside the layer.
        averaged = model if isinstance(many.first.weight, DTensor) else model.layer
        gradients = {name: whole(parameter.grad) for name, parameter in averaged.named_parameters()}
        return out, tokens.grad / n_parts, gradients, model.layer.choice_bias, counts

    out, d_x, *expected, counts = step(one, one, slice(None), None, 1)
    got = step(many, many if run is None else run, mine, dist.group.WORLD, n_ranks)[:-1]
    torch.testing.assert_close(got, (out[mine], d_x[mine], *expected), rtol=1e-4, atol=1e-5)
    return counts


def pair(**options):
    """Only the first rank has the layer's right values before it is sharded."""
    one, many = Model(**options), Model(**options)
    many.layer = shard_experts(Model(seed=dist.get_rank(), **options).layer, mesh_of())
    return one, many


def plain(idle=None, **options):
    one, many = pair(**options)
    compare(one, many, idle=idle)
    assert many.layer.w_up.to_local().shape[0] == 8 // dist.get_world_size()


def a_rank_receives_nothing():
    one, many = pair()
    one.layer.choice_bias[4:] = many.layer.choice_bias[4:] = -9
    assert not compare(one, many)[4:].any()


def checkpointed():
    one, many = pair()
    compare(one, many, partial(checkpoint, many, use_reentrant=False))


def inference():
    one, many = pair()
    x = torch.randn(3 + dist.get_rank(), 16, device=DEVICE)
    with torch.inference_mode():
        torch.testing.assert_close(many.layer(x), one.layer(x))


def without_the_private_collectives():
    with mock.patch.object(torch_private, "_collectives", None):
        plain()


def compiled():
    one, many = pair()
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    run = torch.compile(many, fullgraph=True, dynamic=True, backend=backend)
    compare(one, many, run)
    with torch._dynamo.config.patch(error_on_recompile=True):
        one.layer.choice_bias[4:] = many.layer.choice_bias[4:] = -9
        compare(one, many, run, "masked", seed=5)


def with_fsdp(seed=0):
    """The manual's recipe."""
    model, n_ranks = Model(seed), dist.get_world_size()
    mesh = mesh_of(2, n_ranks // 2) if n_ranks > 1 else mesh_of(1, 1)
    fully_shard(shard_experts(model.layer, mesh["ep"]), mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh)


def fsdp():
    one, many = Model(), with_fsdp()
    for seed in (1, 2):
        compare(one, many, seed=seed)
        norms = [whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 10)) for model in (one, many)]
        torch.testing.assert_close(*norms, rtol=1e-4, atol=0)
        for model in (one, many):
            torch.optim.SGD(model.parameters(), 0.01, foreach=True).step()  # the default on a GPU


def save():
    dcp.save(with_fsdp().state_dict(), checkpoint_id="saved")


def load():
    """What another world size saved, into a layer that was sharded on the meta device."""
    many = Model(seed=1)
    many.layer = shard_experts(many.layer.to("meta"), mesh_of()).to_empty(device=DEVICE)
    dcp.load(many.state_dict(), checkpoint_id="saved")
    compare(Model(), many)


def errors():
    layer, mesh = Model().layer, mesh_of()
    with_parameters = MoE(4, 4, 4, 2, activation=torch.nn.PReLU(), gated=False)
    for arguments, message in (
        ((MoE(4, 4, 5, 2), mesh), "mesh: expected one dimension whose size divides the 5 experts"),
        ((layer, mesh_of(1, dist.get_world_size())), "mesh: expected one dimension"),
        ((with_parameters, mesh), "got activation.weight"),
        ((shard_experts(copy.deepcopy(layer), mesh), mesh), "not sharded yet"),
    ):
        with pytest.raises(ValueError, match=message):
            shard_experts(*arguments)


CASES = {
    "plain": plain,
    "groups_and_a_general_activation": partial(plain, n_groups=4, k_groups=2, activation=torch.tanh, gated=False),
    "a_rank_has_no_tokens": partial(plain, "empty"),
    "a_rank_sends_nothing": partial(plain, "masked"),
    **{case.__name__: case for case in (a_rank_receives_nothing, checkpointed, without_the_private_collectives)},
    **{case.__name__: case for case in (inference, compiled, fsdp, save, load, errors)},
}


def main():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    for name in sys.argv[1:]:
        try:
            CASES[name]()
            outcome = "passed"
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        Path(f"{name}.{dist.get_rank()}.txt").write_text(outcome)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
