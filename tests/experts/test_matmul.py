"""`ragged_matmul`."""

import pytest
import torch

from safe_ragged import make_ragged_tensor_metadata, ragged_matmul, remap_ragged_tensor_metadata
from tests.support.accuracy import assert_as_accurate_as_pytorch, outputs_and_gradients

SIZES = [3, 0, 70, 17]


def loop(x, w, bias, spans, gather=None):
    """`spans` has the first row and the row count of each matrix."""
    if gather is not None:
        x = torch.cat([x, x.new_zeros(1, x.shape[1])])[torch.where((gather >= 0) & (gather < len(x)), gather, -1)]
    out = x.new_zeros(len(x), w.shape[2])
    for i, (start, size) in enumerate(spans):
        out[start : start + size] = torch.nn.functional.linear(x[start : start + size], w[i].T, bias[i])
    return out


def operands(device, dtype, n_rows, n_in, n_out, n_matrices=4, transposed=False):
    shapes = (n_rows, n_in), (n_matrices, n_in, n_out), (n_matrices, n_out)
    x, w, bias = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    return x, w.mT.contiguous().mT if transposed else w, bias


SPANS = [(0, 3), (3, 0), (3, 70), (73, 17)]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "n_in", "n_out", "transposed", "gathered"),
    [
        (torch.bfloat16, 128, 64, False, False),
        (torch.bfloat16, 72, 136, True, True),
        (torch.float16, 37, 91, False, True),
        (torch.float32, 100, 33, True, False),
    ],
)
def test_output_and_gradients(target, dtype, n_in, n_out, transposed, gathered):
    metadata = make_ragged_tensor_metadata(target.tensor(SIZES), 100)
    gather = torch.randint(-1, 32, (100,), device=target.device) if gathered else None
    assert_as_accurate_as_pytorch(
        lambda x, w, bias: ragged_matmul(x, w, metadata, bias=bias, gather_indx=gather),
        lambda x, w, bias: loop(x, w, bias, SPANS, gather),
        operands(target.device, dtype, 30 if gathered else 100, n_in, n_out, transposed=transposed),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_float32_follows_the_tf32_setting(precision):
    metadata = make_ragged_tensor_metadata(torch.tensor([300, 212], device="cuda"), 512)
    inputs = operands("cuda", torch.float32, 512, 512, 256, 2)
    before = ragged_matmul(*inputs[:2], metadata)
    torch.set_float32_matmul_precision(precision)
    try:
        assert torch.equal(before, ragged_matmul(*inputs[:2], metadata)) == (precision == "highest")
        assert_as_accurate_as_pytorch(
            lambda x, w, bias: ragged_matmul(x, w, metadata, bias=bias),
            lambda x, w, bias: loop(x, w, bias, [(0, 300), (300, 212)]),
            inputs,
        )
    finally:
        torch.set_float32_matmul_precision("highest")


def small_integers(inputs):
    """Operands whose products are exact in every dtype."""
    return [tensor.mul(0.7).round_() for tensor in inputs]


@pytest.mark.sanitize
@pytest.mark.parametrize("n_matrices", [2, 4])
def test_remapped_metadata_and_zeros_between_its_slices(target, n_matrices):
    metadata = make_ragged_tensor_metadata(target.tensor(SIZES), 100)
    metadata = remap_ragged_tensor_metadata(metadata, target.tensor([1, -1, -1, 0]))
    inputs = small_integers(operands(target.device, torch.float32, 100, 20, 24, n_matrices))
    inputs[0][3:73] = torch.nan
    grad = torch.ones(100, 24, device=target.device)
    got = outputs_and_gradients(lambda x, w, bias: ragged_matmul(x, w, metadata, bias=bias), inputs, grad)
    expected = outputs_and_gradients(lambda *args: loop(*args, [(73, 17), (0, 3)]), inputs, grad)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.sanitize
def test_any_strides_and_metadata_for_more_rows(target):
    metadata = make_ragged_tensor_metadata(target.tensor(SIZES), 1000)
    x, w, bias = small_integers(operands(target.device, torch.float16, 120, 40, 48))
    inputs = x[::2, ::2], w.permute(1, 2, 0).contiguous().permute(2, 0, 1)[:, ::2, ::3], bias[:1, ::3].expand(4, 16)
    grad = torch.ones(1, 1, device=target.device).expand(60, 16)
    got = outputs_and_gradients(lambda x, w, bias: ragged_matmul(x, w, metadata, bias=bias), inputs, grad)
    torch.testing.assert_close(got, outputs_and_gradients(lambda *a: loop(*a, SPANS), inputs, grad), rtol=0, atol=0)


@pytest.mark.parametrize(("n_rows", "n_in", "n_out"), [(0, 16, 16), (100, 0, 8), (100, 8, 0), (100, 1, 1)])
def test_empty_and_single_dimensions(target, n_rows, n_in, n_out):
    metadata = make_ragged_tensor_metadata(target.tensor(SIZES), n_rows)
    inputs = small_integers(operands(target.device, torch.float32, n_rows, n_in, n_out))
    grad = torch.ones(n_rows, n_out, device=target.device)
    got = outputs_and_gradients(lambda x, w, bias: ragged_matmul(x, w, metadata, bias=bias), inputs, grad)
    torch.testing.assert_close(got, outputs_and_gradients(lambda *a: loop(*a, SPANS), inputs, grad), rtol=0, atol=0)


def test_errors_name_the_argument():
    metadata = make_ragged_tensor_metadata(torch.tensor(SIZES), 100)
    x, w, bias = operands("cpu", torch.float32, 100, 8, 6)
    for changes, error, message in (
        ({"x": x[0]}, ValueError, r"x: expected shape \[rows, in\]"),
        ({"x": x.int()}, TypeError, "x: expected"),
        ({"w": w.half()}, TypeError, "w: expected torch.float32, got torch.float16"),
        ({"w": w[:, :7]}, ValueError, "w: expected size 8 in dimension 1"),
        ({"w": w[:3]}, ValueError, "w: expected a matrix for every slice"),
        ({"w": w.repeat(2, 1, 1)}, ValueError, "w: expected at most 4"),
        ({"w": w.to("meta")}, ValueError, "w: expected a tensor on cpu, as x is, got one on meta"),
        ({"bias": bias[:, :5]}, ValueError, "bias: expected size 6"),
        ({"gather_indx": x[:, 0]}, TypeError, "gather_indx"),
        ({"metadata": SIZES}, TypeError, "metadata"),
    ):
        with pytest.raises(error, match=message):
            ragged_matmul(**{"x": x, "w": w, "metadata": metadata, **changes})
