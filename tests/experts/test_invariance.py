"""`batch_invariant`: a token has the same bits wherever it is computed."""

import pytest
import torch
from torch import nn

from safe_ragged import LoRA, MoE, moe_experts, quantize
from tests.support.accuracy import outputs_and_gradients
from tests.support.layers import layer_inputs

FORMATS = {"mxfp4": {}, "nvfp4": {}, "int4": {"group_size": 128}, "fp8": {"quantize_input": True}}


def assert_invariant(layer, inputs, counts):
    """Parts of the batch without gradients give what the whole gives with them."""
    whole = layer(inputs[0].detach().requires_grad_(), *inputs[1:])
    assert whole.requires_grad
    with torch.no_grad():
        for count in counts:
            chosen = torch.randperm(len(whole), device=whole.device)[:count]
            assert torch.equal(layer(*(tensor[chosen] for tensor in inputs)), whole[chosen]), f"{count} tokens"


def experts_for(where, dtype, kind, n_tokens, *sizes):
    x, weights, w_up, w_down, b_up, b_down = layer_inputs(where, dtype, n_tokens, *sizes, transposed=True)
    options = {"b_up": b_up, "b_down": b_down}
    if kind in FORMATS:
        w_up, w_down = (quantize(w, kind, **FORMATS[kind]) for w in (w_up, w_down))
    if kind == "mixed":
        w_up = quantize(w_up, "mxfp4")
    if kind == "lora":
        options["lora_up"] = LoRA(w_up[..., :16], w_up[:, :16])

    def layer(x, ids, weights, batch_invariant=True):
        return moe_experts(x, ids, weights, w_up, w_down, **options, batch_invariant=batch_invariant)

    return layer, (x, torch.randint(-1, sizes[1], weights.shape, device=where), weights)


@pytest.mark.parametrize("kind", ["dense", "fp8", "lora"])
def test_experts_on_the_pytorch_path(kind):
    layer, inputs = experts_for("cpu", torch.float32, kind, 23, 3, 4, 200, 75)
    assert_invariant(layer, inputs, (0, 1, 2, 23))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, torch.bfloat16) for kind in ("dense", "lora", "mixed", *FORMATS)), ("dense", torch.float32)],
)
def test_experts_in_every_kernel(kind, dtype):
    widths = (656, 400) if kind == "nvfp4" else (640, 384)  # the first are for the portable kernels, on Hopper too
    layer, inputs = experts_for("cuda", dtype, kind, 2000, 4, 32, *widths)
    assert_invariant(layer, inputs, (1, 8, 100, 500, 2000))


@pytest.mark.parametrize("table", ["sm90", "generic"])
def test_decoded_weights_meet_one_instruction_at_any_token_count(table):
    """Tiles of 16 rows take `mma.sync` on every GPU, with the inputs in another order than dense weights have."""
    pytest.importorskip("triton")
    from tests.support.products import HOPPER, planning

    layer, inputs = experts_for("cpu", torch.bfloat16, "nvfp4", 300, 2, 2, 48, 48)
    with torch.no_grad(), planning(HOPPER._replace(table=table)) as products:
        for count in (1, 8, 100, 300):
            layer(*(tensor[:count] for tensor in inputs))
    assert {product.kernel for product in products} == {"portable", "unpacking" if table == "sm90" else "portable"}
    assert all(product.tiles.m >= 64 for product in products if product.kernel == "portable")


@pytest.mark.parametrize("kind", ["dense", "mxfp4"])
def test_values_and_gradients_stay_the_same(target, kind):
    layer, (x, ids, weights) = experts_for(target.device, torch.float32, kind, 1, 2, 4, 32, 32)
    results = [
        outputs_and_gradients(lambda x, weights, flag=flag: layer(x, ids.abs(), weights, flag), (x, weights), x)
        for flag in (True, False)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"normalize": False, "router_bias": True}),
        (torch.bfloat16, {"score": "sigmoid", "n_groups": 2, "k_groups": 1, "router_dtype": torch.float32}),
    ],
)
def test_the_module_eager_and_compiled(device, dtype, options):
    layer = MoE(72, 24, 42, 5, shared_inner=24, bias=True, batch_invariant=True, **options, device=device, dtype=dtype)
    x = torch.randn(600 if device == "cuda" else 40, 72, device=device, dtype=dtype)
    assert_invariant(layer, [x], (1, 7, 33))
    backend = "inductor" if device == "cuda" else "aot_eager"
    assert torch.equal(torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)(x[:9]), layer(x)[:9])


def test_the_module_keeps_its_values_gradients_and_mask(target):
    layer = MoE(16, 8, 4, 2, shared_inner=8, bias=True, router_bias=True, device=target.device)
    x, mask, results = torch.randn(3, 16, device=target.device, requires_grad=True), target.tensor([1, 0, 1]), []
    for layer.batch_invariant in (True, False):
        out = layer(x, mask=mask)
        results.append([out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results)


def test_what_cannot_be_invariant_is_refused():
    with pytest.raises(ValueError, match="batch_invariant: expected a fused activation"):
        MoE(8, 4, 4, 2, activation=torch.tanh, gated=False, batch_invariant=True)(torch.randn(2, 8))
    layer = MoE(8, 4, 4, 2, batch_invariant=True)
    layer.router = nn.Sequential(layer.router)
    with pytest.raises(ValueError, match="batch_invariant: expected a plain linear map as router"):
        layer(torch.randn(2, 8))
