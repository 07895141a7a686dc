"""Small checkpoints in each published layout, each beside the dense one that it stands for. None of our code helps."""

import json
import re
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from tests.support.models import small_model

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LINEAR = r"(experts\.\d+\.\w+|self_attn\.\w*proj\w*|shared_experts\.\w+)$"
ROWS = {
    "token": {"type": "float", "num_bits": 8, "dynamic": True, "strategy": "token"},
    "group": {"type": "float", "num_bits": 8, "dynamic": True, "strategy": "group", "group_size": 32},
    "static": {"type": "float", "num_bits": 8, "dynamic": False, "strategy": "tensor"},
    "int8": {"type": "int", "num_bits": 8, "dynamic": True, "strategy": "token"},
}


class Format(NamedTuple):
    encode: object
    """From `(out, in)` to random tensors by their endings, and the weights that they stand for."""
    config: dict
    """The whole `quantization_config`, or a group of compressed-tensors'."""


def words(codes, bits):
    """Pack along the last dimension, low bits first."""
    codes = pad(codes, (0, -codes.shape[-1] % (32 // bits))).unflatten(-1, (-1, 32 // bits))
    return (codes.long() << torch.arange(0, 32, bits)).sum(-1).int()


def grid(shape, block, size, dtype=torch.float32):
    """A random scale for each block, and one for each weight."""
    block = [b or n for b, n in zip(block, shape, strict=True)]
    scales = (size * (0.5 + torch.rand([-(-n // b) for b, n in zip(block, shape, strict=True)]))).to(dtype)
    return scales, spread(scales.float(), block, shape)


def spread(numbers, block, shape):
    return numbers.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def group(kind, bits, block, rows=None, **fields):
    by = {(0, 0): {"strategy": "tensor"}, (1, 0): {"strategy": "channel"}}.get(block)
    by = by or {"strategy": "group", "group_size": block[1]} if block[0] <= 1 else {"strategy": "block"}
    weights = {"type": kind, "num_bits": bits, **by, "block_structure": block if block[0] > 1 else None, **fields}
    return {"weights": weights, "input_activations": ROWS.get(rows)}


def _integers(shape, bits, size, symmetric, dtype):
    size, middle = size or shape[1], 1 << bits - 1
    codes, (scales, each) = torch.randint(2 * middle, shape), grid(shape, (1, size), 0.2 / middle, dtype)
    zeros = torch.full(scales.shape, middle) if symmetric else torch.randint(2 * middle, scales.shape)
    return codes, scales, zeros, (codes - spread(zeros, (1, size), shape)) * each


def packed_int(bits=4, size=16, symmetric=True, rows=None):
    def encode(shape):
        codes, scales, zeros, w = _integers(shape, bits, size, symmetric, torch.bfloat16)
        tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
        return tensors | ({} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}), w

    return Format(encode, group("int", bits, (1, size), rows, symmetric=symmetric))


def int_in_bytes(bits=8, size=0, symmetric=True, rows="int8"):
    def encode(shape):
        codes, scales, zeros, w = _integers(shape, bits, size, symmetric, torch.bfloat16)
        values, zeros = ((each - (1 << bits - 1)).to(torch.int8) for each in (codes, zeros))
        return {"weight": values, "weight_scale": scales} | ({} if symmetric else {"weight_zero_point": zeros}), w

    return Format(encode, group("int", bits, (1, size), rows, symmetric=symmetric))


def gptq(bits=4, size=16, symmetric=False, version="gptq", **fields):
    def encode(shape):
        codes, scales, zeros, w = _integers(shape, bits, size, symmetric, torch.float16)
        qzeros = words((zeros.T - int(version == "gptq")) % (1 << bits), bits)
        if "meta" in fields:  # GPTQModel
            qzeros = words(zeros.T, bits) - 0x11111111
        tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
        groups = (torch.arange(shape[1]) // (size or shape[1])).int()
        return tensors | {"g_idx": groups, "bias": torch.zeros(shape[0], dtype=torch.float16)}, w

    config = {"bits": bits, "group_size": size or -1, "sym": symmetric, "checkpoint_format": version}
    return Format(encode, {"quant_method": "gptq", **config, **fields})


def awq(size=16):
    def encode(shape):
        codes, scales, zeros, w = _integers(shape, 4, size, False, torch.float16)
        order = (torch.arange(0, shape[0], 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
        return {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}, w

    return Format(encode, {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"})


def _powers_of_two(shape, low):
    scales = torch.randint(low, low + 3, (shape[0], shape[1] // 32), dtype=torch.uint8)
    return scales, spread(2.0 ** (scales - 127.0), (1, 32), shape)


def fp8(block, rows=None, config=None, scale="weight_scale", input_scale="input_scale"):
    def encode(shape):
        values = (torch.randn(shape) * 30).to(torch.float8_e4m3fn)
        scales, each = _powers_of_two(shape, 118) if block == (1, 32) else grid(shape, block, 0.004)
        tensors = {"weight": values, scale: scales.reshape(()) if block == (0, 0) else scales}
        return tensors | ({input_scale: 0.03 + torch.rand(()) / 50} if rows == "static" else {}), values.float() * each

    return Format(encode, config or group("float", 8, block, rows))


def _fp4(shape):
    codes = torch.randint(16, shape)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8), E2M1[codes]


def mxfp4(typed=False):
    def encode(shape):
        (codes, values), (scales, each) = _fp4(shape), _powers_of_two(shape, 121)
        if typed:
            codes, scales = codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
        return {"weight_packed": codes, "weight_scale": scales}, values * each

    return Format(encode, group("float", 4, (1, 32)))


def nvfp4(modelopt=False):
    def encode(shape):
        (codes, values), (scales, each) = _fp4(shape), grid(shape, (1, 16), 100, torch.float8_e4m3fn)
        last, rows = 1000 + 2000 * torch.rand(1), torch.rand(1)
        if modelopt:
            tensors = {"weight": codes, "weight_scale_2": 1 / last[0], "input_scale": rows[0]}
        else:
            tensors = {"weight_packed": codes, "weight_global_scale": last, "input_global_scale": rows}
        return tensors | {"weight_scale": scales}, values * each / last

    own = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return Format(encode, own if modelopt else group("float", 4, (1, 16), strategy="tensor_group"))


def _by_expert(key, tensor):
    """As llm-compressor takes apart the experts of gpt-oss, Granite and Gemma 4, and renames those of Mixtral."""
    names = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    key = re.sub(r"(?<=\d\.)w[123]", lambda match: names[match[0]], key)
    key = key.replace("input_linear.weight", "experts.gate_up_proj").replace(
        "output_linear.weight", "experts.down_proj"
    )
    if not (match := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", key)):
        return {key: tensor}
    is_oss = ".mlp." in key
    tensor = tensor.mT if is_oss and not match[3] else tensor
    halves = (tensor[:, 0::2], tensor[:, 1::2]) if is_oss else tensor.chunk(2, 1)
    parts = {"down": tensor} if match[2] == "down" else dict(zip(("gate", "up"), halves, strict=True))
    ending = "bias" if match[3] else "weight"
    return {f"{match[1]}.{e}.{name}_proj.{ending}": t for name, part in parts.items() for e, t in enumerate(part)}


def write(path, formats, family="qwen3_moe", renamed=False, **settings):
    """Save a checkpoint, and return the float32 model that it stands for.

    Args:
        formats: A `Format` for all experts and attention, or a dict from a pattern of names to one, or to None for
            dense. The first pattern that matches counts.
        renamed: Give the experts llm-compressor's names.
    """
    formats = formats if isinstance(formats, dict) else {LINEAR: formats}
    widths = {
        "hidden_size": 64,
        "moe_intermediate_size" if family[:4] in ("qwen", "deep", "nemo") else "intermediate_size": 32,
    }
    model = small_model(family, **widths | ({"num_experts": 3} if family == "qwen3_moe" else {}) | settings)
    model.save_pretrained(path)
    original, tensors = load_file(path / "model.safetensors"), {}
    for whole_key, whole in original.items():
        for key, w in (_by_expert(whole_key, whole) if renamed else {whole_key: whole}).items():
            name = key.removesuffix(".weight")
            format = next((format for pattern, format in formats.items() if re.search(pattern, name)), None)
            if format is None or name == key:
                tensors[key] = w
                continue
            encoded, weights = format.encode(tuple(w.shape))
            tensors = {f"{name}.{ending}": tensor for ending, tensor in encoded.items()} | tensors
            w.copy_(weights)
    save(path, original)
    dense = type(model).from_pretrained(path, experts_implementation="eager")
    for parameter in dense.parameters():  # they may map the file
        parameter.data = parameter.data.clone()
    save(path, tensors)
    used = {pattern: format.config for pattern, format in formats.items() if format}
    config = next(iter(used.values()))
    if "weights" in config:
        targets = [*(f"re:.*{pattern}" for pattern in list(used)[:-1]), "Linear"]
        groups = {
            f"group_{i}": {"targets": [t], **c} for i, (t, c) in enumerate(zip(targets, used.values(), strict=True))
        }
        config = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "config_groups": groups}
    edit_config(path, lambda whole: whole.update(quantization_config=config))
    return dense


def save(path, tensors):
    (path / "model.safetensors").unlink()
    tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})


def edit_tensors(path, edit):
    tensors = load_file(path / "model.safetensors")
    edit(tensors)
    save(path, tensors)


def edit_config(path, edit):
    config = json.loads((path / "config.json").read_text())
    edit(config)
    (path / "config.json").write_text(json.dumps(config))


def assert_same_files(got, expected):
    """Their tensors have the same keys, dtypes, shapes and bits, and their `quantization_config` the same fields."""
    saved, original = (load_file(path / "model.safetensors") for path in (got, expected))
    assert saved.keys() == original.keys()
    for key, tensor in original.items():
        if key.endswith(".mlp.gate.weight"):  # transformers keeps DeepSeek's router in float32
            saved[key] = saved[key].to(tensor.dtype)
        assert (saved[key].dtype, saved[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(saved[key].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), key
    configs = [json.loads((path / "config.json").read_text())["quantization_config"] for path in (got, expected)]
    assert configs[0] == configs[1]
