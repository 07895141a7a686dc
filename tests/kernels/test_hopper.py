"""Hopper's Gluon kernels for packed matrices: whole layers, and which kernel takes a product."""

import pytest
import torch

pytest.importorskip("triton")


from safe_ragged import (
    LoRA,
    QuantizedWeights,
    make_ragged_tensor_metadata,
    moe_experts,
    quantize,
    ragged_matmul,
    sorted_experts,
)
from safe_ragged.kernels.gemm import sm90
from tests.support.accuracy import error
from tests.support.ahead_of_time import compile_only
from tests.support.hopper import KINDS, TOKEN_COUNTS, layer, long_slices
from tests.support.poison import poisoned_memory
from tests.support.products import HOPPER, kernels_for, on_hardware, watching

pytestmark = pytest.mark.skipif(not sm90.IS_KNOWN_RELEASE, reason="needs a Triton that the kernels know")


def on_cpu(arguments, dtype):
    def moved(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to("cpu", dtype) if is_float else value.to("cpu") if hasattr(value, "to") else value

    return {name: moved(value) for name, value in arguments.items()}


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kind", "n_tokens"),
    [(kind, n) for kind in KINDS for n in TOKEN_COUNTS[:: {"mxfp4": 1, "fp8": 2, "nvfp4": 2}.get(kind, 4)]],
)
def test_the_layer_is_as_accurate_as_the_pytorch_path_and_repeats(kind, n_tokens):
    arguments = layer(kind, n_tokens, "cuda")
    with on_hardware(HOPPER._replace(sms=2)), watching() as products:  # many tiles for each program
        with poisoned_memory():
            got = moe_experts(**arguments)
        assert all(torch.equal(moe_experts(**arguments), got) for _ in range(3))
    assert products and all(product.kernel.startswith("Hopper") for product in products)
    peer, exact = (moe_experts(**on_cpu(arguments, dtype)) for dtype in (got.dtype, torch.float64))
    assert error(got.cpu(), exact) <= 2 * error(peer, exact)


@pytest.mark.hopper
@pytest.mark.sanitize
def test_tiles_of_256_rows_give_the_bits_of_those_of_128(monkeypatch):
    def run(n_rows):
        with on_hardware(HOPPER._replace(sms=3)), watching() as products, poisoned_memory():
            out = moe_experts(**arguments)
            results = out, *torch.autograd.grad(out, arguments["x"], out)
        assert [it.tiles.m for it in products if it.kernel == "Hopper decoding"] == [n_rows] * 2
        return results

    arguments = long_slices("cuda")
    got = run(256)
    monkeypatch.setattr(sm90.packed, "_is_long", lambda problem: False)
    torch.testing.assert_close(got, run(128), rtol=0, atol=0)


@pytest.mark.hopper
@pytest.mark.parametrize(("kind", "rank"), [("nvfp4", 24), ("by_channel", 0), ("mxfp4_rounded", 0)])
def test_a_token_has_the_same_bits_in_any_batch(kind, rank):
    arguments = layer(kind, 700, "cuda") | {"batch_invariant": True}
    for side in ("up", "down") if rank else ():
        (n, n_in, n_out), x = arguments[f"w_{side}"].shape, arguments["x"]
        arguments[f"lora_{side}"] = LoRA(
            *(x.new_empty(n, *its).normal_(0, 0.1) for its in ((n_in, rank), (rank, n_out)))
        )
    first = {name: arguments[name][:1] for name in ("x", "expert_ids", "weights")}
    assert torch.equal(moe_experts(**arguments | first), moe_experts(**arguments)[:1])


@pytest.mark.hopper
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_training_rounds_the_activation_as_inference_does(batch_invariant):
    """At weight 1, a routing weight's gradient is its expert's output times the output's gradient."""
    arguments = layer("fp8", 160, "cuda") | {"batch_invariant": batch_invariant}
    arguments |= {"expert_ids": arguments["expert_ids"][:, :1], "weights": torch.ones(160, 1, device="cuda")}
    inferred = moe_experts(**arguments)
    weights = arguments["weights"].requires_grad_()
    out = moe_experts(**arguments)
    assert torch.equal(out, inferred)
    (got,), expected = torch.autograd.grad(out, weights, inferred), inferred.double().square().sum(1, keepdim=True)
    assert error(got, expected) < 1e-3 * expected.norm()


@pytest.mark.hopper
@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["mxfp4", "fp8"])
@pytest.mark.parametrize("n_tokens", [1, 160])
def test_nan_stays_in_its_token_and_ids_go_through_the_map(kind, n_tokens):
    arguments = layer(kind, n_tokens, "cuda")
    expected = moe_experts(**arguments)
    arguments["x"][1:2] = torch.nan
    expert_map = torch.tensor([*range(7, -1, -1), -1], device="cuda")
    got = moe_experts(**arguments | {"expert_ids": 7 - arguments["expert_ids"]}, expert_map=expert_map)
    expected[1:2] = torch.where((arguments["expert_ids"][1:2] >= 0).any(), torch.nan, 0)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def two_formats(up, down, where):
    """One token, whose second slot is dropped."""
    arguments = layer("int4", 1, where) | {"expert_ids": torch.tensor([[6, -1]], device=where)}
    w_up, w_down = (arguments[name].dequantize(torch.bfloat16) for name in ("w_up", "w_down"))
    return arguments | {"w_up": quantize(w_up, up) if up else w_up, "w_down": quantize(w_down, **down)}


TWO_FORMATS = [(None, {"format": "mxfp4"}), ("fp8", {"format": "int8", "zero_points": True})]


@pytest.mark.hopper
@pytest.mark.sanitize
@pytest.mark.parametrize(("up", "down"), TWO_FORMATS)
def test_a_vector_kernel_hands_its_rows_to_the_decoding_one(up, down):
    arguments = two_formats(up, down, "cuda")
    with on_hardware(HOPPER._replace(sms=1)), poisoned_memory():  # so that tiles come from the counter
        got = moe_experts(**arguments)
    peer, exact = (moe_experts(**on_cpu(arguments, dtype)) for dtype in (got.dtype, torch.float64))
    assert error(got.cpu(), exact) <= 2 * error(peer, exact)


@pytest.mark.parametrize(("up", "down"), TWO_FORMATS)
def test_no_launch_comes_between_them(up, down):
    with compile_only("sm_90") as compiled:
        moe_experts(**two_formats(up, down, "cpu"))
    assert [kernel.name for kernel in compiled[1:]] == ["packed_matmul_kernel", "combine_kernel"]


def test_zero_points_that_lie_2_31_apart_are_left_to_the_portable_kernels():
    zero_points = torch.empty(2**31 + 8, dtype=torch.int8).as_strided((1, 8, 3), (8, 1, 2**30))
    w = QuantizedWeights.from_int8(
        torch.zeros(1, 8, 48, dtype=torch.int8), torch.ones(1, 8, 3), zero_points=zero_points
    )
    metadata = make_ragged_tensor_metadata(torch.tensor([2]), 2)
    assert kernels_for(ragged_matmul, torch.zeros(2, 48).half(), w, metadata) == ["portable"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_forward_product_reaches_them(kind):
    arguments, kernel = layer(kind, 80, "cpu"), "Hopper FP8" if KINDS[kind][0] == "fp8" else "Hopper decoding"
    x, w_up, w_down, counts = arguments["x"], arguments["w_up"], arguments["w_down"], torch.full((8,), 10)
    assert kernels_for(ragged_matmul, x, w_up, make_ragged_tensor_metadata(counts, 80)) == [kernel]
    assert kernels_for(sorted_experts, x, counts, w_up, w_down) == [kernel] * 2
    assert kernels_for(moe_experts, **arguments | {"x": x.detach().requires_grad_()}) == [kernel] * 2
    assert kernels_for(moe_experts, **arguments | {"activation": torch.nn.GLU()}) == [kernel] * 2


def test_each_product_takes_the_first_kernel_that_can(monkeypatch):
    arguments, ours = layer("mxfp4", 20, "cpu"), "Hopper decoding"
    x, w_up, w_down = arguments["x"], arguments["w_up"].dequantize(torch.bfloat16), arguments["w_down"]
    strided = QuantizedWeights.from_mxfp4(w_down.values.mT.contiguous().mT, w_down.scales)
    adapted = {"lora_up": LoRA(w_up[..., :8], w_up[:, :8])}
    one = {name: arguments[name][:1] for name in ("x", "expert_ids", "weights")}
    for change, expected in (
        ({}, [ours, ours]),
        ({"x": x.half(), "b_up": None, "b_down": None}, [ours, ours]),
        ({"x": x.float(), "b_up": None, "b_down": None}, ["portable"] * 2),
        ({"w_up": w_up}, ["portable", ours]),
        ({"w_up": quantize(w_up, "int8")}, [ours, ours]),
        ({"w_up": quantize(w_up, "fp8", block=(1, 6))}, ["portable", ours]),
        ({"w_down": strided}, [ours, "portable"]),
        (adapted, ["portable", ours, ours]),
        (adapted | one, [ours, ours]),
        (adapted | one | {"batch_invariant": True}, ["portable", ours, ours]),
    ):
        assert kernels_for(moe_experts, **arguments | change) == expected
    assert kernels_for(moe_experts, **layer("mxfp4_rounded", 700, "cpu")) == ["Hopper 4-bit by FP8"] * 2
    monkeypatch.setattr(sm90, "IS_KNOWN_RELEASE", False)
    assert kernels_for(moe_experts, **arguments) == ["portable batch"] * 2


def test_a_build_of_triton_that_lacks_a_name_gets_the_portable_kernels(monkeypatch):
    """A nightly calls itself by the next release's number."""
    monkeypatch.setattr(sm90, "_missing_name", sm90._missing_name.__wrapped__)
    assert kernels_for(moe_experts, **layer("mxfp4", 20, "cpu")) == ["Hopper decoding"] * 2
    monkeypatch.delattr("triton.experimental.gluon.language.warp_specialize")
    assert kernels_for(moe_experts, **layer("mxfp4", 20, "cpu")) == ["portable batch"] * 2


def test_the_logger_tells_which_kernel_ran_and_why_the_faster_ones_did_not(caplog):
    arguments = layer("mxfp4", 80, "cpu")
    with caplog.at_level("DEBUG", "safe_ragged"):
        kernels_for(moe_experts, **arguments | {"x": arguments["x"].float(), "b_up": None, "b_down": None})
    *_, batch, up, down = caplog.messages
    assert batch.startswith("mxfp4 1x32 [8, 448, 640], as one masked batch: no kernel. Not portable batch: there are")
    assert up.startswith("mxfp4 1x32 [8, 448, 640], on sorted rows: portable. Not Hopper FP8: the rows do not have 16")
    assert down.startswith("mxfp4 1x32 [8, 320, 448], on sorted rows: portable.")
