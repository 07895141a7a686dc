"""Which copies of upstream there are, and of which release."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from .generations import RELEASES
from .installation import PACKAGE, Installation, import_failure

_other_copies: dict[str, Installation] = {}


def _load(package: str, folder: Path) -> Installation | None:
    for release in RELEASES:
        module, text = release.mark
        path = folder / f"{module}.py"
        if path.is_file() and text in (source := path.read_text("utf-8")):
            # vLLM's copy imports itself by upstream's name. Enter it there, as vLLM does, if that name is free.
            if f"from {PACKAGE}" in source and importlib.util.find_spec(PACKAGE) is None:
                sys.modules[PACKAGE], package = importlib.import_module(package), PACKAGE
            installation = release(package)
            installation.load()
            return installation
    return None


def find(package: str = PACKAGE) -> Installation:
    """Import upstream if it is there. The release is read from its source, so a namesake is never imported."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError) as error:
        return Installation(package, f"{package} {import_failure(error)}")
    if spec is None:
        return Installation(package, f"{package} is not installed")
    for folder in spec.submodule_search_locations or []:
        if installation := _load(package, Path(folder)):
            return installation
    return Installation(package, f"the installed {package} is older than Triton 3.5, or an unrelated package")


found = find()
"""The copy under upstream's own name."""


def copy_of(package: str | ModuleType) -> Installation:
    """The copy with this module name. One that was missing so far is looked up again."""
    global found
    if isinstance(package, ModuleType):
        package = package.__name__
    elif not isinstance(package, str):
        raise TypeError(f"package: expected a module or its name, got {type(package).__name__}")
    if package in sys.modules and sys.modules[package] is sys.modules.get(PACKAGE):
        package = PACKAGE  # its modules were imported through that name
    copy = found if package == PACKAGE else _other_copies.get(package)
    if copy is None or not copy.functions:
        copy = find(package)
        if copy.package == PACKAGE:
            found = copy
        else:
            _other_copies[package] = copy
    return copy
