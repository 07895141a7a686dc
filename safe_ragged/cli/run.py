"""Run an unedited program, and its subprocesses, with our experts as the default of transformers and vLLM."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

_STARTUP = str(Path(__file__).with_name("startup"))
"""Each Python imports the `sitecustomize` in this folder as it starts, if the folder is on its path."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] COMMAND..."
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program and its arguments")


def _environment() -> dict[str, str]:
    environment = dict(os.environ)
    # Our own import of PyTorch has written this default, and the program may have another.
    if environment.get("TORCHINDUCTOR_CACHE_DIR", "").startswith(os.path.join(tempfile.gettempdir(), "torchinductor_")):
        del environment["TORCHINDUCTOR_CACHE_DIR"]
    environment["SAFE_RAGGED_VLLM"] = environment.get("SAFE_RAGGED_VLLM") or "1"
    paths = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    return environment | {"PYTHONPATH": os.pathsep.join([_STARTUP, *(path for path in paths if path != _STARTUP)])}


def main(arguments: argparse.Namespace) -> int:
    """The program takes the place of this process, so it gets the signals and gives the exit status."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        arguments.error("COMMAND: expected a program to run, got none")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, _environment())
    except OSError as error:
        print(f"safe-ragged run: {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
