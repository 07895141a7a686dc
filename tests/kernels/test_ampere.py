"""The packed kernels of every NVIDIA GPU but Hopper: in the interpreter, and as machine code.

On a GPU, the stages `sm_80` and `sm_89` of .ci/gpu run each tile and format.
"""

import dataclasses
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton

from safe_ragged import QuantizedWeights, make_ragged_tensor_metadata, moe_experts, quantize, ragged_matmul
from safe_ragged.fuzz import check
from safe_ragged.fuzz.cases import Case
from safe_ragged.kernels.gemm import sm90
from safe_ragged.kernels.runtime import device
from tests.fuzz import coverage, running
from tests.support.accuracy import outputs_and_gradients
from tests.support.ahead_of_time import compile_only
from tests.support.machine_code import main_loop, registers_and_stack
from tests.support.older_gpu import older_hardware
from tests.support.packed import random_bytes
from tests.support.products import on_hardware, watching
from tests.support.replays import assert_same_bits

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not sm90.IS_KNOWN_RELEASE, reason="needs a Triton that the kernels know"),
]
CONSUMER = older_hardware(89, 4)
BOTH = ["Ampere packed", "Ampere transposed"]


def any_bytes(name, n_in, n_out, dtype):
    """Of two experts. Each tensor fills its storage, so that the interpreter sees any access past it."""

    def stored(n, dtype=torch.uint8, n_out=n_out):
        return random_bytes(2, n_out, n, dtype=dtype)

    if name == "mxfp4":
        return QuantizedWeights.from_mxfp4(stored(n_in // 2), stored(n_in // 32) // 4 + 96 + stored(1) // 250 * 96)
    if name == "nvfp4":
        scales = stored(n_in // 16, torch.float8_e4m3fn)
        return QuantizedWeights.from_nvfp4(stored(n_in // 2), scales, torch.randn(2, 3))
    if name == "fp8":
        values = stored(n_in)
        values[:, 8:] &= torch.tensor([0xFE, 0xF7], dtype=torch.uint8).repeat(n_in // 2)  # the others have no NaN
        scales = torch.randn(2, n_out // 8, -(-n_in // 128))
        return QuantizedWeights.from_fp8(values.view(torch.float8_e4m3fn), scales, block=(8, 128))
    if name == "int8":
        scales, zero_points = torch.randn(2, n_out, 1), stored(1, torch.int8)
        return QuantizedWeights.from_int8(stored(n_in, torch.int8), scales, zero_points=zero_points)
    dtype = torch.float16 if name == "int4, scales in float16" else dtype
    scales, zero_points = torch.randn(2, n_out, n_in // 32).to(dtype), stored(n_in // 32, torch.int32, n_out // 8)
    scales[:, 0, 0] = torch.inf
    return QuantizedWeights.from_int4(stored(n_in // 8, torch.int32), scales, zero_points=zero_points)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4", "int4, scales in float16", "fp8", "int8"])
def test_any_bytes_are_decoded_exactly(kernels, name, dtype):
    """With identity rows, the products are the last matrix. A weight that is not finite takes its whole sum."""
    w, metadata = any_bytes(name, 160, 24, dtype), make_ragged_tensor_metadata(kernels.tensor([0, 160]), 160)
    x, grad = (torch.eye(160, width, device=kernels.device, dtype=dtype) for width in (160, 24))
    with on_hardware(CONSUMER), watching() as products:
        out, d_x = outputs_and_gradients(lambda x: ragged_matmul(x, w.to(kernels.device), metadata), [x], grad)
    assert [product.kernel for product in products] == BOTH
    matrix = w.dequantize(dtype)[1]
    for got, expected in ((out.cpu(), matrix), (d_x[:24].cpu(), matrix.T)):
        is_finite = expected.isfinite().all(0)
        assert torch.equal(got[:, is_finite], expected[:, is_finite])
        assert not got[:, ~is_finite].isfinite().any()
    assert matrix.isfinite().all(0).any()


BASE = Case(
    1, "moe_experts", torch.bfloat16, "mxfp4", "mxfp4", "swiglu", (False, False), (0, 0), "dense", ("out_in",) * 2,
    288, 96, 4, 2, 9, "dropped", trained=(), invariant=False, hardware="own",
)  # fmt: skip
CASES = {
    "by slot": dict(up="nvfp4", down="int8", n_tokens=1, k=3, routing="mapped", biases=(True, True)),
    "pair": dict(up="int4, zero points", hidden=320, biases=(True, False), wants_pair=True),
    "LoRA by slot": dict(activation="clamped", n_tokens=2, n_experts=16, ranks=(16, 3)),
    "training": dict(activation="clamped", down="int4", n_tokens=50, n_experts=1, trained=("x", "weights")),
    "LoRA": dict(up="int8", down="nvfp4", activation="relu2", ranks=(24, 3), n_experts=2, trained=("x",)),
    "rounded rows": dict(up="fp8, rounded rows", hidden=128, dtype=torch.float16, x_layout="padded"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_agrees_with_the_plain_loop(kernels, name):
    faults, reached = running.run(dataclasses.replace(BASE, **CASES[name]), kernels.device, CONSUMER)
    assert faults == []
    assert {kernel for kernel, _, _ in reached} >= set(BOTH if "trained" in CASES[name] else BOTH[:1])
    assert ("by slot" in name) == all(tiles.m == 8 for _, tiles, _ in reached)


def test_a_layer_is_replayed_for_other_token_counts(kernels, played):
    w_up, w_down = (quantize(torch.randn(2, 32, n, device=kernels.device), "nvfp4") for n in (64, 32))
    with mock.patch.object(device, "_describe", lambda where: CONSUMER), watching() as products:
        for n_tokens in (5, 7):
            x, ids = torch.randn(n_tokens, 32, device=kernels.device).half(), kernels.tensor([[0, 1]] * n_tokens)
            assert_same_bits(moe_experts, x, ids, x[:, :2], w_up, w_down)
    assert len(played) == 1 and {product.kernel for product in products} == {BOTH[0]}


@pytest.mark.parametrize(
    "change",
    [{"invariant": True}, {"x_layout": "misaligned"}, {"dtype": torch.float32}, {"up": "int8, zero points"}],
    ids=str,
)
def test_what_they_cannot_take_goes_to_the_portable_kernels(change):
    assert coverage.products_of(BASE, CONSUMER)[0].kernel == BOTH[0]
    assert coverage.products_of(dataclasses.replace(BASE, **change), CONSUMER)[0].kernel.startswith("portable")


@pytest.mark.any_triton
@pytest.mark.parametrize(
    ("gpu", "scheme", "n_tokens", "most"),
    [
        ("sm_80", "int4", 1, 3.75),
        ("sm_80", "fp8, blocks of 128", 9, 4.75),
        ("sm_100", "nvfp4", 200, 8),
        ("sm_120", "mxfp4", 200, 8),
    ],
)
def test_the_main_loop_is_short_and_spills_nothing(gpu, scheme, n_tokens, most, monkeypatch):
    """`most` instructions for each weight, with all else in the loop. Two programs fit a consumer card's SM."""
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: None)  # constants go to JSON
    case = dataclasses.replace(BASE, function="ragged_matmul", up=scheme, hidden=512, n_tokens=n_tokens, k=1)
    with compile_only(gpu) as compiled, on_hardware(CONSUMER), watching() as products:
        check.ours(case, coverage.unfilled_tensors(case))
    kernel, tiles = compiled[-1], products[0].tiles
    loop = main_loop(kernel)
    assert loop.index("DEPBAR") < loop.index("BAR") < loop.index("LDGSTS"), "a stage is refilled while it is read"
    assert "STS" not in loop and registers_and_stack(kernel)[1] == 0
    assert len(loop) < most * tiles.n * tiles.k / (32 * tiles.warps)
    assert 2 * kernel.metadata.shared < CONSUMER.shared


@pytest.mark.any_triton
def test_the_transposed_kernel_compiles_and_spills_nothing():
    case = dataclasses.replace(BASE, function="ragged_matmul", k=1, trained=("x",))
    with compile_only("sm_80") as compiled, on_hardware(CONSUMER), watching() as products:
        check.ours(case, coverage.unfilled_tensors(case))
    assert [product.kernel for product in products] == BOTH
    assert registers_and_stack(compiled[-1])[1] == 0 and 2 * compiled[-1].metadata.shared < CONSUMER.shared
