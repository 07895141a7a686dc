"""Where a scale comes after a sum of codes, that sum must not overflow or underflow while the product is in range."""

import pytest
import torch

pytest.importorskip("triton")

from safe_ragged import make_ragged_tensor_metadata, moe_experts, quantize, ragged_matmul
from safe_ragged.kernels.gemm import sm90
from tests.support.accuracy import outputs_and_gradients
from tests.support.older_gpu import older_hardware
from tests.support.products import on_hardware, watching

pytestmark = pytest.mark.skipif(not sm90.IS_KNOWN_RELEASE, reason="needs a Triton that the kernels know")

SIZES, WIDTH = (2.0**125, 2.0**-100), 256


def operands(name, options, n_rows, where):
    """All terms have one sign, and rounding leaves the rows as they are."""
    w = quantize(torch.rand(1, WIDTH, WIDTH) / 1024, name, **options)
    x = torch.tensor(SIZES, dtype=torch.bfloat16, device=where)[:, None].repeat(n_rows // 2, WIDTH)
    return w.to(where), x


def assert_right(got, expected):
    assert ((got.cpu().double() - expected).norm(dim=1) < 2**-7 * expected.norm(dim=1)).all()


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
    """The gate squares a row's roots, and the projection down gets the result."""
    (w, rows), ids = operands(name, options, 2, "cuda"), torch.zeros(1, 1, dtype=torch.int32, device="cuda")
    w_up = torch.eye(WIDTH, dtype=rows.dtype, device="cuda")[None]
    for x in (rows[:1] / 2, rows[1:]):  # even powers, whose roots are exact
        with on_hardware(None), watching() as products:
            out = moe_experts(x.sqrt(), ids, torch.ones_like(x[:, :1]), w_up, w, activation="relu2")
        assert products[-1].kernel == "Hopper 8-bit vector"
        assert_right(out, x.cpu().double() @ w.dequantize()[0].cpu().double())
