"""The portable kernels for packed weights, at the sizes where they differ. tests/weights has the public behaviour."""

from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from safe_ragged import QuantizedWeights, make_ragged_tensor_metadata, ragged_matmul, weights
from safe_ragged.kernels import rounding
from safe_ragged.kernels.gemm import sm90, unpacking
from safe_ragged.kernels.runtime import replay
from safe_ragged.weights.formats import format_for
from tests.support.accuracy import assert_as_accurate_as_pytorch, outputs_and_gradients
from tests.support.layers import ACTIVATIONS, layer_inputs, loop, ours
from tests.support.packed import SCHEMES, around, dequantized, packed, random_bytes
from tests.support.replays import assert_same_bits


@pytest.fixture(autouse=True)
def _portable_and_unplanned(monkeypatch):
    monkeypatch.setattr(sm90, "IS_KNOWN_RELEASE", False)
    monkeypatch.setattr(replay, "_plans", {})
    monkeypatch.setattr(replay, "_runs", {})


@pytest.mark.parametrize(
    ("name", "activation", "dtype", "rows"),
    [
        ("mxfp4", "clamped", torch.bfloat16, 130),
        ("int4", "geglu", torch.float16, 130),
        ("fp8", "swiglu", torch.bfloat16, 100),
        ("int4_zero_points", "swiglu", torch.float16, 100),
        ("mxfp4", "clamped", torch.float16, 30),
    ],
    ids=str,
)
@pytest.mark.cpu  # on a GPU, tests/fuzz has these
def test_the_layer_by_the_rows_in_an_average_slice(kernels, name, activation, dtype, rows):
    """Some slots are dropped, expert 0 is idle, and no width is a multiple of a tile."""
    ids = kernels.tensor([1, 1, -1, 1])[torch.rand(rows // 2, 4).argsort()]
    x, routing_weights, w_up, w_down, b_up, _ = layer_inputs(kernels.device, dtype, rows // 2, 4, 2, 160, 96)
    matrices, (given, plain) = (packed(w_up, name), packed(w_down, name)), ACTIVATIONS[activation]
    layers = around(ours(ids, given), *matrices), dequantized(loop(ids, plain), *matrices)
    assert_as_accurate_as_pytorch(*layers, [x, routing_weights, b_up])
    assert not kernels.log or ("unpack_kernel" in kernels.log.launches) == (rows >= 128)


def any_bytes(name, n_experts, n_in, n_out):
    """Each tensor fills its storage, so that the interpreter sees any access past it."""
    if name == "mxfp4":
        return QuantizedWeights.from_mxfp4(*[random_bytes(n_experts, n_out, n_in // n) for n in (2, 32)])
    if name == "nvfp4":
        scales = random_bytes(n_experts, n_out, n_in // 16, dtype=torch.float8_e4m3fn)
        return QuantizedWeights.from_nvfp4(random_bytes(n_experts, n_out, n_in // 2), scales, torch.randn(n_experts, 3))
    if name == "int8_zero_points":
        values, zero_points = (random_bytes(n_experts, n_out, n, dtype=torch.int8) for n in (n_in, 4))
        return QuantizedWeights.from_int8(values, torch.randn(n_experts, n_out, 4), zero_points=zero_points)
    if name == "fp8":
        values = random_bytes(n_experts, n_in, n_out, dtype=torch.float8_e4m3fn).mT
        return QuantizedWeights.from_fp8(values, random_bytes(n_experts, -(-n_out // 8), -(-n_in // 40)), block=(8, 40))
    values, scales = random_bytes(n_experts, n_out, n_in // 8, dtype=torch.int32), torch.randn(n_experts, n_out, 4)
    zero_points = random_bytes(n_experts, -(-n_out // 8), 4, dtype=torch.int32) if name != "int4" else None
    scales[:, 0, 0] = torch.inf
    return QuantizedWeights.from_int4(values, scales, zero_points=zero_points)


@pytest.mark.sanitize
@pytest.mark.parametrize("n_rows", [96, 256], ids=["in_the_loop", "unpacked"])
@pytest.mark.parametrize("name", SCHEMES)
def test_any_bytes_are_decoded_exactly(kernels, name, n_rows):
    """With identity rows, the products are the last matrix. A weight that is not finite takes its whole sum."""
    w, metadata = any_bytes(name, 2, 96, 21), make_ragged_tensor_metadata(kernels.tensor([0, 96]), n_rows)
    x, grad = (torch.eye(n_rows, width, device=kernels.device).bfloat16() for width in (96, 21))
    out, d_x = outputs_and_gradients(lambda x: ragged_matmul(x, w.to(kernels.device), metadata), [x], grad)
    matrix = w.dequantize(torch.bfloat16)[1]
    for got, expected in ((out[:96].cpu(), matrix), (d_x[:21].cpu(), matrix.T)):
        is_finite = expected.isfinite().all(0)
        assert is_finite.any() and torch.equal(got[:, is_finite], expected[:, is_finite])
        assert not got[:, ~is_finite].isfinite().any()


@pytest.mark.sanitize
@pytest.mark.parametrize("sizes", [[130, 3, 0, 0, 9], [0, 0, 0, 640, 0]], ids=str)
def test_ranges_of_experts_share_one_scratch(kernels, monkeypatch, sizes):
    """It holds two of the five. The operands are small integers, so the products are exact."""
    monkeypatch.setattr(unpacking, "MOST_SCRATCH_BYTES", 2 * 264 * 40 * 2 + 1)
    shapes = (9, 264), (5, 40, 264), (5, 40), (640, 40)
    x, values, bias, grad = (torch.randint(-1, 2, shape, device=kernels.device).half() for shape in shapes)
    w = QuantizedWeights.from_fp8(values.to(torch.float8_e4m3fn), torch.ones(5, 1, 3, device=kernels.device))
    gather = torch.randint(-1, 9, (640,), device=kernels.device)

    def results(w):
        metadata = make_ragged_tensor_metadata(kernels.tensor(sizes), 640)
        run = lambda x, bias: ragged_matmul(x, w, metadata, bias=bias, gather_indx=gather)  # noqa: E731
        return outputs_and_gradients(run, [x, bias], grad)

    with mock.patch.object(unpacking, "empty", wraps=unpacking.empty) as empty:
        torch.testing.assert_close(results(w), results(values.mT), rtol=0, atol=0)
    assert [call.args[1] for call in empty.call_args_list if len(call.args[1]) == 3] == [(2, 40, 264)] * 2


@pytest.mark.parametrize(
    ("shape", "count"),
    [((128, 2880, 5760), 8), ((128, 768, 2048), 64), ((8, 4096, 28672), 1), ((4, 64, 64), 2), ((1, 2**14, 2**14), 1)],
)
def test_the_scratch_is_one_expert_or_within_256_mib_and_never_the_stack(shape, count):
    assert unpacking.experts_at_a_time(weights.Projection(torch.empty(shape, device="meta")), 2) == count


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("scheme", "dtype"), [("fp8 8x48 e4m3 48", torch.float16), ("mxfp4 1x32 e4m3 128 e8m0", torch.bfloat16)]
)
def test_every_value_is_rounded_as_on_the_pytorch_path(kernels, scheme, dtype):
    """A block has values of all sizes up to its own largest. The rows are strided, and their last block is partial."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[: 327 * 200].view(327, 200)
    x = torch.cat([x, (torch.randn(30, 200) * torch.logspace(-6, 3, 40).repeat(5)).to(dtype)]).T.contiguous().T
    got = rounding.round_rows(x.to(kernels.device), format_for(scheme))
    expected = weights.round_rows(x, format_for(scheme)).to(dtype)
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", ["int4 1x32 e4m3 token", "fp8 8x9000 e4m3 9000 e8m0"])
def test_blocks_too_wide_for_registers_and_the_end_of_float16(kernels, scheme):
    x = (torch.randn(4, 20000) * torch.logspace(-3, 3, 20000)).half()
    x[1, 8500], x[2, -1] = -65504, torch.inf
    got = rounding.round_rows(x.to(kernels.device), format_for(scheme))
    expected = weights.round_rows(x, format_for(scheme)).clamp(-65504, 65504).half()
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_layer_is_replayed_for_other_tensors_and_token_counts(kernels, played):
    for n_tokens in (5, 7):
        x, routing_weights, w_up, w_down, *_ = layer_inputs(kernels.device, torch.bfloat16, n_tokens, 2, 2, 32, 32)
        ids = torch.randint(-1, 2, (n_tokens, 2), device=kernels.device)
        layer = around(ours(ids), packed(w_up, "fp8_rounded"), packed(w_down, "int4_zero_points"))
        assert_same_bits(outputs_and_gradients, layer, [x, routing_weights], x)
        assert_same_bits(layer, x, routing_weights)
    assert len(played) == 3


def test_a_plan_serves_only_its_number_of_factors(kernels, played):
    w, x = any_bytes("nvfp4", 2, 96, 21).to(kernels.device), torch.eye(96, device=kernels.device).bfloat16()
    metadata = make_ragged_tensor_metadata(kernels.tensor([0, 96]), 96)
    for n_parts in (3, 1):
        its = QuantizedWeights.from_nvfp4(w.values, w.scales, w.factors[:, :n_parts])
        for _ in range(2):
            got, expected = ragged_matmul(x, its, metadata), its.dequantize(torch.bfloat16)[1]
            is_finite = expected.isfinite().all(0)
            assert torch.equal(got[:, is_finite], expected[:, is_finite])
    assert len(played) == 2


def test_unpacking_is_replayed_for_other_tensors_and_rows(kernels, played):
    for n_rows in (260, 270):
        x, w, bias = (
            torch.randn(shape, device=kernels.device).half() for shape in ((n_rows, 32), (2, 32, 32), (2, 32))
        )
        metadata = make_ragged_tensor_metadata(kernels.tensor([5, n_rows - 7]), n_rows)
        run = partial(ragged_matmul, w=packed(w, "fp8"), metadata=metadata, bias=bias)
        assert_same_bits(outputs_and_gradients, run, [x], x)
    assert len(played) == 3  # with the metadata's
