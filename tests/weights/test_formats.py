"""`QuantizedWeights` and `quantize`: layouts, rounding and errors."""

import copy
import io
import pickle

import pytest
import torch

from safe_ragged import QuantizedWeights, quantize
from tests.support.packed import E2M1, SCHEMES, by_definition, packed, random_bytes

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "name", ["mxfp4", "fp8", "fp8_e8m0", "int4", "int4_zero_points", "nvfp4", "int8", "int8_zero_points"]
)
def test_any_bytes_stand_for_what_the_format_defines(device, name):
    if name == "mxfp4":
        scales = torch.arange(256, dtype=torch.uint8).view(2, 64, 2)
        w, block = QuantizedWeights.from_mxfp4(random_bytes(2, 64, 2, 16), scales), (1, 32)
    elif name == "nvfp4":
        scales = torch.arange(256, dtype=torch.uint8).view(2, 64, 2).view(FP8)
        w, block = QuantizedWeights.from_nvfp4(random_bytes(2, 64, 16), scales, torch.randn(2, 4)), (1, 16)
    elif name.startswith("int8"):
        values, scales = random_bytes(2, 21, 30, dtype=torch.int8), torch.randn(2, 21, 3).half()
        zero_points = random_bytes(2, 21, 3, dtype=torch.int8) if name != "int8" else None
        w, block = QuantizedWeights.from_int8(values, scales, zero_points=zero_points), (1, 10)
    elif name.startswith("fp8"):
        scales = torch.randn(2, 3, 2) if name == "fp8" else random_bytes(2, 3, 2, dtype=E8M0)
        w, block = QuantizedWeights.from_fp8(random_bytes(2, 21, 40, dtype=FP8), scales, block=(8, 32)), (8, 32)
    else:
        values, scales = random_bytes(2, 21, 6, dtype=torch.int32), torch.randn(2, 21, 2).bfloat16()
        zero_points = random_bytes(2, 3, 2, dtype=torch.int32) if name != "int4" else None
        w, block = QuantizedWeights.from_int4(values, scales, zero_points=zero_points), (1, 24)
    expected = by_definition(w, block).float()
    assert (w.shape, w.format) == (expected.shape, name.split("_")[0])
    assert_same(w.to(device).dequantize().cpu(), expected)
    assert_same(w.to(device).dequantize(torch.bfloat16).cpu(), expected.bfloat16())


@pytest.mark.parametrize(("inner", "block"), [(192, (128, 128)), (200, (128, 128)), (96, (128, 128)), (32, (16, 48))])
def test_fp8_halves_that_were_quantised_apart(inner, block):
    """At 200 and at 96, one grid through both halves would have as many scales."""
    halves = [quantize(torch.randn(2, 160, inner) * size, "fp8", block=block) for size in (1, 50)]
    values, scales = (torch.cat([getattr(half, name) for half in halves], 1) for name in ("values", "scales"))
    w = QuantizedWeights.from_fp8(values, scales, block=block, parts=2)
    assert_same(w.dequantize(), torch.cat([half.dequantize() for half in halves], 2))


def test_a_checkpoints_tensors_are_not_copied():
    blocks, scales = random_bytes(4, 6, 2, 16)[::2, :3], random_bytes(2, 2, 3).mT
    for given in blocks, blocks.flatten(2).view(torch.int8), blocks.view(torch.float4_e2m1fn_x2):
        w = QuantizedWeights.from_mxfp4(given, scales.view(E8M0))
        assert (w.values.data_ptr(), w.scales.data_ptr()) == (blocks.data_ptr(), scales.data_ptr())
        assert_same(w.dequantize(), QuantizedWeights.from_mxfp4(blocks.clone(), scales.contiguous()).dequantize())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", SCHEMES)
def test_quantize_takes_the_nearest_value_of_a_tight_grid(device, name, dtype):
    w = (torch.randn(2, 96, 52) * torch.logspace(-3, 2, 52)).to(device, dtype)
    got = packed(w, name)
    height, width = {"fp8": (48, 64), "int4": (1, 16), "nvfp4": (1, 16)}.get(name, (1, 32))
    scales = got.scales.view(E8M0).float() if name == "mxfp4" else got.scales.float()
    scales = scales if got.factors is None else scales * got.factors[..., None]
    scales = scales.repeat_interleave(height, 1).repeat_interleave(width, 2)[:, :52, :96].mT
    grid = {
        "mxfp4": torch.tensor([*E2M1, *[-value for value in E2M1]]),
        "nvfp4": torch.tensor([*E2M1, *[-value for value in E2M1]]),
        "int8_zero_points": torch.arange(-255.0, 256),
        "fp8": torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(0),
        "int4": torch.arange(-8.0, 8),
        "int4_zero_points": torch.arange(-15.0, 16),
    }[name].to(device)
    steps, errors = w.float() / scales, (got.dequantize() - w).abs() / scales
    nearest = (steps[..., None] - grid).abs().amin(-1)
    if name.endswith("zero_points"):  # a scale that was rounded down leaves an end outside the grid
        slip = (grid.max() + 1) * torch.finfo(dtype).eps
        assert (errors <= 0.5 + slip).all() and (errors > nearest + 1e-4).float().mean() < 0.01
    else:
        assert (errors <= nearest + 1e-4).all()
    if name == "nvfp4":  # only the larger columns have normal scales, which are within a sixteenth
        peaks = steps[:, :, 26:].unflatten(1, (-1, 16)).abs().amax(2)
        assert ((6 / peaks - 1).abs() < 1 / 15.9).all() and (got.scales.float().amax((1, 2)) == 448).all()
        return
    peaks = steps[:, :width, :height].abs().amax((1, 2))
    lowest = {"mxfp4": 3, "fp8": 447, "int8_zero_points": 127}.get(name, 7.4)
    assert (peaks > lowest).all() and (peaks < 1.01 * grid.abs().max()).all()


def test_mxfp4_rounds_ties_to_even():
    w = torch.zeros(1, 32, 1)
    w[0, :8, 0] = torch.tensor([0.25, 0.75, 1.25, -1.75, 2.5, 3.5, 5, 6])
    assert quantize(w, "mxfp4").dequantize()[0, :8, 0].tolist() == [0, 1, 1, -2, 2, 4, 4, 6]


@pytest.mark.parametrize("name", SCHEMES)
def test_zeros_stay_and_a_value_that_is_not_finite_makes_its_block_nan(device, name):
    w = torch.zeros(6, 128, 1, device=device)
    w[:, 0, 0] = torch.tensor([0, 1e-42, 1e38, torch.nan, torch.inf, -torch.inf])
    got = packed(w, name).dequantize()
    assert not got[0].any() and not got[:, 64:].any() and got[1].abs().max() < 2e-42
    assert 0.8e38 < got[2, 0] < 1.2e38 and got[3:, :16].isnan().all()


@pytest.mark.parametrize("name", ["fp8_rounded", "int4_zero_points", "nvfp4"])
def test_copies_pickles_and_moves(device, name):
    w, file = packed(torch.randn(2, 64, 8), name), io.BytesIO()
    torch.save(w, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for other in loaded, copy.deepcopy(w), w.to(device), *([pickle.loads(pickle.dumps(w))] if "int4" in name else []):
        assert other.scheme == w.scheme
        assert_same(other.dequantize().cpu(), w.dequantize())
    assert w.to("meta").device.type == w.to("meta").scales.device.type == "meta"


def test_errors_name_the_argument():
    mxfp4, fp8, int4 = QuantizedWeights.from_mxfp4, QuantizedWeights.from_fp8, QuantizedWeights.from_int4
    blocks, exponents, w = random_bytes(2, 4, 2, 16), random_bytes(2, 4, 2), torch.ones(2, 64, 4)
    values, words, ones = random_bytes(2, 384, 8, dtype=FP8), random_bytes(2, 9, 6, dtype=torch.int32), torch.ones
    nvfp4, int8, codes = QuantizedWeights.from_nvfp4, QuantizedWeights.from_int8, random_bytes(2, 4, 16)
    e4m3, signed = exponents.view(FP8), codes.view(torch.int8)
    for call, kind, message in (
        (lambda: mxfp4(blocks.float(), exponents), TypeError, "blocks: expected torch.uint8, got torch.float32"),
        (lambda: mxfp4(blocks[..., :8], exponents), ValueError, "blocks: expected size 16 in dimension 3"),
        (lambda: mxfp4(blocks.flatten(2)[..., :24], exponents), ValueError, "blocks: .* multiple of 32, got 48"),
        (lambda: mxfp4(blocks, exponents.float()), TypeError, "scales: expected torch.uint8"),
        (lambda: mxfp4(blocks, exponents[:1]), ValueError, "scales: expected size 2 in dimension 0"),
        (lambda: mxfp4(blocks, exponents[..., :1]), ValueError, "scales: expected size 2 in dimension 2"),
        (lambda: mxfp4(blocks, exponents.to("meta")), ValueError, "scales: expected a tensor on cpu"),
        (lambda: fp8(values.view(torch.float8_e5m2), ones(2, 3, 1)), TypeError, "values: expected torch.float8_e4m3fn"),
        # Two halves of 192 rows that were quantised apart have four blocks.
        (lambda: fp8(values, ones(2, 4, 1)), ValueError, "scales: expected size 3 in dimension 1"),
        (lambda: fp8(values, None), TypeError, "scales: expected a torch.Tensor"),
        (lambda: fp8(values, ones(2, 3, 1), block=128), TypeError, "block: expected a pair"),
        (lambda: fp8(values, ones(2, 3, 1), block=(128, 0)), ValueError, r"block\[1\]: expected a value from 1"),
        (lambda: fp8(values, ones(2, 3, 1), quantize_input="yes"), ValueError, "quantize_input: expected"),
        (lambda: int4(words.long(), ones(2, 9, 2)), TypeError, "packed: expected torch.int32"),
        (lambda: int4(words, ones(2, 9, 4)), ValueError, "scales: expected equal groups .* 48 inputs, got 4"),
        (lambda: int4(words, ones(2, 8, 2)), ValueError, "scales: expected size 9 in dimension 1"),
        (lambda: int4(words, ones(2, 9, 2), zero_points=words[..., :2]), ValueError, "zero_points: expected size 2"),
        (lambda: int4(words, ones(2, 9, 2), zero_points=ones(2, 2, 2)), TypeError, "zero_points: expected torch.int32"),
        (lambda: quantize(w[0], "fp8"), ValueError, r"w: expected shape \[experts, in, out\]"),
        (lambda: quantize(w[:0], "fp8"), ValueError, "w: expected at least one weight"),
        (lambda: quantize(w, "nf4"), ValueError, "format: expected one of 'mxfp4', .*, got 'nf4'"),
        (lambda: quantize(w[:, :48], "mxfp4"), ValueError, "w: expected an input width that is a multiple of 32"),
        (lambda: quantize(w, "int4", group_size=4), ValueError, "group_size: expected a multiple of 8"),
        (lambda: quantize(w, "mxfp4", group_size=32), ValueError, "group_size: expected None for 'mxfp4'"),
        (lambda: quantize(w, "int8", quantize_input=True), ValueError, "quantize_input: expected False for 'int8'"),
        (lambda: quantize(w[:, :24], "nvfp4"), ValueError, "w: expected an input width that is a multiple of 16"),
        (lambda: nvfp4(codes, exponents, ones(2)), TypeError, "scales: expected torch.float8_e4m3fn"),
        (lambda: nvfp4(codes[..., :12], e4m3, ones(2)), ValueError, "codes: .* multiple of 16, got 24"),
        (lambda: nvfp4(codes, e4m3, None), TypeError, "factors: expected a torch.Tensor"),
        (lambda: nvfp4(codes, e4m3, ones(2).half()), TypeError, "factors: expected torch.float32"),
        (lambda: nvfp4(codes, e4m3, ones(1)), ValueError, "factors: expected size 2 in dimension 0"),
        (lambda: nvfp4(codes, e4m3, ones(2, 3)), ValueError, "factors: expected .* of the 4 outputs, got 3"),
        (lambda: nvfp4(codes, e4m3, ones(2, device="meta")), ValueError, "factors: expected a tensor on cpu"),
        (lambda: int8(codes, ones(2, 4, 1)), TypeError, "values: expected torch.int8"),
        (lambda: int8(signed, ones(2, 4, 3)), ValueError, "scales: expected equal groups of the 16 inputs, got 3"),
        (lambda: int8(signed, ones(2, 4, 2), zero_points=signed), ValueError, "zero_points: expected size 2"),
        (lambda: fp8(values, ones(2, 3, 1), parts=2), ValueError, "scales: expected size 4 in dimension 1"),
        (lambda: fp8(values, ones(2, 5, 1), parts=5), ValueError, "parts: expected equal runs of the 384 outputs"),
        (lambda: quantize(w, "fp8").to(torch.float16), TypeError, "device: expected a device"),
        (lambda: quantize(w, "fp8").dequantize(torch.int32), TypeError, "dtype: expected a floating-point"),
    ):
        with pytest.raises(kind, match=message):
            call()
