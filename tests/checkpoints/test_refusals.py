"""A file that cannot give the right logits gives an error that names the tensor or the field."""

import re

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

from safe_ragged.cli import main  # noqa: E402
from safe_ragged.transformers import register  # noqa: E402
from tests.support import checkpoints  # noqa: E402
from tests.support import published as p  # noqa: E402
from tests.support.models import small_model  # noqa: E402

register()

EXPERTS, Q = "model.layers.0.mlp.experts", "model.layers.0.self_attn.q_proj"
DOWN = f"{EXPERTS}.1.down_proj"
FP8 = p.fp8((16, 32), config={"quant_method": "fp8", "weight_block_size": [16, 32]}, scale="weight_scale_inv")
INT4, ZEROS = p.packed_int(), p.packed_int(symmetric=False)


def load(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, experts_implementation="safe_ragged", **options)


def without(pattern):
    def edit(tensors):
        for key in [key for key in tensors if re.search(pattern, key)]:
            del tensors[key]

    return edit


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors.get(key))})


def copied(source, target):
    return lambda tensors: tensors.update({k.replace(source, target): t for k, t in tensors.items() if source in k})


# The format, what happens to the file, and how the error starts.
TENSORS = {
    "no values": (FP8, without(r"1\.down_proj\.weight$"), f"{DOWN}.weight: expected its values"),
    "no values at all": (FP8, without(r"experts.*weight$"), f"{EXPERTS}.0.down_proj.weight: expected its values"),
    "no scales": (FP8, without("q_proj.weight_scale"), f"{Q}.weight_scale_inv: expected the scales"),
    "no zero points": (ZEROS, without("q_proj.weight_zero"), f"{Q}.weight_zero_point: expected the zero points"),
    "no qzeros": (p.awq(), without(r"1\.down_proj.qzeros"), f"{DOWN}.qzeros: expected the zero points"),
    "no global scale": (p.nvfp4(), without(r"1\.down_proj.weight_global"), f"{DOWN}.weight_global_scale or"),
    "no static scale": (p.fp8((0, 0), "static"), without("q_proj.input"), f"{Q}.input_scale: expected"),
    "no linear layer": (INT4, without("q_proj"), f"{Q}.weight: expected in the checkpoint"),
    "no router": (INT4, without(r"mlp\.gate"), "model.layers.0.mlp.gate.weight: expected in the checkpoint"),
    "no expert": (INT4, without(r"experts\.2"), f"{EXPERTS}.2.down_proj.weight: expected once"),
    "no linear half": (INT4, without("up_proj"), f"{EXPERTS}.0.up_proj.weight: expected once"),
    "no experts": (INT4, without("experts"), f"{EXPERTS}.down_proj and 1 more"),
    "an expert too many": (INT4, copied("experts.2", "experts.3"), f"{EXPERTS}.3.down_proj: expected only"),
    "an unknown matrix": (INT4, copied("q_proj", "z_proj"), "model.layers.0.self_attn.z_proj.weight_packed and"),
    "an unknown tensor": (INT4, changed(f"{Q}.pre_quant_scale", lambda _: torch.ones(64)), f"{Q}.pre_quant_scale:"),
    "a rotation's matrix": (INT4, changed(f"{Q}.R4.weight", lambda _: torch.eye(8)), f"{Q}.R4.weight: expected a use"),
    "two sets of values": (INT4, changed(f"{Q}.weight", lambda _: torch.ones(64, 64)), f"{Q}.weight"),
    "e5m2": (FP8, changed(f"{DOWN}.weight", lambda t: t.to(torch.float8_e5m2)), f"{DOWN}.weight: expected the values"),
    "cast values": (FP8, changed(f"{Q}.weight", lambda t: t.bfloat16()), f"{Q}.weight: expected the values"),
    "scales of another block": (FP8, changed(f"{Q}.weight_scale_inv", lambda t: t[:2]), f"{Q}.weight_scale_inv:"),
    "float MX scales": (p.mxfp4(), changed(f"{Q}.weight_scale", lambda t: t.float()), f"{Q}.weight_scale: expected"),
    "a global scale of 0": (
        p.nvfp4(),
        changed(f"{DOWN}.weight_global_scale", lambda t: t * 0),
        f"{DOWN}.weight_global",
    ),
    "another shape": (INT4, changed(f"{Q}.weight_shape", lambda t: t - 1), f"{Q}.weight_shape: expected the shape"),
    "permuted": (p.gptq(), changed(f"{DOWN}.g_idx", lambda t: t.flip(0)), f"{DOWN}.g_idx: expected groups that ascend"),
    "permuted, unsaid": (INT4, changed(f"{Q}.weight_g_idx", lambda _: torch.arange(64) % 4), f"{Q}.weight_g_idx:"),
    "the other GPTQ": (
        p.gptq(symmetric=True),
        changed(f"{Q}.qzeros", lambda t: t + 1),
        f"{Q}.qzeros: expected the mid",
    ),
    "a bias without a place": (p.gptq(), changed(f"{DOWN}.bias", lambda t: t + 1), f"{DOWN}.bias: expected none"),
    "five bits": (p.int_in_bytes(4, 16), changed(f"{Q}.weight", lambda t: t * 2), f"{Q}.weight: expected values from"),
    "one dense expert": ({r"experts\.1\.": None, p.LINEAR: INT4}, without("^$"), f"{DOWN}.weight: expected int4"),
}
# No header shows these.
IN_THE_VALUES = {"a global scale of 0", "another shape", "permuted", "the other GPTQ", "a bias without a place"}
IN_THE_VALUES |= {"permuted, unsaid", "five bits"}


@pytest.mark.parametrize("case", TENSORS)
def test_a_fault_in_the_tensors(case, tmp_path, capsys):
    formats, edit, message = TENSORS[case]
    p.write(tmp_path, formats)
    p.edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=f"^{re.escape(message)}"):
        load(tmp_path)
    assert main(["inspect", str(tmp_path)]) == (case not in IN_THE_VALUES)
    assert (message in capsys.readouterr().out) == (case not in IN_THE_VALUES)


def with_weights(**fields):
    group = INT4.config | {"targets": ["Linear"], "weights": INT4.config["weights"] | fields}
    return {"config_groups": {"group_0": group}}


ROTATION = {"config_groups": {"R4": {"apply": [{"targets": ["re:.*down_proj"], "location": "input"}]}}}
FIELDS = [
    ({"transform_config": ROTATION}, "transform_config.config_groups.R4"),
    ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
    ({"moe_sparsity_config": {"layers": [0]}}, "moe_sparsity_config"),
    (with_weights(actorder="group"), "config_groups.group_0.weights.actorder"),
    (with_weights(num_bits=3), "config_groups.group_0.weights.num_bits"),
    (with_weights(codebook="nf4"), "config_groups.group_0.weights.codebook"),
    (with_weights(group_size=0), "config_groups.group_0.weights.group_size"),
    ({"quant_method": "unheard_of"}, "quant_method"),
    ({"quant_method": "gptq", "desc_act": True}, "desc_act"),
    ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format"),
    ({"quant_method": "awq", "version": "gemv"}, "version"),
    ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo"),
    ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
]


def test_a_field_that_is_not_served(tmp_path):
    p.write(tmp_path, INT4)
    for fields, name in FIELDS:
        for asked in (None, transformers.FineGrainedFP8Config(dequantize=True)):
            config = transformers.AutoConfig.from_pretrained(tmp_path)
            config.quantization_config |= fields
            with pytest.raises(ValueError, match=f"^quantization_config.{name}: expected"):
                load(tmp_path, config=config, quantization_config=asked)


def test_an_mxfp4_file_without_a_bias(tmp_path):
    p.edit_tensors(checkpoints.mxfp4(tmp_path), without("down_proj_bias"))
    for options in ({}, {"quantization_config": transformers.Mxfp4Config(dequantize=True)}):
        with pytest.raises(ValueError, match=f"^{EXPERTS}.down_proj_bias: expected in the checkpoint"):
            load(tmp_path, **options)


def test_a_quantised_file_whose_config_does_not_say_so(tmp_path):
    p.write(tmp_path, {"q_proj": FP8})
    with pytest.raises(ValueError, match="The quantization_config is None"):
        load(tmp_path, quantization_config=None)
    p.edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match=f"^{Q}.weight: expected torch.float32, or a quantization_config"):
        load(tmp_path)
    p.edit_tensors(tmp_path, changed(f"{Q}.weight", lambda t: t.float()))
    with pytest.raises(ValueError, match=f"^{Q}.weight_scale_inv: expected a use"):
        load(tmp_path)


def test_a_dense_file_must_have_its_experts_but_not_a_new_head(tmp_path):
    small_model("qwen3_moe", num_hidden_layers=2).save_pretrained(tmp_path)
    options = {"experts_implementation": "safe_ragged", "output_loading_info": True}
    report = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_hidden_layers=1, **options)[
        1
    ]
    assert set(report["missing_keys"]) == {"score.weight"}
    for gone, message in (
        (r"0\.mlp\.experts\.1\.down", "down_proj: expected shape"),
        (r"layers\.0.*down_proj", "down_proj: expected in the checkpoint"),
        (r"layers\.0.*experts\.2\.up", "gate_up_proj: expected tensors that can be joined"),
    ):
        p.edit_tensors(tmp_path, without(gone))
        with pytest.raises(ValueError, match=f"^{EXPERTS}.{message}"):
            load(tmp_path, ignore_mismatched_sizes=True)
        assert main(["inspect", str(tmp_path)]) == 1
    p.edit_tensors(tmp_path, without(r"layers\.0.*experts"))
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")


@pytest.mark.parametrize("edit", [without(r"experts\.2"), without("q_proj"), copied("q_proj", "z_proj")])
def test_a_load_that_is_left_to_transformers_is_audited(edit, tmp_path, monkeypatch):
    """FP8 stands in for the methods that we do not read, which need a GPU or their makers' libraries."""
    monkeypatch.setattr("safe_ragged.transformers.loading.is_readable", lambda fields: False)
    p.write(tmp_path, FP8)
    asked = transformers.FineGrainedFP8Config(dequantize=True)
    load(tmp_path, quantization_config=asked)
    p.edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=r"^model\.layers\.0\.(mlp\.experts|self_attn\.[qz]_proj)\..*: expected"):
        load(tmp_path, quantization_config=asked)
