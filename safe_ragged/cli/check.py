"""Check the install, hold the expert layer to a plain loop on this device, and time each format."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import torch

from .. import __version__, compat
from .._core.layouts import BLOCK_SIZES
from .._core.limits import MAX_ROWS, MAX_SLICE_ROWS, MAX_SLICES
from .._ops.backend import backend_for
from ..metadata import RaggedTensorMetadata, make_ragged_tensor_metadata
from . import device_report

_REAL_SOURCE = "layer 2 of ibm-granite/granite-3.1-1b-a400m-instruct (Apache-2.0)"
_REAL_SIZES = (
    *(1554, 5203, 968, 297, 1931, 4143, 324, 665, 1498, 118, 51, 286, 230, 108, 366, 1403),
    *(434, 1260, 4776, 1026, 995, 190, 2992, 2027, 8191, 2821, 8192, 1587, 6129, 408, 4019, 1344),
)
_SHOWN_SLICES = 40
# So that the output without arguments fits a terminal of 80 by 24.
_SHOWN_REAL_SLICES = 4
_SHOWN_BLOCKS = 8


def _definition(sizes: Sequence[int]) -> dict[str, object]:
    """The fields of the metadata, in plain Python."""
    used = min(len(sizes), sum(sizes))
    width = used + (sum(sizes) - used) // BLOCK_SIZES[0]
    counts = [[-(-size // block_size) for size in sizes] for block_size in BLOCK_SIZES]
    schedules = [[(block << 16) + i for i, count in enumerate(row) for block in range(count)] for row in counts]
    return {
        "slice_sizes": list(sizes),
        "slice_offs": [0, *accumulate(sizes)],
        "block_offs_data": [[0, *accumulate(row)] for row in counts],
        "block_schedule_data": [schedule + [-1] * (width - len(schedule)) for schedule in schedules],
    }


def _compiler(sizes: torch.Tensor) -> str:
    """Inductor where it can build the code: on a GPU it needs Triton, and on the CPU a C++ compiler and headers."""
    if sizes.is_cuda:
        can_build = importlib.util.find_spec("triton") is not None
    else:
        has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
        can_build = has_headers and shutil.which(os.environ.get("CXX", "g++")) is not None
    return "inductor" if can_build else "aot_eager"


def _version(module: str) -> str:
    try:
        return str(importlib.import_module(module).__version__)
    except ImportError:
        return "not installed"


def _device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return "the CPU"
    its = torch.cuda.get_device_properties(device)
    architecture = its.gcnArchName if torch.version.hip else f"sm_{its.major}{its.minor}"
    return f"{its.name} ({architecture}, {its.multi_processor_count} SMs)"


def _slice_table(metadata: RaggedTensorMetadata, n_shown: int) -> str:
    sizes = metadata.slice_sizes.tolist()
    columns = [metadata.slice_offs.tolist(), *metadata.block_offs_data.tolist()]
    lines: list[list[object]] = [["slice", "rows", "1st row", *(f"1st block/{size}" for size in BLOCK_SIZES)]]
    lines += [[i, size, *(column[i] for column in columns)] for i, size in enumerate(sizes[:n_shown])]
    if len(sizes) > n_shown:
        lines.append(["..."] * len(lines[0]))
    lines.append(["end", "", *(column[-1] for column in columns)])
    widths = [max(len(str(cell)) for cell in column) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(f"{cell:>{width}}" for cell, width in zip(line, widths, strict=True)) for line in lines)


def _schedule_line(metadata: RaggedTensorMetadata, block_size: int) -> str:
    schedule = metadata.block_schedule(block_size).tolist()
    blocks = [f"{entry & 0xFFFF}:{entry >> 16}" for entry in schedule if entry != -1]
    shown = blocks if len(blocks) <= _SHOWN_BLOCKS else [*blocks[: _SHOWN_BLOCKS - 2], "...", *blocks[-2:]]
    return f"{block_size:>5}  {len(blocks):,} of {len(schedule):,} entries  {' '.join(shown)}".rstrip()


def _print_metadata(metadata: RaggedTensorMetadata, given: Sequence[int]) -> None:
    sizes = given or _REAL_SIZES
    origin = "" if given else f": 8,192 tokens with 8 experts each, in\n          {_REAL_SOURCE}"
    print(f"input:    {len(sizes):,} slices, {sum(sizes):,} rows{origin}\n")
    print(_slice_table(metadata, _SHOWN_SLICES if given else _SHOWN_REAL_SLICES))
    print("\nblock  schedule, as slice:block")
    print("\n".join(_schedule_line(metadata, block_size) for block_size in BLOCK_SIZES))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sizes",
        nargs="*",
        type=int,
        metavar="SIZE",
        help=f"the rows in each slice of the metadata; by default, those of {_REAL_SOURCE} on 8,192 tokens",
    )
    parser.add_argument(
        "--seconds", type=float, help="how long to compare; 60, or with sizes 0, which checks only the install"
    )
    parser.add_argument("--seed", type=int, default=0, help="that of the first drawn case")


def _checked_sizes(arguments: argparse.Namespace) -> list[int]:
    sizes: list[int] = arguments.sizes
    if bad := [size for size in sizes if not 0 <= size <= MAX_SLICE_ROWS]:
        arguments.error(f"SIZE: expected a value from 0 to {MAX_SLICE_ROWS}, got {bad[0]}")
    if len(sizes) > MAX_SLICES or sum(sizes) > MAX_ROWS:
        arguments.error(f"expected at most {MAX_SLICES} slices and {MAX_ROWS} rows, got {len(sizes)} and {sum(sizes)}")
    return sizes


def main(arguments: argparse.Namespace) -> int:
    """Return 0 if every value is right, and 1 if not."""
    given = _checked_sizes(arguments)
    seconds = (0 if given else 60) if arguments.seconds is None else arguments.seconds
    if not 0 <= seconds < math.inf:
        arguments.error(f"--seconds: expected a finite time of 0 or more, got {seconds}")
    if not 0 <= arguments.seed < 2**62:
        arguments.error(f"--seed: expected a value from 0 to 2**62 - 1, got {arguments.seed}")
    sizes = given or _REAL_SIZES
    tensor = torch.tensor(sizes, dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu")
    compiler = _compiler(tensor)
    path = "Triton kernels" if backend_for(tensor).NAME == "triton" else "PyTorch path"
    versions = f"Python {platform.python_version()}, PyTorch {torch.__version__}, Triton {_version('triton')}"
    print(f"safe_ragged {__version__}: {versions}")
    print(f"back end: {path} on {_device_name(tensor.device)}, compiled by {compiler} with fullgraph=True")
    print(f"upstream: {compat.status()}", flush=True)

    metadata = torch.compile(make_ragged_tensor_metadata, fullgraph=True, backend=compiler)(tensor, sum(sizes))
    wrong = [name for name, values in _definition(sizes).items() if getattr(metadata, name).tolist() != values]
    problems = [f"these fields differ from the definition: {', '.join(wrong)}"] if wrong else []
    if seconds:
        failures = device_report.compare(tensor.device, seconds, arguments.seed)
        failures = failures or device_report.time_formats(tensor.device)
        problems += ["\n    ".join([failure.what, *failure.faults]) for failure in failures]
    else:
        _print_metadata(metadata, given)
    for problem in problems:
        print(f"\nWRONG: {problem}", file=sys.stderr)
    if not problems:
        print("\nOK: every value is right" if seconds else "\nOK: every field equals the definition")
    return int(bool(problems))
