"""Where a scale comes after a sum of codes, that sum must not overflow while the product is in range."""

import pytest
import torch

pytest.importorskip("triton")

from safe_ragged import make_ragged_tensor_metadata, moe_experts, quantize, ragged_matmul
from safe_ragged.kernels.gemm import sm90
from tests.support.accuracy import error, outputs_and_gradients
from tests.support.older_gpu import older_hardware
from tests.support.products import on_hardware, watching

pytestmark = pytest.mark.skipif(not sm90.IS_KNOWN_RELEASE, reason="needs a Triton that the kernels know")

SIZE, WIDTH = 2.0**125, 256


def operands(name, options, n_rows, where):
    """All terms have one sign, and rounding leaves the rows as they are."""
    w = quantize(torch.rand(1, WIDTH, WIDTH) / 1024, name, **options)
    return w.to(where), torch.full((n_rows, WIDTH), SIZE, dtype=torch.bfloat16, device=where)


def assert_right(got, expected):
    assert error(got.cpu(), expected) < 2**-7 * expected.norm()


def check_products(name, options, kernels, hardware, where):
    w, x = operands(name, options, 64, where)
    metadata, matrix = make_ragged_tensor_metadata(torch.tensor([64], device=where), 64), w.dequantize()[0].cpu()
    with on_hardware(hardware), watching() as products:
        out, d_x = outputs_and_gradients(lambda x: ragged_matmul(x, w, metadata), [x], x)
    assert [product.kernel for product in products] == kernels
    assert_right(out, x.cpu().double() @ matrix.double())
    assert_right(d_x, x.cpu().double() @ matrix.double().T)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "options", "kernel"),
    [
        ("int8", {}, "decoding"),
        ("nvfp4", {}, "decoding"),
        ("fp8", {"block": (1, WIDTH), "quantize_input": "token"}, "FP8"),
        ("mxfp4", {"quantize_input": "e8m0"}, "4-bit by FP8"),
    ],
)
def test_hopper(name, options, kernel):
    check_products(name, options, [f"Hopper {kernel}", "Hopper transposed"], None, "cuda")


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["int8", "fp8", "nvfp4"])
def test_ampere(kernels, name):
    check_products(name, {}, ["Ampere packed", "Ampere transposed"], older_hardware(89, 4), kernels.device)


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "options"), [("int8", {}), ("fp8", {"quantize_input": "e8m0"})])
def test_one_token(name, options):
    """The gate squares 2^62, and the projection down gets the result."""
    (w, x), ids = operands(name, options, 1, "cuda"), torch.zeros(1, 1, dtype=torch.int32, device="cuda")
    w_up = torch.eye(WIDTH, dtype=x.dtype, device="cuda")[None]
    with on_hardware(None), watching() as products:
        out = moe_experts(torch.full_like(x, 2.0**62), ids, torch.ones_like(x[:, :1]), w_up, w, activation="relu2")
    assert products[-1].kernel == "Hopper 8-bit vector"
    assert_right(out, x.cpu().double() / 2 @ w.dequantize()[0].cpu().double())
