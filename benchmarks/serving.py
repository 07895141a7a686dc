"""Time whole steps of vLLM with our back end and with its own default, on a GPU. Times are in milliseconds.

    python -m benchmarks.serving [FORMAT...] [--json FILE] [--docs]

The models have real shapes and random weights, and only their experts are quantised. Each engine has its own process.
As many as fit on the GPU start at once, which takes minutes, and they are then timed in turn.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import multiprocessing
import statistics
import traceback
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support import published

from . import report, serving_engine

N_LAYERS = 24
QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "norm_topk_prob": True, "num_hidden_layers": N_LAYERS,
}  # fmt: skip
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "vocab_size": 201_088, "hidden_size": 2880,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_local_experts": 32,
    "num_experts_per_tok": 4, "intermediate_size": 2880, "sliding_window": 128, "num_hidden_layers": N_LAYERS,
}  # fmt: skip
_OTHERS = ["mlp.gate", *(f"self_attn.{letter}_proj" for letter in "qkvo")]
DENSE = ["lm_head", *(f"model.layers.{index}.{name}" for index in range(N_LAYERS) for name in _OTHERS)]
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128], "ignored_layers": DENSE}


def _compressed(format, layout):
    groups = {"group_0": {"targets": ["Linear"], **format.config}}
    own = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": DENSE}
    return QWEN3_30B | {"quantization_config": own}


class Model(NamedTuple):
    name: str
    config: dict
    gib: int
    """Of the GPU's memory, for both engines."""


MODELS = {
    "bf16": Model("Qwen3-30B", QWEN3_30B, 70),
    "FP8": Model("Qwen3-30B", QWEN3_30B | {"quantization_config": FP8}, 43),
    "MXFP4": Model("gpt-oss-20b", GPT_OSS_20B | {"quantization_config": {"quant_method": "mxfp4"}}, 40),
    "int4": Model("Qwen3-30B", _compressed(published.packed_int(4, 128), "pack-quantized"), 31),
    "NVFP4": Model("Qwen3-30B", _compressed(published.nvfp4(), "nvfp4-pack-quantized"), 32),
}


class Load(NamedTuple):
    batches: tuple[int, ...] = (1, 32, 256)
    n_prefill: int = 4096
    wall_rounds: int = 9
    busy_rounds: int = 3


def waves(formats, gib):
    """Groups of formats whose engines fit into that memory together."""
    groups = []
    for format in sorted(formats, key=lambda it: -MODELS[it].gib):
        fitting = (group for group in groups if sum(MODELS[it].gib for it in [*group, format]) <= gib)
        if (group := next(fitting, None)) is None:
            groups.append(group := [])
        group.append(format)
    return groups


def _time(engines, load):
    """The samples of each step by each clock, for each engine. The profiler comes last, since it slows a process."""
    steps = {f"decode, {batch}": (serving_engine.decode, batch) for batch in load.batches}
    steps[f"prefill, {load.n_prefill:,}"] = serving_engine.prefill, load.n_prefill
    times = {step: {} for step in steps}
    clocks = {"wall": (serving_engine.wall_ms, load.wall_rounds), "busy": (serving_engine.busy_ms, load.busy_rounds)}
    for name, (clock, n_rounds) in clocks.items():
        for step, call in steps.items():
            rounds = [[it.submit(*call, clock).result() for it in engines] for _ in range(1 + n_rounds)]
            times[step][name] = list(zip(*rounds[1:], strict=True))
    return times


def figures(busy, wall):
    """From the samples of stock vLLM and of ours. A disturbed host only adds time, so the fastest ones count too."""
    stock, ours, stock_wall, our_wall = map(statistics.median, (*busy, *wall))
    row = {"vLLM, busy": stock, "Ours, busy": ours, "Speed-up": stock / ours}
    row |= {"vLLM, wall": stock_wall, "Ours, wall": our_wall, "In wall time": stock_wall / our_wall}
    return row | {"Fastest rounds": min(wall[0]) / min(wall[1])}


def measure(models, load):
    """Yield the rows of each format whose engines ran."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as ending:
        engines, starts = {}, {}
        for format, model in models.items():
            engines[format] = [ending.enter_context(ProcessPoolExecutor(1, context)) for _ in range(2)]
            starts[format] = [
                engine.submit(serving_engine.start, ours, model.config, load.batches, load.n_prefill)
                for engine, ours in zip(engines[format], (False, True), strict=True)
            ]
        wait([start for pair in starts.values() for start in pair])
        for format, model in models.items():
            try:
                kernel, _ = (start.result() for start in starts[format])
                times = _time(engines[format], load)
            except Exception:  # the other formats are still worth their time
                traceback.print_exc()
                continue
            finally:
                for engine in engines[format]:
                    with contextlib.suppress(Exception):
                        engine.submit(serving_engine.stop).result()
            for step, clocks in times.items():
                yield {"Format": format, "Step": step, "Model": model.name, "vLLM's kernel": kernel} | figures(**clocks)


def with_means(rows):
    by_step = {row["Step"]: [it for it in rows if it["Step"] == row["Step"]] for row in rows}
    columns = ["Speed-up", "In wall time"]
    return rows + [report.mean_row(own, columns, Format="Geometric mean", Step=step) for step, own in by_step.items()]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--json", type=Path, help="add the rows to those of other formats in this file")
    parser.add_argument("--docs", action="store_true", help="put the table into docs/, once it has every format")
    arguments = parser.parse_args()
    formats = list(dict.fromkeys(arguments.formats or MODELS))
    if unknown := set(formats) - set(MODELS):
        parser.error(f"unknown format: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available() or not importlib.util.find_spec("vllm"):
        parser.error("this benchmark needs a GPU and vLLM")
    flashinfer = "with" if importlib.util.find_spec("flashinfer") else "without"
    where = f"{report.machine()}, vLLM {importlib.metadata.version('vllm')} {flashinfer} FlashInfer"
    earlier = json.loads(arguments.json.read_text()) if arguments.json and arguments.json.exists() else {}
    rows = [row for row in earlier.get(where, []) if row["Format"] not in formats]
    for wave in waves(formats, torch.cuda.get_device_properties().total_memory / 2**30):
        for row in measure({format: MODELS[format] for format in wave}, Load()):
            report.print_row(row)
            rows.append(row)
            if arguments.json:
                arguments.json.write_text(json.dumps(earlier | {where: rows}, indent=1))
    print(report.table(result := {"rows": with_means(rows), "machine": where}))
    if arguments.docs and set(MODELS) <= {row["Format"] for row in rows}:
        report.update_manual({"serving": result})
    return int(not set(formats) <= {row["Format"] for row in rows})


if __name__ == "__main__":
    raise SystemExit(main())
