"""`moe_experts` and `ragged_matmul` on quantised matrices: results and gradients."""

import dataclasses

import pytest
import torch

from safe_ragged import LoRA, QuantizedWeights, make_ragged_tensor_metadata, moe_experts, quantize, ragged_matmul
from safe_ragged.fuzz.check import rounded_rows
from tests.support import oracle
from tests.support.accuracy import assert_as_accurate_as_pytorch, error, outputs_and_gradients
from tests.support.layers import ACTIVATIONS, layer_inputs, loop, ours
from tests.support.packed import around, dequantized, packed

FP8 = torch.float8_e4m3fn


def one_product(x, w):
    """Every row through the first matrix."""
    metadata = make_ragged_tensor_metadata(torch.tensor([len(x)], device=x.device), len(x))
    return ragged_matmul(x, w.to(x.device), metadata)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "up", "down", "dtype"),
    [
        ("swiglu", "int4", "int4", torch.bfloat16),
        ("geglu", "fp8", "fp8", torch.float16),
        ("geglu_tanh", "int4_zero_points", "fp8", torch.float32),
        ("clamped", "mxfp4", "mxfp4", torch.bfloat16),
        ("gated_callable", "fp8", "int4_zero_points", torch.bfloat16),
        ("ungated_callable", "mxfp4", "int4", torch.float16),
    ],
)
def test_the_layer_gives_what_the_dequantised_matrices_give(target, name, up, down, dtype):
    """With biases, dropped slots, and an expert that is elsewhere."""
    ids, expert_map = torch.randint(-1, 5, (24, 2), device=target.device), target.tensor([2, -1, 0, 1])
    x, weights, w_up, w_down, *biases = layer_inputs(target.device, dtype, 24, 2, 3, 96, 32, "ungated" not in name)
    matrices, (activation, plain) = (packed(w_up, up), packed(w_down, down)), ACTIVATIONS[name]
    expected = dequantized(loop(target.tensor([2, -1, 0, 1, -1])[ids], plain), *matrices)
    layer = around(ours(ids, activation, expert_map=expert_map), *matrices)
    assert_as_accurate_as_pytorch(layer, expected, [x, weights, *biases])


def test_nvfp4_halves_with_factors_that_float16_could_not_hold(target):
    """The factor of the linear half is subnormal there, and without it the product would overflow."""
    ids = torch.randint(0, 3, (24, 2), device=target.device)
    x, weights, w_up, w_down, *biases = layer_inputs(target.device, torch.float16, 24, 2, 3, 96, 32)
    halves = [quantize(half.float() * size, "nvfp4") for half, size in zip(w_up.chunk(2, 2), (1, 0.01), strict=True)]
    parts = (torch.cat([getattr(half, name) for half in halves], 1) for name in ("values", "scales", "factors"))
    matrices = QuantizedWeights.from_nvfp4(*parts), quantize(w_down, "int8")
    assert torch.equal(matrices[0].dequantize(), torch.cat([half.dequantize() for half in halves], 2))
    layers = around(ours(ids), *matrices), dequantized(loop(ids), *matrices)
    assert_as_accurate_as_pytorch(*layers, [64 * x, weights, *biases])


@pytest.mark.parametrize("dense", [0, 1])
def test_a_dense_matrix_trains_beside_a_packed_one(target, dense):
    ids = torch.randint(0, 4, (20, 2), device=target.device)
    x, weights, *matrices = layer_inputs(target.device, torch.bfloat16, inner=32)[:4]
    frozen, order = quantize(matrices[1 - dense], "mxfp4"), -1 if dense else 1
    assert_as_accurate_as_pytorch(
        lambda x, weights, w: ours(ids)(x, weights, *[w, frozen][::order]),
        lambda x, weights, w: loop(ids)(x, weights, *[w, frozen.dequantize(w.dtype)][::order]),
        [x, weights, matrices[dense]],
    )


@pytest.mark.parametrize("name", ["mxfp4", "fp8", "int4", "int4_zero_points"])
def test_the_ragged_matmul_with_a_gather_and_rows_in_no_slice(target, name):
    x, w, bias = (torch.randn(shape, device=target.device).half() for shape in ((9, 96), (3, 96, 52), (3, 52)))
    w, gather = packed(w, name), torch.randint(9, (24,), device=target.device)
    metadata = make_ragged_tensor_metadata(target.tensor([17, 0, 4]), 24)

    def plain(x, bias):
        rows, matrices = x[gather], w.dequantize(x.dtype)
        products = [torch.addmm(bias[e], rows[span], matrices[e]) for e, span in ((0, slice(17)), (2, slice(17, 21)))]
        return torch.cat([*products, x.new_zeros(3, 52)])

    run = lambda x, bias: ragged_matmul(x, w, metadata, bias=bias, gather_indx=gather)  # noqa: E731
    assert_as_accurate_as_pytorch(run, plain, [x, bias])


@pytest.mark.parametrize("quantize_input", [True, "e8m0", "token"])
@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4"])
def test_rows_are_rounded_and_the_gradient_goes_straight_through(target, format, quantize_input):
    x = (torch.randn(20, 160) * torch.logspace(-2, 1, 160)).to(target.device, torch.bfloat16)
    block = (32, 64) if format == "fp8" else None
    w = quantize(torch.randn(1, 160, 40), format, block=block, quantize_input=quantize_input).to(target.device)
    rounding = 160 if quantize_input == "token" else 64 if block else 128, quantize_input == "e8m0"
    grad = torch.randn(20, 40, device=target.device)
    matrix, grad = w.dequantize(torch.float64)[0], grad.bfloat16()
    exact = outputs_and_gradients(lambda x: rounded_rows(x, *rounding) @ matrix, [x], grad, torch.float64)
    for got, expected in zip(outputs_and_gradients(lambda x: one_product(x, w), [x], grad), exact, strict=True):
        assert error(got, expected) <= 2 * error(expected.bfloat16(), expected)
    assert error(x.double() @ matrix, exact[0]) > 8 * error(exact[0].bfloat16(), exact[0])


@pytest.mark.parametrize("activation", ["swiglu", oracle.swiglu])
def test_the_layer_rounds_the_rows_of_both_projections(target, activation):
    ids = torch.randint(0, 2, (20, 1), device=target.device)
    x, weights, w_up, w_down, *biases = layer_inputs(target.device, torch.float16, 20, 1, 2, 96, 96)
    w_up, w_down = packed(w_up, "fp8_rounded"), packed(w_down, "fp8_rounded")

    def plain(round_up, round_down):
        def run(x, weights, *biases):
            layer = loop(ids, lambda pre: round_down(oracle.swiglu(pre)))
            return dequantized(layer, w_up, w_down)(round_up(x), weights, *biases)

        return outputs_and_gradients(run, [x, weights, *biases], x, torch.float64)

    def rounded(rows):
        return rounded_rows(rows, 64) if len(rows) else rows

    got = outputs_and_gradients(around(ours(ids, activation), w_up, w_down), [x, weights, *biases], x)
    exact, one_short = plain(rounded, rounded), [plain(rounded, torch.clone), plain(torch.clone, rounded)]
    # An activation that differs in its last bit may round to the next e4m3, so a bound in ulps cannot hold.
    assert error(got[0], exact[0]) < 0.3 * min(error(other[0], exact[0]) for other in one_short)
    for position in (1, 3, 4):
        assert error(got[position], exact[position]) < 2e-3 * exact[position].norm()
    assert error(got[2], exact[2]) < 1e-2 * exact[2].norm()
    # With k = 1, a routing weight's gradient is the layer's own output at weight 1, times the output's gradient.
    at_one = around(ours(ids, activation), w_up, w_down)(x, torch.ones_like(weights).requires_grad_(), *biases)
    expected = (at_one.double() * x).sum(1, keepdim=True)
    assert error(got[2], expected) < 1e-3 * expected.norm()


def test_values_that_other_kernels_got_wrong(target):
    def product(x, w):
        return one_product(torch.as_tensor(x, dtype=torch.bfloat16, device=target.device)[None], w)[0].tolist()

    def fp8(values, scales, **options):
        return QuantizedWeights.from_fp8(torch.tensor([[values]]).to(FP8), torch.tensor([[scales]]), **options)

    def mxfp4(first_byte, exponents):
        blocks = torch.zeros(1, len(exponents), 16, dtype=torch.uint8)
        blocks[..., 0] = first_byte
        return QuantizedWeights.from_mxfp4(blocks, torch.tensor(exponents, dtype=torch.uint8).view(1, -1, 1))

    for rounds in (False, True):
        assert product([1] * 160, fp8([1.0] * 160, [1.0, 4.0], quantize_input=rounds)) == [256]
        assert product([1] * 128, fp8([2.0] * 128, [0.375], quantize_input=rounds)) == [96]
    rounding = fp8([1.0] * 128, [1.0], quantize_input=True)
    assert product([0] * 128, rounding) == [0] and 0 <= product([1e-37] + [0] * 127, rounding)[0] < 2e-37
    assert str(product([torch.inf] + [0] * 127, rounding)) == "[nan]"
    assert product(range(1, 33), mxfp4(0xA7, [127])) == [4]
    assert str(product([2.0**20] + [0] * 31, mxfp4(0x04, [0, 134, 255]))) == str([2.0**-106, 2.0**28, torch.nan])
    word, scale = torch.tensor([[[3]]], dtype=torch.int32), torch.tensor([[[0.5]]])
    assert product([1] * 8, QuantizedWeights.from_int4(word, scale, zero_points=0 * word)) == [1.5]


@pytest.mark.parametrize("name", ["int4", "fp8_rounded"])
def test_autocast_casts_the_rows_and_the_biases(target, name):
    x, weights, w_up, w_down, *biases = layer_inputs(target.device, torch.float32)
    layer = around(ours(torch.randint(0, 4, (20, 2), device=target.device)), packed(w_up, name), packed(w_down, name))
    with torch.autocast(target.device, torch.bfloat16):
        got = layer(x, weights, *biases)
    expected = layer(x.bfloat16(), weights, *[bias.bfloat16() for bias in biases])
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_no_tokens(target):
    x, weights, w_up, w_down, *biases = layer_inputs(target.device, torch.bfloat16, 0)
    layer = around(ours(target.tensor([]).view(0, 2)), packed(w_up, "fp8_rounded"), packed(w_down, "int4"))
    out, *gradients = outputs_and_gradients(layer, [x, weights, *biases], x)
    assert out.shape == (0, 32) and not any(gradient.any() for gradient in gradients)


def test_parameters_that_ask_for_gradients_stay_frozen(device):
    w = quantize(torch.randn(1, 32, 8, device=device), "fp8")
    w = QuantizedWeights.from_fp8(torch.nn.Parameter(w.values), torch.nn.Parameter(w.scales))
    x = torch.randn(3, 32, device=device, dtype=torch.bfloat16)
    assert not one_product(x, w).requires_grad
    one_product(x.requires_grad_(), w).sum().backward()
    assert x.grad.any() and w.values.grad is None and w.scales.grad is None


def test_errors_name_the_argument():
    x, weights, w_up, w_down, b_up, _ = layer_inputs("cpu", torch.float32, inner=32)
    up, down = quantize(w_up, "mxfp4"), quantize(w_down, "int4")
    good = {"x": x, "expert_ids": torch.zeros(20, 2).long(), "weights": weights, "w_up": up, "w_down": down}
    for changes, kind, message in (
        ({"w_up": down}, ValueError, r"w_up: expected size 64 in dimension 2 .*, got \[4, 32, 32\]"),
        ({"w_down": quantize(w_down[:3], "fp8")}, ValueError, "w_down: expected size 4 in dimension 0"),
        ({"w_down": down.to("meta")}, ValueError, "w_down: expected a tensor on cpu, as x is, got one on meta"),
        ({"b_up": b_up[:, :3]}, ValueError, "b_up: expected size 64"),
        ({"b_up": b_up.half()}, TypeError, "b_up: expected torch.float32"),
        # No constructor has seen these.
        ({"w_up": dataclasses.replace(up, scales=up.scales[:, :8])}, ValueError, "scales: expected size 64"),
        ({"w_down": dataclasses.replace(down, values=down.values.float())}, TypeError, "values: expected torch.int32"),
    ):
        with pytest.raises(kind, match=message):
            moe_experts(**{**good, **changes})


@pytest.mark.parametrize(("rounding", "activation"), [(True, "swiglu"), ("token", "clamped")])
def test_an_adapter_takes_the_activation_unrounded_in_the_routing_weights_gradient(target, rounding, activation):
    """At weight 1 that gradient is the output times its own. The inner width takes several steps of the kernel."""
    x, weights, w_up, w_down, *_ = layer_inputs(target.device, torch.float32, 6, 1, 2, 16, 300)
    lora, ids = LoRA(w_down[..., :3], 4 * w_down[:, :3]), target.tensor([[0], [1], [-1], [1], [0], [0]])
    w_down, weights = quantize(w_down, "fp8", block=(16, 48), quantize_input=rounding), torch.ones_like(weights)
    options = {"activation": ACTIVATIONS[activation][0], "lora_down": lora}
    out = moe_experts(x, ids, weights.requires_grad_(), w_up, w_down, **options)
    expected = (out.detach().double() * x).sum(1, keepdim=True)
    assert error(torch.autograd.grad(out, weights, x)[0], expected) < 1e-5 * expected.norm()
