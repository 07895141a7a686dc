"""What each Python under `safe-ragged run` does as it starts.

It loads its two helpers by their paths, since an import of `safe_ragged` would import PyTorch, which takes seconds.
"""

import importlib.machinery
import os
import sys
from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _load(*path: str) -> ModuleType:
    file = os.path.normpath(os.path.join(_FOLDER, os.pardir, os.pardir, *path))
    module = ModuleType("_safe_ragged_" + os.path.splitext(path[-1])[0])
    importlib.machinery.SourceFileLoader(module.__name__, file).exec_module(module)
    return module


def _make_ours_the_default(modeling_utils: ModuleType) -> None:
    _load("cli", "default_experts.py").install(modeling_utils)


def _import_the_hidden_one() -> None:
    """Python imports only the first `sitecustomize` on its path."""
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _load("transformers", "imports.py").when_imported("transformers.modeling_utils", _make_ours_the_default)
    _import_the_hidden_one()
