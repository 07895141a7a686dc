"""`moe_experts` and `MoE`."""

import copy
import functools

import pytest
import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from safe_ragged import MoE, moe_experts
from tests.support import data, oracle
from tests.support.accuracy import assert_as_accurate_as_pytorch, error, outputs_and_gradients
from tests.support.layers import ACTIVATIONS, layer_inputs, loop, ours
from tests.support.poison import poisoned_memory


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "hidden", "inner"), [(torch.bfloat16, 72, 40), (torch.float32, 45, 35)])
@pytest.mark.cpu  # on a GPU, tests/fuzz has these
def test_activations(target, name, dtype, hidden, inner):
    ids = torch.randint(-1, 5, (40, 3), device=target.device)
    inputs = layer_inputs(target.device, dtype, 40, 3, 4, hidden, inner, gated=name != "ungated_callable")
    activation, plain = ACTIVATIONS[name]
    assert_as_accurate_as_pytorch(ours(ids, activation), loop(ids, plain), inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "dtype", "transposed"),
    [("swiglu", torch.bfloat16, True), ("clamped", torch.float16, False), ("geglu", torch.float32, False)],
)
def test_one_token(target, name, dtype, transposed):
    ids = target.tensor([[2, -1, 0, 2, 3, 9, 1, 1] * 2])
    inputs = layer_inputs(target.device, dtype, 1, 16, 4, 76, 42, transposed=transposed)
    activation, plain = ACTIVATIONS[name]
    assert_as_accurate_as_pytorch(ours(ids, activation), loop(ids, plain), inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["swiglu", "clamped"])
@pytest.mark.parametrize(
    ("n_tokens", "k", "inner", "transposed", "kernel"),
    [
        (1, 5, 42, True, "token_matmul"),
        (1, 5, 530, True, "token_matmul"),
        (1, 5, 42, False, "slot_matmul"),
        (5, 5, 42, True, "batch_matmul"),
        (17, 16, 40, False, "batch_matmul"),
        (64, 5, 40, True, "batch_matmul"),
        (65, 5, 40, True, "matmul"),
    ],
)
def test_few_tokens_with_repeated_dropped_and_mapped_experts(kernels, name, n_tokens, k, inner, transposed, kernel):
    """The last expert is idle and the last token of several is NaN. Neither may reach another token's output."""
    ids, expert_map = torch.randint(-1, 5, (n_tokens, k), device=kernels.device), kernels.tensor([2, -1, 0, 1])
    ids[0, :5], ids[1:2] = kernels.tensor([3, 1, 0, 3, 4]), 1
    local = kernels.tensor([2, -1, 0, 1, -1])[ids]
    x, weights, *parameters = layer_inputs(kernels.device, torch.bfloat16, n_tokens, k, 4, 40, inner, True, transposed)
    for tensor in (x[2:][-1:], *[parameter[3] for parameter in parameters]):
        tensor.fill_(torch.nan)
    inputs, (activation, plain) = (x, weights.masked_fill(local < 0, torch.nan), *parameters), ACTIVATIONS[name]
    kept = slice(max(n_tokens - 1, 1))
    got, peer = ours(ids, activation, expert_map=expert_map)(*inputs), loop(local, plain)(*inputs)
    exact = loop(local, plain)(*[tensor.double() for tensor in inputs])
    assert error(got[kept], exact[kept]) <= 2 * error(peer[kept], exact[kept])
    assert torch.equal(got.isnan(), exact.isnan()) and not got[1:2].any()
    assert kernels.log is None or f"{kernel}_kernel" in kernels.log.launches


@pytest.mark.parametrize("kind", ["one hot expert", "k is the expert count", "real"])
def test_skewed_routing_without_biases(target, kind):
    ids, n_experts = {
        "one hot expert": (torch.full((150, 1), 2), 4),
        "k is the expert count": (torch.rand(30, 4).argsort(1), 4),
        "real": (data.real_routing("layer_2")[: 24 if target.log else 2048].long(), data.N_EXPERTS),
    }[kind]
    ids = ids.to(target.device)
    inputs = layer_inputs(target.device, torch.float16, *ids.shape, n_experts, transposed=True)
    assert_as_accurate_as_pytorch(ours(ids), loop(ids), inputs[:4])


def in_batches(layer, ids, activation, n_tokens):
    """`layer`, called on `n_tokens` tokens at a time."""

    def run(x, weights, *parameters):
        batches = zip(ids.split(n_tokens), x.split(n_tokens), weights.split(n_tokens), strict=True)
        return torch.cat([layer(its_ids, activation)(*batch, *parameters) for its_ids, *batch in batches])

    return run


@pytest.mark.gpu
@pytest.mark.parametrize("n_tokens", [1, 8, 64, 1024, 4096])
@pytest.mark.parametrize(("name", "transposed"), [("swiglu", True), ("swiglu", False), ("clamped", False)])
def test_model_sizes_are_accurate_and_repeat(n_tokens, name, transposed):
    """One token has four routing weights, too few to compare two rounding errors, so 16 such calls are pooled."""
    ids = torch.rand(max(n_tokens, 16), 16, device="cuda").argsort(1)[:, :4]
    inputs = layer_inputs("cuda", torch.bfloat16, len(ids), 4, 16, 1088, 576, transposed=transposed)
    activation, plain = ACTIVATIONS[name]
    layer = in_batches(ours, ids, activation, n_tokens)
    assert_as_accurate_as_pytorch(layer, in_batches(loop, ids, plain, n_tokens), inputs)
    first, *repeats = (outputs_and_gradients(layer, inputs, inputs[0]) for _ in range(6))
    torch.testing.assert_close(repeats, [first] * 5, rtol=0, atol=0)


@pytest.mark.sanitize
@pytest.mark.parametrize("n_tokens", [1, 20])
def test_shards_under_expert_maps_add_up(target, n_tokens):
    ids = torch.rand(n_tokens, 4, device=target.device).argsort(1)[:, :2]
    x, weights, *parameters = layer_inputs(target.device, torch.float32, n_tokens)
    total = 0
    for experts, expert_map in (([3, 0], [1, -1, -1, 0]), ([1, 2], [-1, 0, 1])):
        total += ours(ids, expert_map=target.tensor(expert_map))(x, weights, *[p[experts] for p in parameters])
    torch.testing.assert_close(total, loop(ids)(x, weights, *parameters))


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", ["swiglu", oracle.swiglu])
def test_dropped_slots_and_idle_experts_on_poisoned_memory(target, activation):
    ids = target.tensor([[0, -1], [3, 1], [-1, 4], [0, 3]])
    inputs = layer_inputs(target.device, torch.float32, 4)
    dropped = (ids < 0) | (ids > 3)
    inputs[1][dropped] = inputs[0][2] = torch.nan
    for _ in range(3):
        with poisoned_memory():
            got = outputs_and_gradients(ours(ids, activation), inputs, torch.ones_like(inputs[0]))
        torch.testing.assert_close(got, outputs_and_gradients(loop(ids), inputs, torch.ones_like(inputs[0])))
        assert not got[2][dropped].any() and not any(gradient[2].any() for gradient in got[3:])
        inputs = [tensor - 0.01 * gradient for tensor, gradient in zip(inputs, got[1:], strict=True)]


@pytest.mark.parametrize("activation", ["swiglu", oracle.swiglu])
def test_no_tokens(target, activation):
    inputs = layer_inputs(target.device, torch.float32, 0, hidden=16)
    out, *gradients = outputs_and_gradients(ours(target.tensor([]).view(0, 2), activation), inputs, inputs[0])
    assert out.shape == (0, 16)
    torch.testing.assert_close(gradients, [torch.zeros_like(tensor) for tensor in inputs], rtol=0, atol=0)


@pytest.mark.parametrize("n_tokens", [1, 20])
def test_no_inner_width_leaves_the_bias(target, n_tokens):
    ids = torch.randint(0, 4, (n_tokens, 2), device=target.device)
    x, weights, w_up, w_down, b_up, b_down = layer_inputs(target.device, torch.float32, n_tokens)
    inputs = x, weights, w_up[..., :0], w_down[:, :0], b_up[:, :0], b_down
    expected = outputs_and_gradients(loop(ids, lambda pre: pre), inputs, x)
    torch.testing.assert_close(
        [*outputs_and_gradients(ours(ids), inputs, x), ours(ids)(*inputs)], [*expected, expected[0]]
    )


@pytest.mark.parametrize("n_tokens", [1, 3, 65])
def test_experts_that_lie_two_to_the_thirty_elements_apart(target, n_tokens, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)  # leave the pages untouched
    x, weights, *dense = layer_inputs(target.device, torch.bfloat16, n_tokens, 1, 3)[:4]
    storage = torch.empty(2**31 + 4096, dtype=torch.bfloat16, device=target.device)
    far = [storage.as_strided(w.shape, (2**30, w.shape[2], 1), 2048 * i).copy_(w) for i, w in enumerate(dense)]
    run = ours(torch.full((n_tokens, 1), 2, device=target.device))
    assert torch.equal(run(x, weights, *far), run(x, weights, *dense))


def test_the_gradient_may_have_any_strides(target):
    layer = ours(torch.randint(-1, 4, (20, 2), device=target.device))
    inputs = layer_inputs(target.device, torch.bfloat16)
    for grad in (inputs[0][:1, :1].expand(20, 32), inputs[0][:1].expand(20, 32), inputs[0].T.contiguous().T):
        expected = outputs_and_gradients(layer, inputs, grad.contiguous())
        torch.testing.assert_close(outputs_and_gradients(layer, inputs, grad), expected, rtol=0, atol=0)


@pytest.mark.parametrize("wanted", range(6))
def test_one_gradient_alone(target, wanted):
    ids = torch.randint(-1, 4, (20, 2), device=target.device)
    inputs = layer_inputs(target.device, torch.float32)
    expected = outputs_and_gradients(ours(ids), inputs, inputs[0])[1 + wanted]
    out = ours(ids)(*[tensor.requires_grad_(i == wanted) for i, tensor in enumerate(inputs)])
    if target.log:
        target.log.launches.clear()
    assert torch.equal(torch.autograd.grad(out, inputs[wanted], inputs[0].detach())[0], expected)
    if target.log:
        products = [name for name in target.log.launches if name in ("matmul_kernel", "weight_grad_kernel")]
        assert len(products) == [2, 1, 2, 1, 1, 0][wanted]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_pass_keeps_only_inputs_and_the_pre_activation(device, compiled):
    ids = torch.randint(0, 4, (20, 2), device=device)
    inputs = [tensor.requires_grad_() for tensor in layer_inputs(device, torch.float32)]
    layer, saved = torch.compile(ours(ids), fullgraph=True, backend="aot_eager", disable=not compiled), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer(*inputs)
    given = {tensor.data_ptr() for tensor in (ids, *inputs)}
    assert [tuple(tensor.shape) for tensor in saved if tensor.data_ptr() not in given] == [(40, 32)]


def save_the_experts(context, operator, *args, **kwargs):
    is_ours = operator is torch.ops.safe_ragged.experts.default
    return CheckpointPolicy.MUST_SAVE if is_ours else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_activation_checkpointing(device, selective, compiled):
    layer, x = MoE(32, 16, 4, 2, bias=True, device=device), torch.randn(20, 32, device=device, requires_grad=True)
    options = (
        {"context_fn": functools.partial(create_selective_checkpoint_contexts, save_the_experts)} if selective else {}
    )

    def run(x):
        return checkpoint(layer, x, use_reentrant=False, **options)

    leaves = [x, *layer.parameters()]
    got = torch.autograd.grad((torch.compile(run, fullgraph=True) if compiled else run)(x).square().sum(), leaves)
    torch.testing.assert_close(got, torch.autograd.grad(layer(x).square().sum(), leaves))


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_gives_what_linear_gives(target, compiled):
    ids = torch.randint(0, 4, (20, 2), device=target.device)
    x, weights, *parameters = layer_inputs(target.device, torch.bfloat16)

    def under_autocast(function):
        def run(*inputs):
            with torch.autocast(target.device, torch.bfloat16):
                return function(*inputs)

        return run

    run = target.compile(under_autocast(ours(ids))) if compiled else under_autocast(ours(ids))
    assert_as_accurate_as_pytorch(run, under_autocast(loop(ids)), [x.float(), weights.float(), *parameters])


def test_an_exported_layer_can_be_trained(target):
    layer, x = MoE(32, 16, 4, 2, device=target.device), torch.randn(20, 32, device=target.device)
    exported = torch.export.export(layer, (x,)).module()
    got, expected = (
        torch.autograd.grad(module(x).square().sum(), [module.w_up, module.w_down, module.router.weight])
        for module in (exported, layer)
    )
    torch.testing.assert_close(got, expected)


def test_a_second_derivative_is_an_error():
    layer, x = MoE(8, 4, 4, 2), torch.randn(5, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()


def plain_layer(layer, x):
    logits = linear(x, layer.router.weight, layer.router.bias)
    weights, ids = logits.topk(layer.k)
    return oracle.experts(x, ids, weights.softmax(1), layer.w_up, layer.w_down, layer.b_up, layer.b_down), logits


def test_a_compiled_model_trains_like_its_plain_twin(device):
    layers = torch.nn.ModuleList(MoE(32, 24, 6, 2, bias=True, router_bias=True, device=device) for _ in range(2))
    mixing = torch.randn(32, 32, device=device) / 6
    batches = [torch.randn(40 + step % 3, 32, device=device) for step in range(30)]

    def curve(model, call, wrap):
        @wrap
        def loss_of(x):
            goal, balance = torch.tanh(x @ mixing), 0
            for layer in model:
                out, logits = call(layer, x)
                x, balance = x + out, balance + logits.softmax(1).mean(0).square().sum()
            return (x - goal).square().mean() + 0.01 * balance

        optimizer, losses = torch.optim.SGD(model.parameters(), lr=2.0, momentum=0.8), []
        for x in batches:
            optimizer.zero_grad()
            losses.append(loss_of(x))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    expected = curve(copy.deepcopy(layers), plain_layer, lambda function: function)
    compile_whole = functools.partial(torch.compile, fullgraph=True, dynamic=True)
    got = curve(layers, lambda layer, x: layer(x, return_router_logits=True), compile_whole)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=0)
    assert got[-1] < 0.8 * got[0]


@pytest.mark.parametrize("shape", [(8,), (0, 8), (2, 3, 5, 8)])
def test_the_module_takes_any_leading_dimensions(device, shape):
    layer, x = MoE(8, 6, 4, 2, device=device), torch.randn(shape, device=device)
    out, logits = layer(x, return_router_logits=True)
    expected, expected_logits = plain_layer(layer, x.view(-1, 8))
    torch.testing.assert_close((out, logits), (expected.view(shape), expected_logits.view(*shape[:-1], 4)))


def test_the_modules_options(device):
    options = {"score": "sigmoid", "normalize": False, "choice_bias": True, "device": device}
    layer, x = MoE(8, 6, 4, 1, activation=torch.nn.ReLU(), gated=False, **options), torch.randn(5, 8, device=device)
    layer.choice_bias[3] = 2
    expected = layer.router(x).sigmoid()[:, 3:] * (torch.relu(x @ layer.w_up[3]) @ layer.w_down[3])
    torch.testing.assert_close(layer(x), expected)


def test_errors_name_the_argument():
    x, weights, w_up, w_down, b_up, b_down = layer_inputs("cpu", torch.float32)
    ids = torch.zeros(20, 2, dtype=torch.int64)
    good = {"x": x, "expert_ids": ids, "weights": weights, "w_up": w_up, "w_down": w_down}
    for changes, kind, message in (
        ({"x": x[None]}, ValueError, r"x: expected shape \[tokens, hidden\]"),
        ({"expert_ids": ids[:5]}, ValueError, "expert_ids: expected size 20"),
        ({"weights": weights[:, :1]}, ValueError, "weights: expected size 2"),
        ({"w_up": w_up.half()}, TypeError, "w_up: expected torch.float32"),
        ({"w_up": w_up[..., :30]}, ValueError, "w_up: expected size 32 in dimension 2"),
        ({"w_down": w_down[:3]}, ValueError, "w_down: expected size 4"),
        ({"w_down": w_down.to("meta")}, ValueError, "w_down: expected a tensor on cpu, as x is, got one on meta"),
        ({"b_up": b_up[:, :3]}, ValueError, "b_up"),
        ({"b_down": b_down.half()}, TypeError, "b_down"),
        ({"activation": "relu"}, ValueError, "activation"),
        ({"activation": 3}, TypeError, "activation"),
        ({"activation": torch.relu}, ValueError, "the result of activation: expected size 16"),
    ):
        with pytest.raises(kind, match=message):
            moe_experts(**{**good, **changes})
    with pytest.raises(ValueError, match=r"x: expected shape \[..., 8\]"):
        MoE(8, 4, 4, 2)(x)
    with pytest.raises(ValueError, match="gated"):
        MoE(8, 4, 4, 2, gated=False)


def test_the_choice_bias_stays_in_float32(device):
    layer = MoE(8, 4, 2, 2, choice_bias=True)
    layer.choice_bias += torch.tensor([5, 5.004])
    layer.to(device, torch.bfloat16)
    torch.testing.assert_close(layer.choice_bias, torch.tensor([5, 5.004], device=device), rtol=0, atol=0)
    assert layer.w_up.dtype == torch.bfloat16
