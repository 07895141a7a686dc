"""`safe-ragged inspect`. `test_refusals.py` holds its verdict against that of a load."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from safe_ragged.checkpoints.summary import Checkpoint, Kind, read_checkpoint, summarize
from safe_ragged.cli import main

PUBLISHED = Path(__file__).parents[1] / "data" / "published"
EXPERTS = "model.layers.0.mlp.experts"


def test_the_kinds_of_a_checkpoint():
    summary = summarize(read_checkpoint(PUBLISHED / "deepseek3-down_dense"))
    name, n_bytes = "model.layers.*.mlp.experts.*", 128 * 256 // 2 + 128 * 2 * 2 + 16
    assert Kind(f"{name}.gate_proj", "int4 1x128", (128, 256), 3, 3 * n_bytes) in summary.kinds
    assert Kind(f"{name}.down_proj", "bfloat16", (256, 128), 3, 3 * 256 * 128 * 2) in summary.kinds


def test_headers_alone_tell_what_the_makers_tools_wrote(tmp_path, capsys):
    """The values are overwritten, so that a look at them would show."""
    for path in filter(Path.is_dir, PUBLISHED.iterdir()):
        shutil.copy(path / "config.json", tmp_path)
        whole = (path / "model.safetensors").read_bytes()
        start = 8 + int.from_bytes(whole[:8], "little")
        (tmp_path / "model.safetensors").write_bytes(whole[:start].ljust(len(whole), b"\xff"))
        assert summarize(read_checkpoint(tmp_path)).refusals == []
        assert main(["inspect", str(tmp_path)]) == 0
        assert "\nIt will load" in (out := capsys.readouterr().out) and "unknown" not in out


def test_faults_that_need_no_model():
    config, headers = read_checkpoint(PUBLISHED / "qwen3-awq")
    dense = {f"{EXPERTS}.1.up_proj.weight": headers["lm_head.weight"]}
    for gone, added, message in (
        ("experts.2.", {}, f"{EXPERTS}.2.down_proj.weight: expected in the checkpoint"),
        ("1.up_proj.qzeros", {}, f"{EXPERTS}.1.up_proj.qzeros: expected the zero points"),
        ("1.up_proj", dense, f"{EXPERTS}.1.up_proj.weight: expected int4 1x64"),
    ):
        own = {key: header for key, header in headers.items() if gone not in key} | added
        assert summarize(Checkpoint(config, own)).refusals[0].startswith(message)


def test_files_that_are_missing_or_cut_short(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "safe_ragged.transformers.dry_run", None)  # as without transformers
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", str(tmp_path)])
    assert "CHECKPOINT: expected a folder with a config.json" in capsys.readouterr().err
    shutil.copy(PUBLISHED / "qwen3-gptq/config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "first.safetensors"}}))
    whole = (PUBLISHED / "qwen3-gptq/model.safetensors").read_bytes()
    for content, status, text in (
        (None, 1, "first.safetensors"),
        (b"version https://git-lfs", 1, "expected a safetensors file"),
        (whole[:-1], 1, f"expected {len(whole)} bytes"),
        (whole, 0, "It will load, if"),
    ):
        if content:
            (tmp_path / "first.safetensors").write_bytes(content)
        assert main(["inspect", str(tmp_path)]) == status and text in capsys.readouterr().out


def test_a_model_on_the_hub_is_not_downloaded(monkeypatch, capsys, tmp_path):
    hub, path = pytest.importorskip("huggingface_hub"), PUBLISHED / "qwen3-modelopt_nvfp4"
    files = {"model.safetensors": hub.parse_local_safetensors_file_metadata(path / "model.safetensors")}
    config = json.loads((path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    small = {"config.json": tmp_path / "config.json", "hf_quant_config.json": path / "hf_quant_config.json"}
    monkeypatch.setattr(hub, "hf_hub_download", lambda name, file: small[file])
    monkeypatch.setattr(hub, "get_safetensors_metadata", lambda name: SimpleNamespace(files_metadata=files))
    assert main(["inspect", "owner/model"]) == 0
    remote = capsys.readouterr().out
    assert main(["inspect", str(path)]) == 0 and capsys.readouterr().out == remote
