"""The entry point that every process of vLLM loads. It lies outside the package, whose import registers operators."""

import os


def register() -> None:
    if os.environ.get("SAFE_RAGGED_VLLM", "0") not in ("", "0"):
        from safe_ragged.vllm import install

        install()
