"""DeepSeek-V4 in its publisher's layout: FP4 experts typed int8, FP8 elsewhere, and powers of two named `scale`."""

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")

from safe_ragged.fuzz.check import rounded_rows
from safe_ragged.transformers import register
from tests.support import published as p
from tests.support.checkpoints import load
from tests.support.models import OperatorLog, assert_same, token_ids

register()

CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}


def encode_fp4(shape):
    tensors, weights = p.mxfp4(typed=True).encode(shape)
    return {"weight": tensors["weight_packed"].view(torch.int8), "scale": tensors["weight_scale"]}, weights


def encode_fp8(shape):
    values = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = torch.full((shape[0] // 32, shape[1] // 32), 1 / 8).to(torch.float8_e8m0fnu)
    return {"weight": values, "scale": scales}, values.float() / 8


@torch.no_grad()
def test_the_experts_stay_packed_and_take_the_fused_gate(tmp_path):
    formats = {r"\.experts\.\d": p.Format(encode_fp4, CONFIG), r"\.w(\d|kv|[qo]_.)$": p.Format(encode_fp8, CONFIG)}
    dense, ids = p.write(tmp_path, formats, "deepseek_v4", swiglu_limit=0.25), token_ids()
    p.edit_config(tmp_path, lambda config: config.update(expert_dtype="fp4"))
    model = load(tmp_path)
    with OperatorLog() as log:
        logits = model(ids).logits
    (call,) = log.calls["experts"]
    assert (*call[8:11], call[-1]) == ("clamped_swiglu_halves", 1.0, 0.25, 0.0)
    assert call[14] == call[17] == "mxfp4 1x32 e4m3 128 e8m0"
    assert (logits - dense(ids).logits).norm() < 0.1 * logits.norm()

    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, dense))
    own_gate, (x, weights), expert_ids = theirs._apply_gate, call[:2], call[6]
    theirs._apply_gate = lambda pre: rounded_rows(own_gate(pre), 128, True).float()
    expected = theirs(rounded_rows(x, 128, True).float(), expert_ids, weights)
    assert_same({"out": ours(x, expert_ids, weights)}, {"out": expected})

    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved")(ids).logits, logits)
