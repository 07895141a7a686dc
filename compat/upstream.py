"""Which copies of upstream there are, and of which release."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from .generations import RELEASES
from .installation import PACKAGE, Installation, import_failure

_other_copies: dict[str, Installation] = {}


def find(package: str = PACKAGE) -> Installation:
    """Import upstream if it is there. The release is read from its source, so a namesake is never imported."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError) as error:
        return Installation(package, f"{package} {import_failure(error)}")
    if spec is None:
        return Installation(package, f"{package} is not installed")
    for release in RELEASES:
        module, text = release.mark
        for folder in spec.submodule_search_locations or []:
            source = Path(folder, f"{module}.py")
            if source.is_file() and text.encode() in source.read_bytes():
                installation = release(package)
                installation.load()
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
    # vLLM enters its copy under upstream's name too, and imports the modules through that.
    if package == PACKAGE or (package in sys.modules and sys.modules[package] is sys.modules.get(PACKAGE)):
        if not found.functions:
            found = find()
        return found
    if package not in _other_copies or not _other_copies[package].functions:
        _other_copies[package] = find(package)
    return _other_copies[package]
