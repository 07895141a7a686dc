"""Print each kind of matrix in a checkpoint, with its format and size, and whether the checkpoint will load."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from ..checkpoints import is_readable
from ..checkpoints.summary import Checkpoint, Kind, fetch_checkpoint, read_checkpoint, summarize

_MAX_REFUSALS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder, or the OWNER/NAME of a model on the Hub")


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 10) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def _print_table(kinds: Sequence[Kind], total: int) -> None:
    rows = [("Matrices", "Format", "Shape", "Count", "Size")]
    rows += [(k.name, k.format, " x ".join(map(str, k.shape)), str(k.n_matrices), _size(k.nbytes)) for k in kinds]
    rows += [("All tensors", "", "", "", _size(total))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>>", widths, strict=True)))


def _refusals_of_the_model(checkpoint: Checkpoint) -> list[str] | None:
    """None without transformers, or if it does not know the model."""
    try:
        from ..transformers.dry_run import check_load
    except ImportError:
        return None
    try:
        return [] if check_load(checkpoint) else None
    except ValueError as error:
        return [str(error)]


def main(arguments: argparse.Namespace) -> int:
    """The exit status is 1 if the checkpoint will not load with our reader."""
    name = arguments.checkpoint
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.exists():
        try:
            checkpoint = fetch_checkpoint(name)
        except Exception as error:  # those of huggingface_hub and of its HTTP client have no other base in common
            arguments.error(f"CHECKPOINT: expected a folder, or a model on the Hub, got {name}: {error}")
    elif not Path(name, "config.json").is_file():
        arguments.error(f"CHECKPOINT: expected a folder with a config.json, got {name}")
    else:
        try:
            checkpoint = read_checkpoint(name)
        except (OSError, ValueError) as error:
            print(f"It will not load:\n  {error}")
            return 1
    summary = summarize(checkpoint)
    _print_table(summary.kinds, sum(header.nbytes for header in checkpoint.headers.values()))
    fields = checkpoint.field("quantization_config")
    if isinstance(fields, dict) and not is_readable(fields):
        print(
            f"\nIt will not load packed. Such a method is left to transformers, if it has it:\n  {summary.refusals[0]}"
        )
        return 1
    # The model has the last word: it may need a tensor that no header misses, or leave out a layer that has a fault.
    of_the_model = _refusals_of_the_model(checkpoint)
    if refusals := summary.refusals if of_the_model is None else of_the_model:
        more = [f"and {len(refusals) - _MAX_REFUSALS} more"] * (len(refusals) > _MAX_REFUSALS)
        print("\nIt will not load:", *refusals[:_MAX_REFUSALS], *more, sep="\n  ")
        return 1
    unchecked = ", if it has all the tensors of its model, which is not known here" if of_the_model is None else ""
    print(f"\nIt will load{unchecked}.")
    return 0
