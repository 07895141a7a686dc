"""The serving benchmark, on small shapes."""

import math
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")

from tests.support import vllm_engine

from . import report, serving, serving_engine

pytestmark = pytest.mark.vllm

SMALL = {"vocab_size": 64, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SMALL |= {"num_hidden_layers": 2, "moe_intermediate_size": 128, "intermediate_size": 128, "num_experts_per_tok": 2}


def small(format):
    config = serving.MODELS[format].config
    return config | SMALL | {name: 8 for name in ("num_experts", "num_local_experts") if name in config}


def test_both_engines_are_timed():
    """Without a GPU, stock vLLM runs only bf16."""
    load = serving.Load(batches=(3,), n_prefill=128, wall_rounds=1, busy_rounds=1)
    rows = list(serving.measure({"bf16": serving.Model("small", small("bf16"), 1)}, load))
    assert [row["Step"] for row in rows] == ["decode, 3", "prefill, 128"]
    assert all(0 < row[column] < math.inf for row in rows for column in ("Speed-up", "In wall time"))
    assert report.table({"rows": serving.with_means(rows), "machine": ""}).count("Geometric mean") == 2


@pytest.mark.parametrize("format", serving.MODELS)
def test_the_weights_are_of_a_real_size(format):
    with vllm_engine.plugins(), serving_engine.engine(small(format), (1,), 128) as llm:
        layer = vllm_engine.experts_of(llm)
        for names in (layer.quant_method.up, layer.quant_method.down):
            matrices = names.matrices_in(layer)
            assert getattr(matrices, "format", "bf16") == format.lower()
            assert 0.012 < (matrices if format == "bf16" else matrices.dequantize(torch.float32)).std() < 0.03


def test_a_ratio_is_of_stock_vllm_over_ours():
    row = serving.figures(busy=[(6, 6, 60), (3, 3, 3)], wall=[(8, 9, 10), (2, 18, 18)])
    assert (row["Speed-up"], row["In wall time"], row["Fastest rounds"]) == (2, 0.5, 4)


def test_overlapping_kernels_count_once():
    assert serving_engine.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


def test_formats_share_the_gpu_as_far_as_they_fit():
    assert serving.waves(serving.MODELS, 79) == [["bf16"], ["FP8", "NVFP4"], ["MXFP4", "int4"]]


def test_two_runs_make_one_table_and_a_format_that_fails_gives_a_status(tmp_path, monkeypatch, capsys):
    def measure(models, load):
        ratios = {"bf16": 2.0, "int4": 8.0}
        return [{"Format": it, "Step": "decode, 1", "Speed-up": ratios[it]} for it in models if it in ratios]

    monkeypatch.setattr(serving, "measure", measure)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=79 << 30))
    for formats, status in ((["bf16"], 0), (["int4", "FP8"], 1)):
        monkeypatch.setattr("sys.argv", ["", *formats, "--json", str(tmp_path / "rows.json")])
        assert serving.main() == status
    assert "| Geometric mean | decode, 1 | 4.00 |" in capsys.readouterr().out
