"""Time the library beside its peers, on a GPU, and print a table for each part. Times are in microseconds."""

import argparse
import importlib
import json
import traceback
from pathlib import Path

import torch

from . import report
from .parallel import run_in_processes
from .peers import bundle

PARTS = (
    "metadata",
    "routing",
    "grouped_routing",
    "experts",
    "training",
    "host",
    "lora",
    "models",
    "generation",
    "compat",
)


def measure(parts, json_path):
    modules = {part: importlib.import_module(f"benchmarks.{part}") for part in parts}
    run_in_processes([job for module in reversed(modules.values()) for job in module.warm_up_jobs()])
    results = {}
    for part, module in modules.items():
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            with torch._dynamo.config.patch(recompile_limit=64):
                results[part] = {"rows": module.run(), "machine": report.machine()}
        except Exception:  # the other parts are still worth their time
            traceback.print_exc()
            continue
        print(f"\n## {part}\n\n{report.table(results[part])}", flush=True)
        if json_path:
            json_path.write_text(json.dumps(results, indent=1))
    return results


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--from-json", type=Path, help="measure nothing, and take the results from this file")
    parser.add_argument("--docs", action="store_true", help="put the tables and the chart into docs/")
    parser.add_argument("--peers", type=Path, metavar="DIR", help="the folder that benchmarks.peers.pack wrote")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(sorted(unknown))}")
    if arguments.peers and not bundle.found_in(arguments.peers):
        parser.error(f"--peers: expected a folder that benchmarks.peers.pack wrote, got {arguments.peers}")
    if arguments.from_json:
        results = {
            part: result for part, result in json.loads(arguments.from_json.read_text()).items() if part in parts
        }
    elif not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    else:
        if arguments.peers:
            bundle.install(arguments.peers, "sonic")
        results = measure(parts, arguments.json)
    if arguments.docs:
        report.update_manual(results)
    return 0 if arguments.from_json or len(results) == len(parts) else 1


if __name__ == "__main__":
    raise SystemExit(main())
