"""The back end for vLLM. vLLM makes, shards and loads the experts' weights, and our layer runs them.

It has no public names: vLLM calls `install` through an entry point, if `SAFE_RAGGED_VLLM` is set.
"""

from __future__ import annotations

import logging
import os

# We replace private methods, so run .ci/release and the benchmark with a release before you add it.
TESTED_RELEASES = ("0.36.0",)
SWITCH = "SAFE_RAGGED_VLLM"

logger = logging.getLogger("vllm.safe_ragged")  # under vLLM's own, which has the handler


def _install() -> str | None:
    """Return the reason if vLLM was left as it is."""
    import vllm

    if os.environ[SWITCH] != "1":
        return f"{SWITCH}: expected 0 or 1, got {os.environ[SWITCH]!r}"
    if vllm.__version__.partition("+")[0] not in TESTED_RELEASES:
        return f"it is tested with vLLM {', '.join(TESTED_RELEASES)}, and this is {vllm.__version__}"
    try:
        from . import hooks

        hooks.install()
    except (AttributeError, ImportError) as error:
        return f"this vLLM lacks a name that it needs ({error})"
    return None


def install() -> None:
    if reason := _install():
        logger.warning("safe_ragged leaves vLLM alone: %s", reason)
        os.environ[SWITCH] = "0"  # or each process that this one starts would warn again
