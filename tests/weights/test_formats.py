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


@pytest.mark.parametrize("name", ["mxfp4", "fp8", "fp8_e8m0", "int4", "int4_zero_points"])
def test_any_bytes_stand_for_what_the_format_defines(device, name):
    if name == "mxfp4":
        scales = torch.arange(256, dtype=torch.uint8).view(2, 64, 2)
        w, block = QuantizedWeights.from_mxfp4(random_bytes(2, 64, 2, 16), scales), (1, 32)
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
    height, width = {"fp8": (48, 64), "int4": (1, 16)}.get(name, (1, 32))
    scales = got.scales.view(E8M0).float() if name == "mxfp4" else got.scales.float()
    scales = scales.repeat_interleave(height, 1).repeat_interleave(width, 2)[:, :52, :96].mT
    grid = {
        "mxfp4": torch.tensor([*E2M1, *[-value for value in E2M1]]),
        "fp8": torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(0),
        "int4": torch.arange(-8.0, 8),
        "int4_zero_points": torch.arange(-15.0, 16),
    }[name].to(device)
    steps, errors = w.float() / scales, (got.dequantize() - w).abs() / scales
    nearest = (steps[..., None] - grid).abs().amin(-1)
    if name == "int4_zero_points":  # a scale that was rounded down leaves an end outside the grid
        assert (errors <= 0.5 + 16 * torch.finfo(dtype).eps).all() and (errors > nearest + 1e-4).float().mean() < 0.01
    else:
        assert (errors <= nearest + 1e-4).all()
    peaks = steps[:, :width, :height].abs().amax((1, 2))
    assert (peaks > {"mxfp4": 3, "fp8": 447}.get(name, 7.4)).all() and (peaks < 1.01 * grid.abs().max()).all()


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


@pytest.mark.parametrize("name", ["fp8_rounded", "int4_zero_points"])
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
        (lambda: quantize(w, "int4", quantize_input=True), ValueError, "quantize_input: expected False for 'int4'"),
        (lambda: quantize(w, "fp8").to(torch.float16), TypeError, "device: expected a device"),
        (lambda: quantize(w, "fp8").dequantize(torch.int32), TypeError, "dtype: expected a floating-point"),
    ):
        with pytest.raises(kind, match=message):
            call()
