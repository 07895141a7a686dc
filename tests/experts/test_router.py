"""`MoE` as today's models are trained: float32 logits, a shared expert, padding, and balancing."""

import copy
import functools
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from safe_ragged import MoE, Routed, route
from tests.support import oracle

DEEPSEEK = {"score": "sigmoid", "choice_bias": True, "n_groups": 4, "k_groups": 2, "scale": 2.5, "shared_inner": 6}


@pytest.mark.parametrize("way", ["router_dtype", "under autocast", "router.float()"])
def test_float32_logits_tell_close_experts_apart(target, way):
    dtype = torch.float32 if way == "under autocast" else torch.bfloat16
    router_dtype = None if way == "router.float()" else torch.float32
    layer = MoE(2, 4, 2, 1, normalize=False, router_dtype=router_dtype, device=target.device, dtype=dtype)
    layer.router.weight.data.copy_(torch.tensor([[1, 0], [1, 2**-9]]))
    if router_dtype is None:
        layer.router.float()
    with torch.autocast(target.device, torch.bfloat16, enabled=way == "under autocast"):
        out, routed = layer(target.tensor([[1, 1]], dtype), return_routed=True)
    assert (routed.expert_ids.tolist(), routed.logits.dtype, out.dtype) == ([[1]], torch.float32, torch.bfloat16)
    out.sum().backward()
    assert layer.router.weight.grad.any()


def test_without_router_dtype_the_logits_follow_autocast():
    with torch.autocast("cpu"):
        assert MoE(8, 4, 4, 2)(torch.randn(3, 8).bfloat16(), return_router_logits=True)[1].dtype == torch.bfloat16


def test_equals_deepseek_v3s_block_in_transformers(target):
    module = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    config = module.DeepseekV3Config(
        hidden_size=16, moe_intermediate_size=6, n_routed_experts=16, num_experts_per_tok=3, n_group=4, topk_group=2,
        experts_implementation="eager",
    )  # fmt: skip
    theirs = module.DeepseekV3MoE(config).to(target.device)
    for tensor in theirs.state_dict().values():
        tensor.normal_(std=0.3)

    def renamed(state):
        shared = [state[f"shared_experts.{name}_proj.weight"] for name in ("gate", "up", "down")]
        experts = {"w_up": state["experts.gate_up_proj"].mT, "w_down": state["experts.down_proj"].mT}
        others = {"shared_up.weight": torch.cat(shared[:2]), "shared_down.weight": shared[2]}
        return experts | others | {"router.weight": state["gate.weight"]}

    ours = MoE(16, 6, 16, 3, **DEEPSEEK, router_dtype=torch.float32, device=target.device)
    ours.load_state_dict(renamed(theirs.state_dict()) | {"choice_bias": theirs.gate.e_score_correction_bias})
    x, results = torch.randn(2, 9, 16, device=target.device, requires_grad=True), []
    for layer in (ours, theirs):
        x.grad = None
        (out := layer(x)).sin().sum().backward()
        gradients = {name: parameter.grad for name, parameter in layer.named_parameters()}
        results.append([out, x.grad, gradients if layer is ours else renamed(gradients)])
    torch.testing.assert_close(*results)


class Normalised(torch.nn.Module):
    """Its derivative is NaN on a row of zeros."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, pre):
        return self.gain * pre / pre.norm(dim=-1, keepdim=True)


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("real", [[[0, 1, 1], [1, 0, 1]], [[0, 0, 0]]], ids=["some", "none"])
def test_a_masked_token_of_nan_reaches_nothing(target, general, real):
    options = {"activation": Normalised(), "gated": False} if general else {"bias": True}
    layer = MoE(8, 6, 8, 2, router_bias=True, **DEEPSEEK, **options).to(target.device)
    mask = target.tensor(real)
    keep = mask.bool()
    x = torch.randn(*mask.shape, 8, device=target.device).masked_fill(~keep[..., None], torch.nan).requires_grad_()
    grad = x.detach().cos()  # NaN too, where x is

    def results(x, grad, **options):
        out, routed = layer(x, return_routed=True, **options)
        losses = routed.balance_loss(), routed.z_loss()
        gradients = torch.autograd.grad([out, *losses], [x, *layer.parameters()], [grad, None, None])
        return [out, gradients[0], routed.logits, routed.expert_ids], [routed.counts, *losses, *gradients[1:]]

    (per_token, summed), expected = results(x, grad, mask=mask), results(x[keep], grad[keep])
    torch.testing.assert_close(([tensor[keep] for tensor in per_token], summed), expected)
    assert [tensor[~keep].unique().tolist() for tensor in per_token] == [[0], [0], [0], [-1]]


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_losses_by_their_definitions(device, score):
    layer, x = MoE(8, 4, 6, 2, score=score, device=device), 3 * torch.randn(30, 8, device=device)
    routed = layer(x, return_routed=True)[1]
    logits = layer.router(x)
    counts = torch.bincount(logits.topk(2).indices.flatten(), minlength=6)
    scores = logits.exp() if score == "softmax" else logits.sigmoid()
    balance = 6 * (counts / 60 * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
    assert torch.equal(routed.counts, counts)
    for got, expected in ((routed.balance_loss(), balance), (routed.z_loss(), logits.logsumexp(1).square().mean())):
        gradients = [torch.autograd.grad(loss, layer.router.weight, retain_graph=True) for loss in (got, expected)]
        torch.testing.assert_close((got, gradients[0]), (expected, gradients[1]))


def test_the_losses_of_a_router_that_drops_slots():
    """Token 2 keeps one slot, and the last two none."""
    logits, ids = torch.randn(5, 4), torch.tensor([[0, 1], [0, 2], [3, -1], [4, 4], [-1, -1]])
    routed = Routed(logits, ids, route(ids, 4).metadata.slice_sizes)
    balance = 4 * logits[:3].softmax(1).mean(0) @ torch.tensor([0.4, 0.2, 0.2, 0.2])
    expected = balance, logits[:3].logsumexp(1).square().mean()
    torch.testing.assert_close((routed.balance_loss(), routed.z_loss()), expected)


def test_checkpointed_micro_batches_add_up_to_the_batch(device):
    whole, x = MoE(8, 4, 8, 2, **DEEPSEEK, device=device), torch.randn(20, 8, device=device)
    parts = copy.deepcopy(whole)

    def step(layer, batches, run):
        results = [run(layer, batch) for batch in batches]
        counts = sum(routed.counts for _, routed in results)
        loss = sum(out.square().sum() + r.balance_loss(counts=counts) + r.z_loss(counts=counts) for out, r in results)
        loss.backward()
        layer.update_choice_bias(counts, 0.1)
        return counts, loss, layer.choice_bias, [parameter.grad for parameter in layer.parameters()]

    got = step(parts, x.split([3, 17]), lambda layer, x: checkpoint(layer, x, return_routed=True, use_reentrant=False))
    torch.testing.assert_close(got, step(whole, [x], lambda layer, x: layer(x, return_routed=True)))


def test_the_bias_moves_towards_the_mean_load(device):
    layer = MoE(8, 4, 4, 2, choice_bias=True, device=device).bfloat16()
    layer.update_choice_bias(torch.tensor([0, 3, 7, 2], device=device), 0.25)
    assert layer.choice_bias.tolist() == [0.25, 0, -0.25, 0.25]


@pytest.mark.parametrize("way", ["loss", "bias"])
def test_balancing_evens_out_a_skewed_router(way):
    layer, x = MoE(8, 4, 8, 2, score="sigmoid", choice_bias=True, router_bias=True), torch.randn(512, 8)
    layer.router.bias.data[:2] += 2
    optimizer, peaks = torch.optim.SGD(layer.router.parameters(), 3.0), []
    for _ in range(60):
        routed = layer(x, return_routed=True)[1]
        peaks.append(routed.counts.max() / routed.counts.float().mean())
        if way == "loss":
            optimizer.zero_grad()
            routed.balance_loss().backward()
            optimizer.step()
        else:
            layer.update_choice_bias(routed.counts, 0.005)
    assert peaks[0] > 3.5 and peaks[-1] < 1.25


def training_step(layer, x, mask):
    out, routed = layer(x, mask=mask, return_routed=True)
    return out.square().mean() + routed.balance_loss() + routed.z_loss(), routed


def test_one_graph_for_all_token_counts(device):
    layer = MoE(8, 4, 8, 2, **DEEPSEEK, router_dtype=torch.float32, device=device)
    compiled = torch.compile(training_step, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (3, 11):
        arguments, results = (layer, torch.randn(n, 5, 8, device=device), torch.rand(n, 5, device=device) < 0.7), []
        for step in (compiled, training_step):
            with torch._dynamo.config.patch(error_on_recompile=True):
                loss, routed = step(*arguments)
            results.append([loss, routed.counts, torch.autograd.grad(loss, list(layer.parameters()))])
        torch.testing.assert_close(*results)


def test_export_save_and_load():
    layer, file = MoE(8, 4, 8, 2, **DEEPSEEK, router_dtype=torch.float32, dtype=torch.bfloat16), io.BytesIO()
    x, options = torch.randn(5, 8).bfloat16(), {"mask": torch.arange(5) < 3, "return_routed": True}
    torch.export.save(torch.export.export(layer, (x,), options), file)
    (out, routed), expected = torch.export.load(io.BytesIO(file.getvalue())).module()(x, **options), layer(x, **options)
    assert torch.equal(out, expected[0]) and torch.equal(routed.balance_loss(), expected[1].balance_loss())


def test_no_step_reads_a_value_on_the_host():
    """A meta tensor has none to read."""
    layer = MoE(8, 4, 8, 2, **DEEPSEEK, router_dtype=torch.float32, device="meta")
    loss, routed = training_step(layer, torch.empty(5, 8, device="meta"), torch.empty(5, device="meta").bool())
    loss.backward()
    layer.update_choice_bias(routed.counts)
    assert layer.router.weight.grad.shape == (8, 8)


def test_an_ungated_shared_expert():
    layer, x = MoE(8, 4, 4, 2, activation=torch.tanh, gated=False, shared_inner=5), torch.randn(3, 8)
    weights, ids = layer.router(x).topk(2)
    routed = oracle.experts(x, ids, weights.softmax(1), layer.w_up, layer.w_down, activation=torch.tanh)
    torch.testing.assert_close(layer(x), routed + (x @ layer.shared_up.weight.T).tanh() @ layer.shared_down.weight.T)


def test_errors_name_the_argument():
    layer, x, counts = MoE(8, 4, 4, 2, choice_bias=True), torch.randn(2, 3, 8), torch.ones(4).long()
    rounded = copy.deepcopy(layer)
    rounded.choice_bias = rounded.choice_bias.bfloat16()
    for call, error, message in (
        (lambda: MoE(8, 4, 4, 2, n_groups=3), ValueError, "n_groups"),
        (lambda: MoE(8, 4, 4, 2, router_dtype="float32"), TypeError, "router_dtype"),
        (lambda: MoE(8, 4, 4, 2, shared_inner=-1), ValueError, "shared_inner"),
        (lambda: layer(x, mask=torch.ones(3, 2).bool()), ValueError, "mask: expected size 2"),
        (lambda: layer(x, mask=torch.ones(6).bool()), ValueError, r"mask: expected shape \[x.shape\[0\], x.shape"),
        (lambda: layer(x, mask=torch.ones(2, 3)), TypeError, "mask: expected torch.bool"),
        (lambda: layer(x, return_routed=True, return_router_logits=True), ValueError, "return_router_logits"),
        (lambda: layer.update_choice_bias(counts[:3]), ValueError, "counts: expected size 4"),
        (lambda: layer.update_choice_bias(counts, torch.nan), ValueError, "rate: expected"),
        (lambda: Routed(x[0, :, :4], counts[None, :2], counts).z_loss(), ValueError, "expert_ids: expected size 3"),
        (lambda: rounded.update_choice_bias(counts), ValueError, "would lose the update"),
        (lambda: MoE(8, 4, 4, 2).update_choice_bias(counts), ValueError, "pass choice_bias=True"),
    ):
        with pytest.raises(error, match=message):
            call()


def test_a_loss_that_a_reentrant_checkpoint_cut_off_from_the_router_is_refused():
    layer, x = MoE(8, 4, 4, 2), torch.randn(5, 8, requires_grad=True)
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
    expected = layer(x, return_routed=True)[1].balance_loss()
    _, routed = checkpoint(lambda x: layer(x, return_routed=True), x)
    for loss in routed.balance_loss, routed.z_loss:
        with pytest.raises(RuntimeError, match="reentrant checkpoint"):
            loss()
    with torch.no_grad():
        assert routed.balance_loss() == expected
        _, routed = layer(x, return_routed=True)
    assert routed.balance_loss() == expected
    checkpoint(lambda x: layer(x, return_routed=True)[1].balance_loss(), x).backward()
    torch.testing.assert_close(layer.router.weight.grad, torch.autograd.grad(expected, layer.router.weight)[0])


@pytest.mark.parametrize("name", ["router", "shared_up", "shared_down"])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_batch_invariance_refuses_a_hook_that_it_would_skip(name, register):
    layer = MoE(8, 4, 4, 2, shared_inner=4, batch_invariant=True)
    getattr(getattr(layer, name), register)(lambda *_: None)
    with pytest.raises(ValueError, match=f"no forward hook on {name}"):
        layer(torch.ones(3, 8))
