"""The layer among PyTorch's other tools: FSDP's habits, the FLOP counter, loaders, transforms and autocast."""

import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import safe_ragged
from safe_ragged import MoE, moe_experts, ragged_matmul, route, topk_route
from safe_ragged._core import torch_private
from tests.support import oracle
from tests.support.layers import layer_inputs, ours


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 3, 8)])
def test_no_output_is_a_view(target, shape, grad):
    x = torch.randn(shape, device=target.device)
    fused = MoE(8, 4, 4, 2, router_bias=True, device=target.device)
    general = MoE(8, 4, 4, 2, activation=torch.tanh, gated=False, device=target.device)
    with torch.set_grad_enabled(grad):
        weights, ids, routing = topk_route(fused.router(x.view(-1, 8)), 2)
        outputs = [
            *fused(x, return_router_logits=True),
            general(x),
            *(weights, ids, routing.scatter_indx, routing.gather_indx, routing.row_indx),
            moe_experts(x.view(-1, 8), ids, weights, fused.w_up, fused.w_down),
            ragged_matmul(x.view(-1, 8), fused.w_up, routing.metadata, gather_indx=routing.gather_indx),
        ]
    assert [at for at, output in enumerate(outputs) if output._is_view()] == []


def test_the_output_is_no_view_when_traced_or_without_the_private_name(monkeypatch):
    layer, x = MoE(8, 4, 4, 2), torch.randn(2, 3, 8)
    outputs = [torch.compile(layer, backend="aot_eager")(x), torch.export.export(layer, (x,)).module()(x)]
    monkeypatch.setattr(torch_private, "unsafe_view", None)
    assert not any(output._is_view() for output in (*outputs, layer(x)))


def test_a_write_to_an_output_never_spoils_the_backward_pass():
    layer, x = MoE(8, 4, 4, 2), torch.randn(2, 3, 8, requires_grad=True)

    def run(x):
        return layer(x).add_(x).square().sum()

    def keep_the_experts():
        return create_selective_checkpoint_contexts([torch.ops.safe_ragged.experts.default])

    kept = checkpoint(run, x, use_reentrant=False, context_fn=keep_the_experts)
    torch.testing.assert_close(torch.autograd.grad(kept, x), torch.autograd.grad(run(x), x))
    out, logits = layer(x, return_router_logits=True)
    logits += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def freed(tensor):
    """A copy without memory. It has an offset, as in a flat parameter, so its address is not even 0."""
    copy = torch.cat([tensor, tensor]).detach()[len(tensor) :]
    copy.untyped_storage().resize_(0)
    return copy


@pytest.mark.parametrize("name", ["x", "weights", "w_up", "w_down", "b_up", "b_down", "expert_ids", "expert_map"])
def test_a_freed_argument_of_the_experts_is_named(target, name):
    names = "x", "weights", "w_up", "w_down", "b_up", "b_down"
    arguments = dict(zip(names, layer_inputs(target.device, torch.float32, 2), strict=True))
    arguments |= {"expert_ids": target.tensor([[0, 1], [2, 3]]), "expert_map": target.tensor([0, 1, 2, 3])}
    with pytest.raises(ValueError, match=f"^{name}: .* resized to 0"):
        moe_experts(**arguments | {name: freed(arguments[name])})


def test_freed_tensors_elsewhere(target):
    x, _, w, *_ = layer_inputs(target.device, torch.float32, 2)
    ids, layer = target.tensor([[0], [1]]), MoE(32, 4, 4, 2, device=target.device)
    metadata, slice_map = route(ids, 4).metadata, target.tensor([0, 1, 2, 3])
    for parameter in layer.parameters():
        parameter.untyped_storage().resize_(0)
    for name, call in (
        ("w", lambda: ragged_matmul(x, freed(w), metadata)),
        ("an operand under autocast", torch.autocast(target.device)(lambda: ragged_matmul(x, freed(w), metadata))),
        ("logits", lambda: topk_route(freed(x), 2)),
        ("bias", lambda: topk_route(x, 2, bias=freed(x[0]))),
        ("expert_ids", lambda: route(freed(ids), 4)),
        ("slice_sizes", lambda: safe_ragged.make_ragged_tensor_metadata(freed(slice_map), 6)),
        ("slice_map", lambda: safe_ragged.remap_ragged_tensor_metadata(metadata, freed(slice_map))),
        ("w_up", lambda: layer(x)),
    ):
        with pytest.raises(ValueError, match=f"^{name}: .* resized to 0"):
            call()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_matrix_freed_after_the_forward_pass(device, compiled):
    inputs = [tensor.requires_grad_() for tensor in layer_inputs(device, torch.float32)]
    layer = ours(torch.randint(4, (20, 2), device=device))
    layer = torch.compile(layer, fullgraph=True, backend="aot_eager", disable=not compiled)
    loss = layer(*inputs).sum()
    inputs[3].untyped_storage().resize_(0)
    for call in (loss.backward, lambda: layer(*inputs)):
        with pytest.raises(ValueError, match=r"w_down: .* resized to 0"):
            call()


@pytest.mark.parametrize("activation", ["swiglu", oracle.swiglu])
@pytest.mark.parametrize(
    ("wanted", "backward"),
    [((), 0), ((0,), 12288), ((2,), 12288), ((3,), 4096), ((4,), 4096), ((5,), 0), (range(6), 24576)],
)
def test_flops(device, activation, wanted, backward):
    """16 rows: a product with `w_up` takes 8,192, and one with `w_down` 4,096."""
    inputs = layer_inputs(device, torch.float32, 8, hidden=16, inner=8)
    inputs = [tensor.requires_grad_(at in wanted) for at, tensor in enumerate(inputs)]
    with FlopCounterMode(display=False) as counter:
        out = ours(torch.randint(4, (8, 2), device=device), activation)(*inputs)
        assert counter.get_total_flops() == 12288
        if wanted:
            out.sum().backward()
    assert counter.get_total_flops() == 12288 + backward


@pytest.mark.parametrize("need_x", [False, True])
def test_flops_where_the_projection_down_rounds_its_rows(target, need_x):
    x, weights, w_up, w_down, *_ = layer_inputs(target.device, torch.float32, 2, hidden=16, inner=32)
    w_down = safe_ragged.quantize(w_down, "fp8", block=(16, 32), quantize_input=True)
    out = moe_experts(x.requires_grad_(need_x), target.tensor([[0, 1], [2, 0]]), weights.requires_grad_(), w_up, w_down)
    with FlopCounterMode(display=False) as counter:
        out.sum().backward()
    up, down = 8192, 4096
    assert counter.get_total_flops() == (up + down if need_x else down)


def test_flops_of_an_exported_layer_include_what_it_recomputes():
    layer, x = MoE(16, 8, 4, 2), torch.randn(8, 16, requires_grad=True)
    counts = []
    for module in (layer, torch.export.export(layer, (x,)).module()):
        with FlopCounterMode(display=False) as counter:
            module(x).sum().backward()
        counts.append(counter.get_total_flops() - 3 * 2 * 8 * 16 * 4)  # less the router
    assert counts == [36864, 36864 + 8192]


def test_a_router_that_cannot_learn_is_warned_of():
    with pytest.warns(UserWarning, match="router cannot learn"):
        MoE(8, 4, 4, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        MoE(8, 4, 4, 1, normalize=False), MoE(8, 4, 1, 1), MoE(8, 4, 4, 2)


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "choice_bias": True}, {"normalize": False}])
def test_the_module_in_float64_passes_gradcheck(options):
    layer = MoE(4, 3, 4, 2, **options).double()
    assert torch.autograd.gradcheck(layer, torch.randn(3, 4, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_no_tangent_is_dropped(exported, frozen):
    layer, x = MoE(8, 4, 4, 2).requires_grad_(not frozen), torch.randn(3, 8)
    module = torch.export.export(layer, (x,)).module() if exported else layer

    def dual():
        with forward_ad.dual_level():
            return module(forward_ad.make_dual(x, x))

    def inner(outer):  # the layer's input has a tangent only at the outer level
        return torch.func.jvp(lambda scale: module(outer) * scale, (x,), (x,))[1]

    for call in (dual, lambda: torch.func.jvp(module, (x,), (x,)), lambda: torch.func.jvp(inner, (x,), (x,))):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            call()
    if frozen:  # no tangent reaches the layer
        torch.testing.assert_close(inner(x), layer(x) * x)


def test_func_grad_says_what_to_use():
    layer, x = MoE(8, 4, 4, 2), torch.randn(3, 8)
    for transform in (torch.func.grad, torch.func.jacrev):
        with pytest.raises(NotImplementedError, match=r"use backward\(\) or torch.autograd.grad"):
            transform(lambda x: layer(x).sum())(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_exported_model_follows_autocast(target, mode):
    layers = MoE(16, 8, 4, 2, bias=True), torch.nn.Linear(16, 16), MoE(16, 8, 4, 2, activation=oracle.swiglu)
    model, x = torch.nn.Sequential(*layers).to(target.device), torch.randn(5, 16, device=target.device)
    results = []
    for module in (model, torch.export.export(model, (x,)).module()):
        with mode(), torch.autocast(target.device, torch.bfloat16):
            out = module(x)
            results.append([out, *(torch.autograd.grad(out.sum(), layers[0].w_up) if out.requires_grad else ())])
    torch.testing.assert_close(*results)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_a_dtensor_is_refused_with_advice():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        layer, x = MoE(8, 4, 4, 2), torch.randn(3, 8)
        fully_shard(layer, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        arguments = x, torch.zeros(3, 2).int(), x[:, :2], layer.w_up, layer.w_down
        for name, call in (("w_up", lambda: layer.forward(x)), ("w_down", lambda: moe_experts(*arguments))):
            with pytest.raises(TypeError, match=rf"{name}: .* got a DTensor. Pass its to_local\(\)"):
                call()
    finally:
        torch.distributed.destroy_process_group()


def test_the_pytorch_paths_backward_pass_does_not_loop_over_tokens():
    counts = []
    for n_tokens in (16, 400):
        x, w = torch.randn(n_tokens, 4, requires_grad=True), torch.randn(4, 4, 4, requires_grad=True)
        routing = route(torch.arange(2 * n_tokens).view(-1, 2) % 4, 4)
        loss = ragged_matmul(x, w, routing.metadata, gather_indx=routing.gather_indx).sum()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss.backward()
        names = [event.name for event in profile.events() if getattr(event.cpu_parent, "name", "").startswith("safe_")]
        counts.append(len(names))
    assert counts[0] == counts[1] > 10
