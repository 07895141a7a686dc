"""The `safe-ragged` command. Each subcommand is a module with a docstring, `add_arguments` and `main`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from . import check, inspect, run

COMMANDS = {"run": run, "inspect": inspect, "check": check}


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="safe-ragged", epilog="With no subcommand, or only sizes, it checks the install."
    )
    subparsers = parser.add_subparsers(required=True, metavar="SUBCOMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(main=command.main, error=subparser.error)
    if not words or words[0].lstrip("+-").isdigit():
        words[:0] = "check", "--seconds=0"
    parsed = parser.parse_args(words)
    return parsed.main(parsed)
