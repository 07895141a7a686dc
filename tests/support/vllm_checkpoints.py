"""Small checkpoints that vLLM loads, with only their experts quantised, each beside the model that it stands for."""

from functools import partial

import torch
from safetensors.torch import load_file

from tests.support import published as p
from tests.support.models import small_model
from tests.support.vllm_engine import EXACT, FP8_ROWS

# Widths that vLLM's kernels take on a GPU too, since it chooses one before we take its place.
SHAPES = {"hidden_size": 256, "head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = r"experts\.\d+\.\w+$"


def _temper(model):
    """At this width, the small models' weights would make attention pick single tokens, and magnify every rounding."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(0.15 if name.endswith("up_proj") else 0.3 if "attn" in name and "norm" not in name else 1)
    return model


def _inner(family, inner):
    if family == "qwen3_moe":
        return {"moe_intermediate_size": inner, "num_experts": 4}
    return {"moe_intermediate_size" if family == "nemotron_h" else "intermediate_size": inner}


def dense(path, family="qwen3_moe", inner=256, **settings):
    model = _temper(small_model(family, **SHAPES | _inner(family, inner) | settings)).eval()
    model.save_pretrained(path)
    return model


def packed(path, formats, family="qwen3_moe", inner=256, layout=None, **settings):
    """`layout` is compressed-tensors' `format`, by which vLLM chooses."""
    formats = formats if isinstance(formats, dict) else {EXPERTS: formats}
    model = p.write(path, formats, family, **SHAPES | _inner(family, inner) | settings)
    tensors = load_file(path / "model.safetensors")
    is_dense = {key: w.dim() == 2 and w.dtype == torch.float32 for key, w in tensors.items()}
    kept = [key.removesuffix(".weight") for key in tensors if key.endswith(".weight") and is_dense[key]]

    def complete(config):
        own = config["quantization_config"]
        names = {"fp8": "ignored_layers", "modelopt": "ignore", "compressed-tensors": "ignore"}
        own = own | {names[own["quant_method"]]: kept} if own["quant_method"] in names else own
        config["quantization_config"] = own | ({"format": layout} if layout else {})

    p.edit_config(path, complete)
    return model


def gpt_oss_mxfp4(path, inner=256):
    model, encoded = dense(path, "gpt_oss", inner), {}
    for key, w in model.named_parameters():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors, weights = p.mxfp4().encode((w.shape[0] * w.shape[2], w.shape[1]))
            w.data.copy_(weights.view(w.mT.shape).mT)
            encoded[f"{key}_blocks"] = tensors["weight_packed"].view(*w.mT.shape[:2], -1, 16)
            encoded[f"{key}_scales"] = tensors["weight_scale"].view(*w.mT.shape[:2], -1)
    tensors = {key: w for key, w in load_file(path / "model.safetensors").items() if f"{key}_blocks" not in encoded}
    p.save(path, tensors | encoded)
    p.edit_config(path, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    return model


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCKS = p.fp8((128, 128), config=FP8 | {"weight_block_size": [128, 128]}, scale="weight_scale_inv")
BY_GROUP = {"type": "float", "num_bits": 8, "dynamic": True, "strategy": "group", "group_size": 128}
BY_TENSOR = {"type": "float", "num_bits": 8, "dynamic": True, "strategy": "tensor"}
FP4_ROWS = BY_GROUP | {"num_bits": 4, "group_size": 32}
MXFP8 = p.fp8((1, 32), config=p.group("float", 8, (1, 32), "group", scale_dtype="torch.uint8"))


def case(format, layout=None, rows=None, **settings):
    config = format.config | {"input_activations": rows} if rows else format.config
    return partial(packed, formats=format._replace(config=config), layout=layout, **settings)


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def gptq(bits, size):
    return p.gptq(bits, size, symmetric=True, desc_act=False)


def awq(size):
    return p.awq(size)._replace(config=p.awq(size).config | {"zero_point": True})


def mxfp4_as_in_deepseek_v4(shape):
    tensors, weights = p.mxfp4().encode(shape)
    return {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]}, weights


CT, INTS, FLOATS, MX = "CompressedTensors", "pack-quantized", "float-quantized", "mxfp4-pack-quantized"
# The checkpoint, the method that vLLM has for it, and the tolerance.
CASES = {
    "nvfp4": (case(p.nvfp4(), "nvfp4-pack-quantized"), f"{CT}W4A4Nvfp4MoEMethod", EXACT),
    "nvfp4 of ModelOpt": (case(p.nvfp4(modelopt=True)), "ModelOptNvFp4FusedMoE", EXACT),
    "nvfp4, no gate": (case(p.nvfp4(modelopt=True), family="nemotron_h"), "ModelOptNvFp4FusedMoE", EXACT),
    "dense": (dense, "UnquantizedFusedMoEMethod", EXACT),
    "dense, gpt-oss": (partial(dense, family="gpt_oss"), "UnquantizedFusedMoEMethod", EXACT),
    "mxfp4, gpt-oss": (partial(gpt_oss_mxfp4, inner=96), "GptOssMxfp4MoEMethod", EXACT),
    "mxfp4 of vLLM": (case(p.Format(mxfp4_as_in_deepseek_v4, {"quant_method": "mxfp4"})), "Mxfp4MoEMethod", EXACT),
    "mxfp4": (case(p.mxfp4(), MX), "PackedMxfp4MoEMethod", EXACT),
    "mxfp4, FP4 rows": (case(p.mxfp4(), MX, FP4_ROWS), f"{CT}W4A4Mxfp4MoEMethod", EXACT),
    "mxfp4, FP8 rows": (case(p.mxfp4(), MX, BY_GROUP), f"{CT}W4A8Mxfp4MoEMethod", FP8_ROWS),
    "fp8 by block": (case(BLOCKS), "Fp8MoEMethod", FP8_ROWS),
    "fp8 by tensor": (case(p.fp8((0, 0), config=FP8)), "Fp8MoEMethod", FP8_ROWS),
    "fp8 by block, compressed": (case(p.fp8((128, 128)), FLOATS, BY_GROUP), f"{CT}W8A8Fp8MoEMethod", FP8_ROWS),
    "fp8 by channel": (case(p.fp8((1, 0), "token"), FLOATS, family="mixtral"), f"{CT}W8A8Fp8MoEMethod", FP8_ROWS),
    "fp8 by tensor, compressed": (case(p.fp8((0, 0)), FLOATS, BY_TENSOR), f"{CT}W8A8Fp8MoEMethod", FP8_ROWS),
    "fp8 of ModelOpt": (case(p.fp8((0, 0), "static", modelopt("FP8"))), "ModelOptFp8MoEMethod", FP8_ROWS),
    "mxfp8": (case(MXFP8, "mxfp8-quantized"), f"{CT}W8A8Mxfp8MoEMethod", EXACT),
    "mxfp8 of ModelOpt": (case(p.fp8((1, 32), config=modelopt("MXFP8"))), "ModelOptMxFp8FusedMoE", EXACT),
    "int4": (case(p.packed_int(4, 32), INTS), f"{CT}WNA16MoEMethod", EXACT),
    "int4 with zero points": (case(p.packed_int(4, 64, False), INTS), f"{CT}WNA16MoEMethod", EXACT),
    "int4, FP8 rows": (case(p.packed_int(4, 128, rows="token"), INTS), f"{CT}W4A8Fp8MoEMethod", FP8_ROWS),
    "int8 with zero points": (case(p.packed_int(8, 32, False), INTS), f"{CT}WNA16MoEMethod", EXACT),
    "int8 by channel": (case(p.int_in_bytes(), "int-quantized"), f"{CT}W8A8Int8MoEMethod", EXACT),
    "gptq": (case(gptq(4, 128)), "AutoGPTQMoEMethod", EXACT),
    "gptq in 8 bits": (case(gptq(8, 0)), "AutoGPTQMoEMethod", EXACT),
    "awq": (case(awq(128)), "AutoAWQMoEMethod", EXACT),
    "gptq, without Marlin": (case(gptq(4, 256)), "MoeWNA16Method", EXACT),
    "gptq in 8 bits, without Marlin": (case(gptq(8, 256)), "MoeWNA16Method", EXACT),
    "awq, without Marlin": (case(awq(256)), "MoeWNA16Method", EXACT),
}
