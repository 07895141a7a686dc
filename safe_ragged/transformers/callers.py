"""The arguments of a call that is under way, where the library that runs it does not pass them on to us."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from typing import Any


def caller_locals(module: str, name: str) -> Mapping[str, Any]:
    """Those of the innermost running function that has the variable `name`, in a module whose name starts so."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith(module) and name in frame.f_locals:
            return frame.f_locals
    return {}
