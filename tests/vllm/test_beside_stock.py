"""The check for a GPU. Without one, stock vLLM has only a stand-in for dense experts."""

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")

from tests.support.vllm_engine import ON_GPU
from tests.vllm import beside_stock

pytestmark = pytest.mark.vllm


def test_we_are_as_near_as_stock_vllm():
    assert beside_stock.main([] if ON_GPU else ["dense"]) == 0


def test_a_worse_result_fails():
    stock = 0.01 + torch.rand(100) / 100
    assert beside_stock.is_as_near(torch.stack([stock.flip(0), stock]), 0.03)
    for ours in (1.2 * stock, stock.index_fill(0, torch.arange(8), 1), stock.index_fill(0, torch.arange(1), torch.nan)):
        assert not beside_stock.is_as_near(torch.stack([ours, stock]), 0.03)
    assert not beside_stock.is_as_near(torch.stack([stock, stock])[:, :10], 0.03)
    assert not beside_stock.is_as_near(torch.stack([stock, stock]), 0.01)
