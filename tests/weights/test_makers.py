"""Matrices that compressed-tensors quantises and packs stand for what its own decoder makes of them."""

import pytest
import torch

from safe_ragged import QuantizedWeights, quantize

pytest.importorskip("compressed_tensors", minversion="0.21")

from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle import forward
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def round_trip(w, args, global_scale=None):
    """Their codes, scales and zero points for `[out, in]`, and the matrix that they decode."""
    groups = w.unflatten(1, (-1, args.group_size or w.shape[1]))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), args, global_scale=global_scale)
    codes = forward.quantize(w, scales, zeros, args, global_scale=global_scale)
    return codes, scales, zeros, forward.dequantize(codes, scales, zeros, args, global_scale=global_scale)


def test_nvfp4_in_both_directions():
    args, w = preset_name_to_scheme("NVFP4A16", ["Linear"]).weights, torch.randn(24, 64) / 50
    global_scale = generate_gparam(w.min(), w.max())
    codes, scales, _, expected = round_trip(w, args, global_scale)
    theirs = pack_fp4_to_uint8(codes)[None], scales.to(torch.float8_e4m3fn)[None], 1 / global_scale
    # They divide by the global scale, and first, which may differ in the last bits of float32.
    torch.testing.assert_close(QuantizedWeights.from_nvfp4(*theirs).dequantize()[0].T, expected, rtol=4e-7, atol=0)
    ours = quantize(w.T[None], "nvfp4")
    assert torch.equal(unpack_fp4_from_uint8(ours.values[0], 24, 64, torch.float32), codes)
    assert torch.equal(ours.scales[0].float(), scales.float())


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("bits", "group"), [(8, None), (8, 32), (4, 16)])
def test_integers(bits, group, symmetric):
    strategy = "group" if group else "channel"
    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy=strategy, group_size=group)
    codes, scales, zeros, expected = round_trip(torch.randn(24, 64) + 0.5, args)
    codes, zeros, take = codes.to(torch.int8), zeros.to(torch.int8), QuantizedWeights.from_int8
    if bits == 4:
        codes, zeros, take = pack_to_int32(codes, 4), pack_to_int32(zeros, 4, packed_dim=0), QuantizedWeights.from_int4
    w = take(codes[None], scales[None], zero_points=None if symmetric else zeros[None])
    assert torch.equal(w.dequantize()[0].T, expected)
