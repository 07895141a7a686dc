"""Small quantised checkpoints, with the keys, dtypes and configurations of the real ones."""

import functools
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import small_model

_WIDTHS = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 64}
_LINEAR = r"(experts\.\d+\.\w+|self_attn\.\w*proj\w*|shared_experts\.\w+)\.weight$"


def _write(path, family, convert, quantization_config, **settings):
    """Save a model in bfloat16, with `convert(key, tensor)`, a dict, in the place of each tensor that it knows."""
    widths = {key: width for key, width in _WIDTHS.items() if "moe" not in key or family not in ("gpt_oss", "mixtral")}
    small_model(family, **widths | settings).bfloat16().save_pretrained(path)
    tensors = {}
    for key, tensor in load_file(path / "model.safetensors").items():
        tensors |= convert(key, tensor) or {key: tensor}
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, path / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((path / "config.json").read_text()) | {"quantization_config": quantization_config}
    (path / "config.json").write_text(json.dumps(config))
    return path


def _random_fp4(*shape):
    """Codes, `[..., in / 2]`, and E8M0 scales, `[..., in / 32]`."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    return codes, torch.randint(121, 125, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)


def mxfp4(path):
    def convert(key, w):
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes, scales = _random_fp4(*w.mT.shape)
            return {f"{key}_blocks": codes.unflatten(-1, (-1, 16)), f"{key}_scales": scales}

    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _write(path, "gpt_oss", convert, {"quant_method": "mxfp4", "modules_to_not_convert": kept})


def fp8(path, family="qwen3_moe", fp4=False, block=(16, 32), **settings):
    """By transformers' own quantiser. With `fp4`, as DeepSeek-V4: MXFP4 experts, and every scale a power of two."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    if fp4:
        config, settings = config | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}, settings | {"expert_dtype": "fp4"}
    quantizer = Fp8Quantize(FineGrainedFP8HfQuantizer(FineGrainedFP8Config(**config)))

    def convert(key, w):
        if fp4 and re.search(r"experts\.\d+", key):
            codes, scales = _random_fp4(*w.shape)
            return {key: codes.view(torch.int8), f"{key}_scale_inv": scales.view(torch.float8_e8m0fnu)}
        return re.search(_LINEAR, key) and quantizer.convert({key: [w]})

    return _write(path, family, convert, config, **settings)


def int4(path, family="qwen3_moe", symmetric=True, num_bits=4, group_size=16, ignored=None, **settings):
    """By compressed-tensors. Returns the path of a dense checkpoint too, which that library has decompressed."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    strategy = "group" if group_size else "channel"
    weights = QuantizationArgs(num_bits=num_bits, strategy=strategy, group_size=group_size, symmetric=symmetric)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
        "ignore": ["lm_head", "re:.*gate$", *([f"re:.*{ignored}.*"] if ignored else [])],
    }

    def compress(key, w):
        if re.search(_LINEAR, key) and not (ignored and ignored in key):
            groups = w.unflatten(1, (-1, group_size or w.shape[1]))
            scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), weights)
            return Compressor.compress({"weight": w, "weight_scale": scale, "weight_zero_point": zero_point}, scheme)

    def packed(key, w):
        return {key.removesuffix("weight") + name: part for name, part in (compress(key, w) or {}).items()}

    def dense(key, w):
        if parts := compress(key, w):
            return {
                key: Compressor.decompress(parts | {"weight_scale": parts["weight_scale"].float()}, scheme)["weight"]
            }

    return (
        _write(path / "packed", family, packed, config, **settings),
        _write(path / "dense", family, dense, None, **settings),
    )


def load(path, device="cpu", experts="safe_ragged", dtype=torch.float32, **options):
    options |= {"dtype": dtype, "experts_implementation": experts, "output_loading_info": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(path, device_map=device, **options)
    assert not any(report.values()), report
    for parameter in model.parameters():  # with its own quantizers, transformers 5.17 casts no tensor that it renames
        if parameter.dtype == torch.bfloat16 and experts != "safe_ragged":
            parameter.data = parameter.data.to(dtype)
    return model


def random_gpt_oss(device, **settings):
    """Load random MXFP4 bytes. On the host, the layers share their tensors."""
    config = transformers.GptOssConfig(**settings)
    with torch.device("meta"):
        shapes = {key: tensor.shape for key, tensor in transformers.GptOssForCausalLM(config).state_dict().items()}
    floats = functools.cache(lambda shape: torch.randn(shape[-1]).bfloat16().mul(0.02).expand(shape).contiguous())
    codes = functools.cache(lambda low, high, *shape: torch.randint(low, high, shape, dtype=torch.uint8))
    state = {}
    for key, shape in shapes.items():
        if key.endswith(("gate_up_proj", "down_proj")):
            grid = shape[0], shape[2], shape[1] // 32
            state |= {f"{key}_blocks": codes(0, 256, *grid, 16), f"{key}_scales": codes(118, 122, *grid)}
        else:
            state[key] = floats(shape)
    config.quantization_config = {"quant_method": "mxfp4"}
    options = {"dtype": torch.bfloat16, "device_map": device, "experts_implementation": "safe_ragged"}
    model = transformers.GptOssForCausalLM.from_pretrained(None, config=config, state_dict=state, **options)
    return model, sum(tensor.nbytes for tensor in state.values())
