"""Check the install: build ragged metadata in one `torch.compile` graph, and hold it against the definition."""

from __future__ import annotations

import argparse
import importlib.util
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sizes",
        nargs="*",
        type=int,
        metavar="SIZE",
        help=f"the rows in each slice; by default, those of {_REAL_SOURCE} on 8,192 tokens",
    )


def _checked_sizes(arguments: argparse.Namespace) -> list[int]:
    sizes: list[int] = arguments.sizes
    if bad := [size for size in sizes if not 0 <= size <= MAX_SLICE_ROWS]:
        arguments.error(f"SIZE: expected a value from 0 to {MAX_SLICE_ROWS}, got {bad[0]}")
    if len(sizes) > MAX_SLICES or sum(sizes) > MAX_ROWS:
        arguments.error(f"expected at most {MAX_SLICES} slices and {MAX_ROWS} rows, got {len(sizes)} and {sum(sizes)}")
    return sizes


def main(arguments: argparse.Namespace) -> int:
    """Return 0 if the metadata equals the definition, and 1 if not."""
    given = _checked_sizes(arguments)
    sizes = given or _REAL_SIZES
    tensor = torch.tensor(sizes, dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu")
    compiler = _compiler(tensor)
    path = "Triton kernels" if backend_for(tensor).NAME == "triton" else "PyTorch path"
    where = torch.cuda.get_device_name() if tensor.is_cuda else "the CPU"
    versions = f"Python {platform.python_version()}, PyTorch {torch.__version__}, Triton {_version('triton')}"
    print(f"safe_ragged {__version__}: {versions}")
    print(f"back end: {path} on {where}, compiled by {compiler} with fullgraph=True")
    print(f"upstream: {compat.status()}")
    origin = "" if given else f": 8,192 tokens with 8 experts each, in\n          {_REAL_SOURCE}"
    print(f"input:    {len(sizes):,} slices, {sum(sizes):,} rows{origin}\n", flush=True)

    metadata = torch.compile(make_ragged_tensor_metadata, fullgraph=True, backend=compiler)(tensor, sum(sizes))
    print(_slice_table(metadata, _SHOWN_SLICES if given else _SHOWN_REAL_SLICES))
    print("\nblock  schedule, as slice:block")
    print("\n".join(_schedule_line(metadata, block_size) for block_size in BLOCK_SIZES))
    wrong = [name for name, values in _definition(sizes).items() if getattr(metadata, name).tolist() != values]
    if wrong:
        print(f"\nWRONG: these fields differ from the definition: {', '.join(wrong)}", file=sys.stderr)
        return 1
    print("\nOK: every field equals the definition")
    return 0
