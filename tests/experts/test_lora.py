"""LoRA in `moe_experts`, beside a loop that never merges it either."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from safe_ragged import LoRA, moe_experts
from tests.support import oracle
from tests.support.accuracy import assert_as_accurate_as_pytorch, error, outputs_and_gradients
from tests.support.layers import ACTIVATIONS, layer_inputs
from tests.support.packed import packed

SCALES = 2.0, -0.5


def factors_for(w, rank, dtype=torch.float32, as_peft=False):
    n_experts, n_in, n_out = w.shape
    a, b = torch.randn(n_experts, n_in, rank) / n_in**0.5, torch.randn(n_experts, rank, n_out) / (2 * rank**0.5)
    if as_peft:
        a, b = a.mT.contiguous().mT, b.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    return [a.to(w.device, dtype), b.to(w.device, dtype)]


def inputs_with_factors(device, dtype, ranks=(4, 4), **options):
    inputs = layer_inputs(device, dtype, **options)
    return inputs + factors_for(inputs[2], ranks[0], as_peft=True) + factors_for(inputs[3], ranks[1])


def ours(ids, activation="swiglu", sides=(True, True), **options):
    def run(x, weights, w_up, w_down, b_up, b_down, *factors):
        up, down = (LoRA(*factors[2 * i : 2 * i + 2], SCALES[i]) if sides[i] else None for i in (0, 1))
        adapters = {"lora_up": up, "lora_down": down, "activation": activation}
        return moe_experts(x, ids, weights, w_up, w_down, b_up=b_up, b_down=b_down, **adapters, **options)

    return run


def loop(ids, activation=oracle.swiglu, sides=(True, True)):
    def run(x, weights, w_up, w_down, b_up, b_down, *factors):
        def project(rows, side, w, bias, e):
            a, b = (factor[e].to(x.dtype) for factor in factors[2 * side : 2 * side + 2])
            return rows @ w[e] + bias[e] + sides[side] * SCALES[side] * (rows @ a @ b)

        out = torch.zeros_like(x)
        for e in range(len(w_up)):
            token, j = torch.where(ids == e)
            rows = project(activation(project(x[token], 0, w_up, b_up, e)), 1, w_down, b_down, e)
            out = out.index_add(0, token, rows * weights[token, j, None])
        return out

    return run


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "activation", "ranks", "n_tokens"),
    [
        (torch.bfloat16, "swiglu", (16, 8), 70),
        (torch.float16, "clamped_offset", (1, 35), 70),
        (torch.float32, "geglu", (70, 3), 30),
        (torch.bfloat16, "ungated_callable", (5, 16), 20),
    ],
)
@pytest.mark.cpu  # on a GPU, tests/fuzz has these
def test_values_and_gradients(target, dtype, activation, ranks, n_tokens):
    """Some slots are dropped, and the last expert is idle."""
    ids = torch.randint(-1, 3, (n_tokens, 2), device=target.device)
    gated = activation != "ungated_callable"
    inputs = inputs_with_factors(target.device, dtype, ranks, n_tokens=n_tokens, hidden=40, inner=24, gated=gated)
    layer = ours(ids, ACTIVATIONS[activation][0])
    assert_as_accurate_as_pytorch(layer, loop(ids, ACTIVATIONS[activation][1]), inputs)
    first, second = (outputs_and_gradients(layer, inputs, inputs[0]) for _ in range(2))
    assert all(map(torch.equal, first, second)) and not any(gradient[3].any() for gradient in first[7:])


@pytest.mark.sanitize
def test_more_experts_than_a_tile_of_pefts_layout_holds(kernels):
    ids = kernels.tensor([[0, 63], [64, 65]], torch.int64)
    inputs = inputs_with_factors(kernels.device, torch.float32, (2, 1), n_tokens=2, n_experts=66, hidden=16, inner=8)
    got, expected = (outputs_and_gradients(layer(ids), inputs, inputs[0]) for layer in (ours, loop))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("n_tokens", "ranks", "transposed"), [(300, (16, 256), False), (4096, (16, 16), True)])
def test_model_sizes(n_tokens, ranks, transposed):
    ids = torch.rand(n_tokens, 16, device="cuda").argsort(1)[:, :4]
    shape = {"n_tokens": n_tokens, "k": 4, "n_experts": 16, "hidden": 1088, "inner": 576, "transposed": transposed}
    assert_as_accurate_as_pytorch(ours(ids), loop(ids), inputs_with_factors("cuda", torch.bfloat16, ranks, **shape))


@pytest.mark.sanitize
@pytest.mark.parametrize(("scheme", "n_tokens"), [("int4", 9), ("mxfp4", 200)])
def test_packed_matrices(target, scheme, n_tokens):
    """With many rows, the kernels unpack a range of experts at a time."""
    ids = torch.randint(0, 3, (n_tokens, 2), device=target.device)
    x, weights, *rest = inputs_with_factors(target.device, torch.bfloat16, n_tokens=n_tokens, n_experts=3, inner=32)
    matrices = [packed(w, scheme) for w in rest[:2]]

    def layer(x, weights, *others):
        return ours(ids)(x, weights, *matrices, *others)

    def dense(x, weights, *others):
        return loop(ids)(x, weights, *(w.dequantize(torch.bfloat16).to(x.dtype) for w in matrices), *others)

    assert_as_accurate_as_pytorch(layer, dense, [x, weights, *rest[2:]])


@pytest.mark.parametrize("wanted", range(4))
def test_one_adapter_with_one_gradient(target, wanted):
    ids, sides = torch.randint(0, 4, (5, 2), device=target.device), (wanted < 2, wanted >= 2)
    inputs = inputs_with_factors(target.device, torch.float32, n_tokens=5)
    leaf = inputs[6 + wanted].requires_grad_()
    results = [layer(ids, sides=sides)(*inputs) for layer in (ours, loop)]
    torch.testing.assert_close(
        *[(out, torch.autograd.grad(out.square().sum(), leaf)) for out in results], rtol=1e-4, atol=1e-4
    )


def test_the_gate_and_the_linear_half_have_their_own_factors(target):
    x, ids = torch.ones(1, 1, device=target.device), target.tensor([[0]])
    zeros, one = x.new_zeros(1, 1, 2), x[None]
    joined = LoRA(target.tensor([[[1, 3]]], torch.float32), torch.eye(2, device=target.device)[None])
    apart = LoRA(one, one), LoRA(3 * one, one)
    for w_up, lora_up in ((zeros, joined), (zeros.chunk(2, -1), apart)):
        assert moe_experts(x, ids, x, w_up, one, lora_up=lora_up).item() == pytest.approx(2.1932, abs=1e-4)


@pytest.mark.parametrize("activation", ["relu2", torch.relu])
def test_the_scale_is_not_rounded_to_the_factors_dtype(activation):
    one, ids = torch.ones(1, 1, 1), torch.zeros(1, 1, dtype=torch.int32)
    lora = LoRA(one.bfloat16(), one.bfloat16(), 5 / 3)
    assert moe_experts(one[0], ids, one[0], one, 0 * one, activation=activation, lora_down=lora) == torch.tensor(5 / 3)


@pytest.mark.parametrize(("weight", "loss_scale"), [(1e-5, 1024), (2**-10, 2**13)])
def test_float16_gradients_keep_the_range_of_a_loop(target, weight, loss_scale):
    ids, inputs = torch.randint(0, 4, (20, 2), device=target.device), inputs_with_factors(target.device, torch.float16)
    inputs[1] *= weight
    inputs[9] *= 16
    grad = (loss_scale * torch.randn_like(inputs[0], dtype=torch.float32)).half()
    got, peer = (outputs_and_gradients(layer(ids), inputs, grad) for layer in (ours, loop))
    exact = outputs_and_gradients(loop(ids), inputs, grad, torch.float64)
    for i in (1, 7, 8, 9, 10):
        assert error(got[i], exact[i]) <= 2 * error(peer[i], exact[i]) < torch.inf, f"gradient {i}"


@pytest.mark.parametrize("n_tokens", [0, 6])
def test_a_map_and_no_tokens(target, n_tokens):
    ids, table = torch.randint(0, 4, (n_tokens, 2), device=target.device), target.tensor([2, -1, 0, 1])
    inputs = inputs_with_factors(target.device, torch.float32, n_tokens=n_tokens)
    layers = ours(ids, expert_map=table), loop(table[ids])
    torch.testing.assert_close(
        *(outputs_and_gradients(layer, inputs, inputs[0]) for layer in layers), rtol=1e-4, atol=1e-4
    )


def test_one_dynamic_graph_with_checkpointing_and_autocast(device):
    def step(ids, *inputs):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(ours(ids), *inputs, use_reentrant=False)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for n_tokens, stance in ((7, "default"), (90, "fail_on_recompile")):
        ids = torch.randint(0, 4, (n_tokens, 2), device=device)
        inputs = inputs_with_factors(device, torch.float32, n_tokens=n_tokens)
        with torch.compiler.set_stance(stance):
            got = outputs_and_gradients(lambda *inputs: compiled(ids, *inputs), inputs, inputs[0])  # noqa: B023
        expected = outputs_and_gradients(
            ours(ids), [t.bfloat16() if i in (0, 2, 3, 4, 5) else t for i, t in enumerate(inputs)], inputs[0]
        )
        torch.testing.assert_close(got, expected, rtol=0, atol=0, check_dtype=False)


def test_an_exported_program_has_gradients(device):
    ids, inputs = torch.randint(0, 4, (20, 2), device=device), inputs_with_factors(device, torch.float32)
    layer = type("Layer", (torch.nn.Module,), {"forward": lambda self, *inputs: ours(ids)(*inputs)})()
    exported = torch.export.export(layer, tuple(inputs)).module()
    torch.testing.assert_close(*(outputs_and_gradients(run, inputs, inputs[0]) for run in (exported, layer)))


@pytest.mark.parametrize("sides", [(True, False), (False, True)])
def test_the_operator_keeps_its_contract(device, sides):
    ids, inputs = torch.randint(-1, 4, (20, 2), device=device), inputs_with_factors(device, torch.float32)
    leaves = [t.requires_grad_() if i < 6 or sides[(i - 6) // 2] else None for i, t in enumerate(inputs)]
    options = *[None] * 5, "dense", "dense", 2.0, 3.0, "swiglu", 0.0, 0.0, False, True
    torch.library.opcheck(torch.ops.safe_ragged.adapted_experts, (*leaves, ids, *options))


@pytest.mark.gpu
def test_a_step_replays_as_a_cuda_graph():
    ids, inputs = (
        torch.randint(-1, 3, (70, 2), device="cuda"),
        inputs_with_factors("cuda", torch.bfloat16, (16, 8), n_tokens=70, hidden=40, inner=24),
    )
    graph = torch.cuda.CUDAGraph()
    outputs_and_gradients(ours(ids), inputs, inputs[0])
    with torch.cuda.graph(graph):
        got = outputs_and_gradients(ours(ids), inputs, inputs[0])
    ids.random_(-1, 4)
    graph.replay()
    assert all(map(torch.equal, got, outputs_and_gradients(ours(ids), inputs, inputs[0])))


def test_a_frozen_layer_keeps_only_narrow_rows_and_makes_no_matrices(device):
    ids = torch.randint(0, 4, (6, 2), device=device)
    inputs = inputs_with_factors(device, torch.bfloat16, (2, 3), n_tokens=6, hidden=64, inner=32)
    for leaf in (inputs[0], *inputs[6:]):
        leaf.requires_grad_()
    saved, given = [], {tensor.data_ptr() for tensor in (ids, *inputs)}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = ours(ids)(*inputs)
    assert [t.shape for t in saved if t.data_ptr() not in given] == [(12, 64), (12, 2), (12, 3)]
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        out.sum().backward()
    most = max(
        max(event.self_cpu_memory_usage, event.self_device_memory_usage)
        for event in profile.events()
        if event.name.startswith("aten::")
    )
    assert 0 < most < inputs[3].nbytes


def test_flops_are_those_of_the_unfused_layer():
    ids, counts = torch.randint(0, 4, (20, 2)), []
    for activation in ("swiglu", oracle.swiglu):
        inputs = inputs_with_factors("cpu", torch.float32)
        for leaf in inputs[6:]:
            leaf.requires_grad_()
        with FlopCounterMode(display=False) as counter:
            ours(ids, activation)(*inputs).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def test_errors_name_the_argument():
    x, weights, w_up, w_down, _, _, a, b, *_ = inputs_with_factors("cpu", torch.float32)
    for lora, kind, message in (
        ((a, b), TypeError, "lora_up: expected a LoRA"),
        (LoRA(a.int(), b), TypeError, "lora_up.a: expected torch.bfloat16"),
        (LoRA(a[0], b), ValueError, r"lora_up.a: expected shape \[experts, in, rank\]"),
        (LoRA(a[1:], b), ValueError, "lora_up.a: .*the experts"),
        (LoRA(a[:, 1:], b), ValueError, "lora_up.a: .*the input width of w_up"),
        (LoRA(a, b[1:]), ValueError, "lora_up.b: .*the experts"),
        (LoRA(a, b[:, 1:]), ValueError, "lora_up.b: .*the rank of lora_up.a"),
        (LoRA(a, b[..., 1:]), ValueError, "lora_up.b: .*the output width"),
        (LoRA(a[..., :0], b[:, :0]), ValueError, "lora_up.a: expected a rank of at least 1"),
        (LoRA(a, b.to("meta")), ValueError, "lora_up.b: expected a tensor on cpu"),
        (LoRA(a, b, torch.ones(())), TypeError, "lora_up.scale: expected a number"),
        (LoRA(a, b, torch.nan), ValueError, "lora_up.scale: expected a finite"),
    ):
        with pytest.raises(kind, match=message):
            moe_experts(x, weights.long(), weights, w_up, w_down, lora_up=lora)
    with pytest.raises(TypeError, match="lora_up: expected a pair"):
        moe_experts(x, weights.long(), weights, w_up.chunk(2, -1), w_down, lora_up=LoRA(a, b))
