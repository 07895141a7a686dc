"""The PyTorch path's product of a few rows on the CPU, which unpacks a run of outputs at a time."""

import dataclasses

import pytest
import torch

from safe_ragged import make_ragged_tensor_metadata, ragged_matmul
from safe_ragged.reference import few_rows
from tests.support.packed import SCHEMES, by_definition, packed, random_bytes


def rows_through(rows, w):
    return ragged_matmul(rows, w, make_ragged_tensor_metadata(torch.tensor([0, len(rows)]), len(rows)))


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_strided", [False, True])
def test_every_weight_is_exact(monkeypatch, name, dtype, is_strided):
    monkeypatch.setattr(few_rows, "_WEIGHTS_IN_A_RUN", 96 * 32)  # runs that end inside blocks of outputs
    w = packed(torch.randn(2, 96, 100), name)
    values = w.values if name == "fp8" else random_bytes(*w.values.shape, dtype=w.values.dtype)
    w = dataclasses.replace(w, values=values.mT.contiguous().mT if is_strided else values)
    got = torch.cat([rows_through(rows, w) for rows in torch.eye(96, dtype=dtype).split(8)])
    block = tuple(map(int, w.scheme.split()[1].split("x")))
    assert torch.equal(got, by_definition(w, block)[1].float().to(dtype))


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize(("name", "field"), [("fp8", "values"), ("nvfp4", "scales")])
def test_a_nan_in_e4m3_reaches_its_output_alone(name, field, code):
    w = packed(torch.randn(2, 96, 100), name)
    getattr(w, field).view(torch.uint8)[1, 7, 3] = code
    assert rows_through(torch.randn(1, 96), w)[0].isnan().nonzero().tolist() == [[7]]
