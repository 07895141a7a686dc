"""What each process of the all-to-all tests runs. A case asserts that its rank's results are those of one process."""

import contextlib
import copy
import itertools
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from safe_ragged import MoE
from safe_ragged._core import torch_private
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


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return parts


def assert_one_value(tensor):
    assert all(torch.equal(part, tensor) for part in gathered(tensor))


def shardings(make):
    """A new layer in each way to shard it, with FSDP's replicas too."""
    n_ranks = dist.get_world_size()
    mesh, grid = mesh_of(), mesh_of(2, n_ranks // 2) if n_ranks > 1 else mesh_of(1, 1)
    yield shard_experts(make(), mesh)
    yield fully_shard(shard_experts(make(), grid["ep"]), mesh=grid["dp"])
    yield fully_shard(make(), mesh=mesh)
    yield fully_shard(make(), mesh=grid)


def initialisation():
    mesh = mesh_of()
    with torch.device("meta"):
        shard_experts(MoE(16, 8, 8, 2), mesh).reset_parameters()
    for layer in shardings(partial(MoE, 16, 8, 8, 2, bias=True, shared_inner=8, choice_bias=True, device="meta")):
        layer.reset_parameters()
        layer.to_empty(device=DEVICE)
        for seed, with_children in itertools.product((0, dist.get_rank()), {False, layer.exchange is not None}):
            for parameter in layer.parameters():
                parameter.detach().to_local().fill_(torch.nan)
            torch.manual_seed(seed)
            for module in layer.modules() if with_children else [layer]:
                module.reset_parameters()
            for name, parameter in layer.named_parameters():
                values, bound = whole(parameter.detach()), (8 if "down" in name else 16) ** -0.5
                assert_one_value(values)
                assert len(values.unique(dim=0)) == len(values) and bound / 2 < values.abs().max() <= bound, name
            assert not layer.choice_bias.any()


def one_choice_bias():
    n_ranks = dist.get_world_size()
    counts = torch.randint(100, (n_ranks, 8), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    expected = (counts.float().mean() - counts.float().mean(0)).sign()
    own_group = mesh_of(n_ranks, 1).get_group("ep")
    for layer in shardings(partial(MoE, 16, 8, 8, 2, choice_bias=True, device=DEVICE)):
        for group in None, dist.group.WORLD, own_group:
            layer.update_choice_bias(counts[dist.get_rank()], 1, group=group)
        layer.update_choice_bias(counts.sum(0), 1)
        assert torch.equal(layer.choice_bias, 4 * expected)


def one_rank_needs_the_gradient_of_x(frozen=(), n_tokens=0, wrap=lambda layer: layer):
    """Rank 0 does. The others have `n_tokens` that need none."""
    (one, many), rank, n_ranks = [model.layer for model in pair()], dist.get_rank(), dist.get_world_size()
    for layer in one, many:
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(not name.startswith(frozen))
    torch.manual_seed(1)
    x = torch.randn(5 + n_tokens * (n_ranks - 1), 16).to(DEVICE).requires_grad_()
    own = x.detach().split([5] + [n_tokens] * (n_ranks - 1))[rank].requires_grad_(rank == 0)
    one(x).sin().sum().backward()
    trained = [parameter for parameter in many.parameters() if parameter.requires_grad]
    # Unlike a plain backward(), this leaves out whatever does not lead to the inputs.
    wrap(many)(own).sin().sum().backward(inputs=trained + [own] * (rank == 0) if trained else None)
    got = [n_ranks * whole(parameter.grad) for parameter in trained]
    torch.testing.assert_close(got, [p.grad for p in one.parameters() if p.requires_grad], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(own.grad, x.grad[:5] if rank == 0 else None, rtol=1e-4, atol=1e-5)


def gradients_on_some_ranks():
    for frozen, n_tokens in itertools.product([(), ("router",), ("router", "w_", "b_"), ("",)], (0, 3)):
        one_rank_needs_the_gradient_of_x(frozen, n_tokens)
    one_rank_needs_the_gradient_of_x(wrap=lambda layer: partial(checkpoint, layer, use_reentrant=False))


def only_the_parameters_gradients_are_asked_for():
    layer = pair()[1].layer
    x = torch.randn(3, 16, device=DEVICE, requires_grad=dist.get_rank() == 0)
    got, expected = (torch.autograd.grad(layer(t).sum(), list(layer.parameters())) for t in (x, x.detach()))
    torch.testing.assert_close([*map(whole, got)], [*map(whole, expected)], rtol=0, atol=0)


def compile_whole(module):
    return torch.compile(module, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")


def compiled_ranks_that_differ():
    one_rank_needs_the_gradient_of_x(wrap=compile_whole)
    layers = [shard_experts(MoE(16, 8, 8, 2, device=DEVICE), mesh_of()) for _ in range(2)]
    x = torch.ones(3, 16, device=DEVICE)
    # Inductor on the CPU too, since it can drop an assertion that the other back ends keep.
    run = torch.compile(lambda layer, x: layer(x), fullgraph=True, dynamic=True)
    with torch.no_grad():
        run(layers[0], x)
        with torch._dynamo.config.patch(error_on_recompile=True), pytest.raises(RuntimeError, match=r"u\d"):
            run(layers[dist.get_rank() % 2], x)


def ranks_that_disagree():
    mesh, is_odd = mesh_of(), dist.get_rank() == 1
    options = {"hidden": 16, "inner": 8, "n_experts": 8, "k": 2, "device": DEVICE}
    for name, other in (
        ("n_experts", {"n_experts": 4}), ("n_experts", {"n_experts": 5}), ("inner", {"inner": 4}), ("k", {"k": 3}),
        ("activation", {"activation": "geglu"}), ("scale", {"scale": 2.0}), ("b_up", {"bias": True}),
        ("choice_bias", {"choice_bias": True}), ("w_up", {"dtype": torch.float16}), ("w_up", {"device": "meta"}),
    ):  # fmt: skip
        with pytest.raises(ValueError, match=f"expected the same {name} on every rank"):
            shard_experts(MoE(**options | (other if is_odd else {})), mesh)

    layer, other, frozen = (shard_experts(MoE(**options), mesh) for _ in range(3))
    x = torch.randn(3, 16, device=DEVICE)
    expected = layer(x)

    @contextlib.contextmanager
    def refused(message):
        with pytest.raises((ValueError, TypeError), match=message):
            yield
        assert torch.equal(layer(x), expected)  # the ranks are still in step

    with refused("the same dtypes"), torch.autocast(DEVICE, torch.float16 if is_odd else torch.bfloat16):
        layer(x)
    with refused("the same dtypes"), torch.autocast(DEVICE, torch.bfloat16, enabled=is_odd):
        layer(x)
    with refused("the same parameters to train"), torch.set_grad_enabled(is_odd):
        layer(x)
    with refused("the same layer"):
        (other if is_odd else layer)(x)
    with refused("the same parameters to train"):
        other.router.requires_grad_(is_odd)
        other(x)
    with refused("to require a gradient on every rank"), torch.set_grad_enabled(is_odd):
        frozen.requires_grad_(False)(x.clone().requires_grad_())
    for bad in x[:, :3], x.half(), None:
        with refused("x: expected"):
            layer(bad if is_odd else x)
    with refused("expected dense matrices for a sharded parameter"):
        layer.load_state_dict(MoE(**options).quantize("fp8").state_dict())


def mixed_precision_around_packed_experts():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for format in "fp8", "int4", "mxfp4":
        torch.manual_seed(0)
        layer = MoE(32, 32, 4, 2, bias=True, choice_bias=True, device=DEVICE).quantize(format)
        layer.choice_bias.normal_(4, 0.01)
        twin, x = copy.deepcopy(layer).bfloat16(), torch.randn(9, 32, device=DEVICE)
        out = fully_shard(layer, mesh=mesh_of(), mp_policy=policy)(x)
        out.sum().backward()
        torch.testing.assert_close(out, twin(x.bfloat16()))
        torch.testing.assert_close(dict(layer.named_buffers()), dict(twin.named_buffers()), rtol=0, atol=0)


CASES = {
    "plain": plain,
    "groups_and_a_general_activation": partial(plain, n_groups=4, k_groups=2, activation=torch.tanh, gated=False),
    "a_rank_has_no_tokens": partial(plain, "empty"),
    "a_rank_sends_nothing": partial(plain, "masked"),
    **{case.__name__: case for case in (a_rank_receives_nothing, checkpointed, without_the_private_collectives)},
    **{case.__name__: case for case in (inference, compiled, fsdp, save, load, errors)},
    **{case.__name__: case for case in (initialisation, one_choice_bias, mixed_precision_around_packed_experts)},
    **{case.__name__: case for case in (gradients_on_some_ranks, compiled_ranks_that_differ, ranks_that_disagree)},
    "only_the_parameters_gradients_are_asked_for": only_the_parameters_gradients_are_asked_for,
}


def main():
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo", timeout=timedelta(seconds=120)
    )  # a hang is a failure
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
