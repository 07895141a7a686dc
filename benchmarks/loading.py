"""The time and the peak memory of `from_pretrained` for Qwen3-30B-A3B's shape, in each format and in bfloat16.

    python -m benchmarks.loading FOLDER [--layers 8] [--formats nvfp4 awq] [--device cuda]

It writes random checkpoints into FOLDER, one at a time, and deletes them. The files are in the page cache when read.
"""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from safe_ragged.transformers import QuantizeExperts, register
from tests.support import published

from . import report

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FORMATS = {
    "nvfp4": published.nvfp4(),
    "fp8": published.fp8((128, 128), config=FP8, scale="weight_scale_inv"),
    "int4": published.packed_int(size=128),
    "int8": published.packed_int(8, 128),
    "gptq": published.gptq(size=128),
    "awq": published.awq(size=128),
}


def qwen3_30b(n_layers):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    return transformers.Qwen3MoeConfig(**sizes, **heads, num_hidden_layers=n_layers, dtype=torch.bfloat16)


def dense_tensors(config):
    """Random, under the keys of the published files. Those of one shape share their memory."""
    draw = functools.cache(lambda *shape: torch.empty(shape, dtype=torch.bfloat16).normal_(len(shape) == 1, 0.02))
    with torch.device("meta"):
        state = transformers.Qwen3MoeForCausalLM(config).state_dict()
    tensors = {key: draw(*tensor.shape) for key, tensor in state.items() if ".experts." not in key}
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    for layer in range(config.num_hidden_layers):
        for expert in range(config.num_experts):
            for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
                tensors[f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"] = draw(*shape)
    return tensors


def write(folder, config, format=None):
    """One file for each layer. Return the bytes of all."""
    encode, shards = functools.cache(lambda shape: format.encode(shape)[0]), {}
    for key, w in dense_tensors(config).items():
        parts = encode(tuple(w.shape)) if format and key.endswith("_proj.weight") else {"weight": w}
        shard = shards.setdefault(f"{key.split('.')[2] if '.layers.' in key else 'rest'}.safetensors", {})
        shard |= {f"{key.removesuffix('weight')}{ending}": tensor for ending, tensor in parts.items()}
    for name, shard in shards.items():
        save_file({key: t.clone(memory_format=torch.contiguous_format) for key, t in shard.items()}, folder / name)
    index = {"metadata": {}, "weight_map": {key: name for name, shard in shards.items() for key in shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    if format:
        groups = {
            "quant_method": "compressed-tensors",
            "config_groups": {"0": {"targets": ["Linear"], **format.config}},
        }
        fields = groups if "weights" in format.config else format.config
        published.edit_config(folder, lambda whole: whole.update(quantization_config=fields))
    os.sync()
    return sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())


def _resident_gib(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 2**20


def _load(folder, device, options):
    """In a process of its own, whose peak is then that of the load."""
    register()
    transformers.logging.disable_progress_bar()
    torch.zeros(1, device=device)
    before, start = _resident_gib("VmRSS"), time.perf_counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device, **options)
    if device == "cpu":
        for parameter in model.parameters():  # transformers only maps the tensors that it need not convert
            parameter.flatten()[:: 4096 // parameter.element_size()].clone()
        return time.perf_counter() - start, _resident_gib("VmHWM") - before
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30


def measure(folder, device, rounds, **options):
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        seconds, peaks = zip(*(pool.apply(_load, (folder, device, options)) for _ in range(rounds)), strict=True)
    return {"Seconds": statistics.median(seconds), "Peak, GiB": max(peaks)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=8, help="8 make 10 GiB in bfloat16, and the model has 48")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--on-load", nargs="*", default=[], metavar="FORMAT", help="formats for QuantizeExperts")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    run, rows = functools.partial(measure, device=arguments.device, rounds=arguments.rounds), []
    for name in ("bfloat16, plain transformers", *arguments.formats):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            format = FORMATS.get(name)
            with multiprocessing.get_context("fork").Pool(1) as pool:  # so that no load finds memory to reuse
                size = {"Files, GiB": pool.apply(_write, (Path(folder), arguments.layers, name)) / 2**30}
            loads = {name: {"experts_implementation": "safe_ragged" if format else "grouped_mm"}}
            for each in () if format else arguments.on_load:
                loads[f'bfloat16, `QuantizeExperts("{each}")`'] = {"quantization_config": QuantizeExperts(each)}
            for label, options in loads.items():
                rows.append({"Checkpoint": label, **size, **run(folder, **options)})
                report.print_row(rows[-1])
    print(report.table({"rows": rows, "machine": f"{arguments.device}, transformers {transformers.__version__}"}))


def _write(folder, n_layers, name):
    return write(folder, qwen3_30b(n_layers), FORMATS.get(name))


if __name__ == "__main__":
    main()
