"""Hopper's decoders, on every code and scale, and at the ends of their range."""

import pytest
import torch

pytest.importorskip("triton")


from safe_ragged import (
    QuantizedWeights,
    make_ragged_tensor_metadata,
    quantize,
    ragged_matmul,
)
from safe_ragged.kernels.gemm import sm90
from tests.support.accuracy import error
from tests.support.packed import random_bytes
from tests.support.products import on_hardware, watching

pytestmark = pytest.mark.skipif(not sm90.IS_KNOWN_RELEASE, reason="needs a Triton that the kernels know")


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
        zero_points = random_bytes(*shape, dtype=torch.int8) if scales.dtype == torch.float32 else None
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
        ("fp8", 288, torch.float16, torch.float16, "decoding"),
        ("int8", 288, torch.bfloat16, torch.bfloat16, "decoding"),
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
