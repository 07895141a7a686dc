"""Hopper's Gluon kernels. Without such a GPU they are only compiled."""

import pytest
import torch

pytest.importorskip("triton")

import triton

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
from tests.support.layers import ACTIVATIONS, layer_inputs
from tests.support.machine_code import overwritten_operands, registers_and_stack, unwritten_reads, wgmma_faults
from tests.support.packed import random_bytes
from tests.support.poison import poisoned_memory
from tests.support.products import HOPPER, kernels_for, on_hardware, watching

pytestmark = pytest.mark.skipif(not sm90.IS_KNOWN_RELEASE, reason="needs a Triton that the kernels know")

# The format and its options; the dtype, the widths and the activation. No width is a multiple of a tile.
KINDS = {
    "mxfp4": ("mxfp4", {}, torch.bfloat16, 448, 320, "clamped"),
    "int4": ("int4", {"group_size": 128}, torch.bfloat16, 640, 384, "swiglu"),
    "zero_points": ("int4", {"group_size": 32, "zero_points": True}, torch.float16, 352, 96, "geglu"),
    "fp8": ("fp8", {"quantize_input": True}, torch.bfloat16, 1152, 384, "clamped_halves"),
    "e8m0": ("fp8", {"quantize_input": "e8m0"}, torch.float16, 1024, 256, "geglu_tanh"),
    "nvfp4": ("nvfp4", {}, torch.float16, 448, 96, "clamped_halves"),
    "by_channel": ("fp8", {"block": (1, 640), "quantize_input": "token"}, torch.bfloat16, 640, 192, "clamped"),
    "mxfp4_rounded": ("mxfp4", {"quantize_input": "e8m0"}, torch.bfloat16, 448, 320, "clamped_halves"),
}
# With 8 experts and k = 2, these take every kind of tile.
TOKEN_COUNTS = (1, 20, 80, 160, 700)


def layer(kind, n_tokens, where):
    """The arguments of `moe_experts`, with dropped and repeated slots, and an expert that is idle."""
    name, options, dtype, hidden, inner, activation = KINDS[kind]
    x, weights, w_up, w_down, b_up, b_down = layer_inputs(where, dtype, n_tokens, 2, 8, hidden, inner)
    ids = torch.randint(-1, 7, (n_tokens, 2), device=where)
    ids[0, 0] = 6
    matrices = {"w_up": quantize(w_up, name, **options), "w_down": quantize(w_down, name, **options)}
    others = {"x": x, "expert_ids": ids, "weights": weights, "b_up": b_up, "b_down": b_down}
    return matrices | others | {"activation": ACTIVATIONS[activation][0]}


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


def long_slices(where):
    """A layer that trains with LoRA. Its slices end in every quarter of a tile of 256 rows, and on its edges."""
    sizes = torch.tensor([1, 0, 256, 300, 384, 385, 1000, 1770], device=where)
    arguments = layer("mxfp4", 4096, where)
    (n, n_in, n_out), x = arguments["w_up"].shape, arguments["x"].requires_grad_()
    factors = (x.new_empty(n, *its).normal_(0, 0.1) for its in ((n_in, 16), (16, n_out)))
    ids = torch.repeat_interleave(sizes)[:, None]
    return arguments | {"expert_ids": ids, "weights": arguments["weights"][:, :1], "lora_up": LoRA(*factors)}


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


@pytest.mark.any_triton
def test_tiles_of_256_rows_compile_and_fit():
    with compile_only("sm_90") as compiled, watching() as products:
        moe_experts(**long_slices("cpu"))
    assert [product.tiles.m for product in products[1:]] == [256] * 2
    for kernel in (kernel for kernel in compiled if kernel.name == "packed_matmul_kernel"):
        assert registers_and_stack(kernel)[1] <= 16 and kernel.metadata.shared <= 227 * 1024
        assert wgmma_faults(kernel) == []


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


def any_codes(name, n_in, scales, **options):
    """Two matrices with 264 outputs. The second has every scale that there is, and the first only finite weights."""
    codes = random_bytes(2, 264, n_in if name in ("fp8", "int8") else n_in // 2)
    group = n_in if scales == "by channel" else {"nvfp4": 16, "int4": 128 if options else 32}.get(name, 32)
    shape = 2, 264, n_in // group
    if scales == "e8m0":  # neighbours lie up to 13 binades apart
        steps = torch.randint(14, shape) * (torch.arange(264)[:, None] >= 136) + torch.randint(2, shape)
        scales = torch.stack([110 + steps[0], (torch.arange(264)[:, None] - steps[1]).clamp(0, 255)]).byte()
    elif scales == "far apart":  # the first 128 outputs fit one base, and the others need up to eight
        steps = torch.randint(12, shape) * torch.where(torch.arange(264)[:, None] >= 128, 9, 1)
        scales = (130 - steps).byte()
    elif name == "nvfp4":
        factors = torch.randn(2, 1 if "one" in scales else 3).half().float()
        scales = random_bytes(*shape)
        scales[0] &= 0xFE
    else:
        scales = torch.randn(shape).to(torch.float32 if scales == "by channel" else scales)
    if name == "mxfp4":
        return QuantizedWeights.from_mxfp4(codes, scales, **options)
    if name == "nvfp4":
        return QuantizedWeights.from_nvfp4(codes, scales.view(torch.float8_e4m3fn), factors)
    if name == "int4":
        zero_points = random_bytes(2, 33, shape[2], dtype=torch.int32)
        return QuantizedWeights.from_int4(codes.view(torch.int32), scales, zero_points=zero_points, **options)
    if name == "int8":
        zero_points = random_bytes(*shape, dtype=torch.int8)
        return QuantizedWeights.from_int8(codes.view(torch.int8), scales, zero_points=zero_points)
    codes[0] &= 0xFE
    return QuantizedWeights.from_fp8(codes.view(torch.float8_e4m3fn), scales, block=(1, group))


@pytest.mark.hopper
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "n_in", "scales", "dtype", "kernel"),
    [
        ("mxfp4", 320, "e8m0", torch.bfloat16, "transposed"),
        ("mxfp4", 320, "e8m0", torch.float16, "decoding"),
        ("mxfp4", 288, "e8m0", torch.float16, "decoding"),
        ("mxfp4", 320, "e8m0", torch.bfloat16, "4-bit by FP8"),
        ("mxfp4", 576, "far apart", torch.bfloat16, "4-bit by FP8"),
        ("nvfp4", 320, "e4m3", torch.bfloat16, "transposed"),
        ("nvfp4", 320, "e4m3, one factor", torch.float16, "transposed"),
        ("nvfp4", 320, "e4m3", torch.float16, "decoding"),
        ("nvfp4", 288, "e4m3", torch.bfloat16, "decoding"),
        ("int4", 288, torch.bfloat16, torch.bfloat16, "transposed"),
        ("int4", 288, torch.float16, torch.bfloat16, "decoding"),
        ("int4", 288, torch.float32, torch.float16, "decoding"),
        ("int4", 384, torch.bfloat16, torch.bfloat16, "4-bit by FP8"),
        ("int4", 288, "by channel", torch.bfloat16, "4-bit by FP8"),
        ("fp8", 288, "by channel", torch.bfloat16, "decoding"),
        ("int8", 288, torch.float32, torch.float16, "transposed"),
        ("fp8", 288, "e8m0", torch.bfloat16, "transposed"),
    ],
    ids=str,
)
def test_every_code_and_scale_is_decoded_exactly(name, n_in, scales, dtype, kernel):
    """The rows are the identity, so the product is the matrix. A NaN or an infinity may take its whole sum."""
    rounding = {"quantize_input": "token" if scales == "far apart" else "e8m0"}
    w = any_codes(name, n_in, scales, **rounding if "FP8" in kernel else {}).to("cuda")
    x, grad = (torch.eye(n_in, n).repeat(2, 1).to("cuda", dtype) for n in (n_in, 264))
    metadata, matrices = make_ragged_tensor_metadata(torch.tensor([n_in] * 2).cuda(), 2 * n_in), w.dequantize(dtype)
    with on_hardware(None), watching() as products:
        out = ragged_matmul(x.requires_grad_(kernel == "transposed"), w, metadata)
        pairs = [(out.detach().view(2, n_in, 264), matrices)]
        if x.requires_grad:
            pairs.append((torch.autograd.grad(out, x, grad)[0].view(2, n_in, n_in)[:, :264], matrices.mT))
    assert products[-1].kernel == f"Hopper {kernel}" and matrices[0].isfinite().all()
    for got, expected in pairs:
        is_finite = expected.isfinite().all(1, keepdim=True).expand_as(got)
        torch.testing.assert_close(got.where(is_finite, 0), expected.where(is_finite, 0), rtol=0, atol=0)
        assert not got[~expected.isfinite()].isfinite().any()


@pytest.mark.hopper
def test_the_gradient_through_nvfp4_halves_with_any_two_factors():
    factors = torch.tensor([[1, 0.01], [-0.03, 2], [0, 1], [1, 0], [0, 0], [1e-30, 1e5], [1e5, 1e-30], [1e-30, 3e-30]])
    w = quantize(torch.randn(8, 64, 512), "nvfp4")
    w = QuantizedWeights.from_nvfp4(w.values, w.scales, factors).to("cuda")
    x, grad = (torch.randn(8 * 20, n).to("cuda", torch.bfloat16) for n in (64, 512))
    with on_hardware(None), watching() as products:
        out = ragged_matmul(x.requires_grad_(), w, make_ragged_tensor_metadata(torch.full((8,), 20).cuda(), len(x)))
        got = torch.autograd.grad(out, x, grad)[0].view(8, 20, 64).double()
    expected = grad.view(8, 20, 512).double() @ w.dequantize(torch.float32).double().mT
    assert products[-1].kernel == "Hopper transposed"
    assert ((got - expected).norm(dim=2) <= 2**-8 * expected.norm(dim=2)).all()


@pytest.mark.hopper
@pytest.mark.parametrize(("size", "empty_blocks_scale"), [(1e-12, 254), (1e35, 110)])
def test_mxfp4_beside_fp8_rows_keeps_the_range_of_bfloat16(size, empty_blocks_scale):
    codes, scales = random_bytes(1, 128, 256), torch.full((1, 128, 16), 110, dtype=torch.uint8)
    codes[..., :16], scales[..., 0] = 0, empty_blocks_scale
    w = QuantizedWeights.from_mxfp4(codes, scales, quantize_input="token")
    x = torch.randn(64, 512).sign().mul(size).bfloat16()  # which rounding leaves as they are
    with on_hardware(None), watching() as products:
        got = ragged_matmul(x.cuda(), w.to("cuda"), make_ragged_tensor_metadata(torch.tensor([64]).cuda(), 64))
    expected = x.double() @ w.dequantize(torch.float32)[0].double()
    assert products[-1].kernel == "Hopper 4-bit by FP8" and error(got.cpu(), expected) < 2**-8 * expected.norm()


@pytest.mark.hopper
def test_the_padding_of_a_last_step_does_not_overflow_float16():
    """Each weight is 1 times its scale. A code of 0, as past the last input, would be -8 times that."""
    words = torch.full((1, 8, 12), 0x99999999 - 2**32, dtype=torch.int32)
    w, x = QuantizedWeights.from_int4(words, torch.full((1, 8, 1), 1e4).half()), torch.full((2, 96), 2.0**-10).half()
    out = ragged_matmul(x.cuda(), w.to("cuda"), make_ragged_tensor_metadata(torch.tensor([2]).cuda(), 2))
    assert (out == 937.5).all()


def test_zero_points_that_lie_2_31_apart_are_left_to_the_portable_kernels():
    zero_points = torch.empty(2**31 + 8, dtype=torch.int8).as_strided((1, 8, 3), (8, 1, 2**30))
    w = QuantizedWeights.from_int8(
        torch.zeros(1, 8, 48, dtype=torch.int8), torch.ones(1, 8, 3), zero_points=zero_points
    )
    metadata = make_ragged_tensor_metadata(torch.tensor([2]), 2)
    assert kernels_for(ragged_matmul, torch.zeros(2, 48).half(), w, metadata) == ["portable"]


@pytest.mark.any_triton
@pytest.mark.parametrize("kind", ["mxfp4", "zero_points", "fp8"])
def test_the_kernels_compile_and_fit(kind):
    """No more than a few scalars may spill, and programs must share an SM as their tiles say."""
    with compile_only("sm_90") as compiled:
        for n_tokens in TOKEN_COUNTS[:: 2 if kind == "mxfp4" else 4]:
            moe_experts(**layer(kind, n_tokens, "cpu"))
    matmuls = [kernel for kernel in compiled if kernel.name == "packed_matmul_kernel"]
    assert matmuls and not {"matmul_kernel", "batch_matmul_kernel"} & {kernel.name for kernel in compiled}
    for kernel in matmuls:
        registers, stack = registers_and_stack(kernel)
        programs = 2**16 // (registers * 32 * kernel.metadata.num_warps)
        assert stack <= 16 and programs * (kernel.metadata.shared + 1024) <= 228 * 1024
        assert wgmma_faults(kernel) == []


@pytest.mark.any_triton
@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_the_vector_kernel_spills_nothing(name):
    x, weights, w_up, w_down, *_ = layer_inputs("cpu", torch.bfloat16, 1, 2, 2, 1024, 768)
    with compile_only("sm_90") as compiled:
        moe_experts(x, torch.tensor([[0, 1]]), weights, quantize(w_up, name), quantize(w_down, name))
    assert [registers_and_stack(kernel)[1] for kernel in compiled if kernel.name == "byte_slot_kernel"] == [0, 0]


@pytest.mark.any_triton
@pytest.mark.parametrize("kind", ["mxfp4", "zero_points"])
def test_the_backward_pass_fits_shared_memory(kind):
    """In float16, the activation's gradient is stored in float32."""
    arguments = layer(kind, 20, "cpu")
    with compile_only("sm_90") as compiled, watching() as products:
        moe_experts(**arguments | {"x": arguments["x"].detach().requires_grad_()}).sum().backward()
    assert [product.kernel for product in products[2:]] == ["Hopper transposed"] * 2
    assert max(kernel.metadata.shared for kernel in compiled) <= 227 * 1024


@pytest.mark.any_triton
@pytest.mark.parametrize(("name", "n_tokens"), [("int4", 20), ("mxfp4", 80)])
def test_a_sum_of_one_step_stays_on_hopper_and_ptxas_compiles_it_rightly(name, n_tokens, monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: None)  # constants go to JSON
    x, weights, w_up, w_down, *_ = layer_inputs("cpu", torch.bfloat16, n_tokens, 2, 8, 256, 128)
    with compile_only("sm_90") as compiled:
        moe_experts(x, torch.randint(8, (n_tokens, 2)), weights, quantize(w_up, name), quantize(w_down, name))
    assert [wgmma_faults(kernel) for kernel in compiled if kernel.name == "packed_matmul_kernel"] == [[], []]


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


def test_a_descriptor_that_only_one_branch_writes_is_found():
    """The fault of ptxas 12.8, cut down. The sum is made from a register that only the other branch sets."""
    lines = ["@P0 BRA `(.L_x_1)", "UMOV UR8, 0x1", ".L_x_1:", "UIADD3.64 UR6, UR8, 0x2, URZ"]
    lines += [wgmma := "HGMMA.64x16x16.F32.BF16 R24, R60, gdesc[UR4], R24", "EXIT"]
    texts = [line if line.endswith(":") else f"/*0010*/ {line} ;" for line in lines]
    assert unwritten_reads("\n".join(texts)) == [wgmma]
    assert unwritten_reads("\n".join(texts[1:])) == []


def test_an_operand_that_is_overwritten_before_its_wait_is_found():
    product, wait = "QGMMA.64x64x32.F32.E4M3.E4M3 R24, R{}, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
    writes = [f"LOP3.LUT R{register}, R2, R3, RZ, 0xc0, !PT" for register in (63, 67, 68)]
    lines = [product.format(60), writes[0], product.format(64), wait, *writes]
    assert overwritten_operands("\n".join(f"/*0010*/ {line} ;" for line in lines)) == writes[:2]
