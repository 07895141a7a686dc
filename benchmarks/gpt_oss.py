"""OpenAI's own `moe` in the shape of gpt-oss-20b: unpatched in eager mode, against patched and compiled.

It needs upstream 3.5 and the `gpt-oss` package, so it runs apart from the other parts: `python -m benchmarks.gpt_oss`.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from benchmarks import report
from benchmarks.__main__ import machine
from benchmarks.compat import TOKENS, measure, warm_up
from benchmarks.parallel import run_in_processes
from tests.support.upstream import load_upstream


def _block() -> Any:
    load_upstream()
    from tests.support.upstream_gpt_oss import GptOssBlock

    torch.manual_seed(0)
    return GptOssBlock("cuda")


@torch.no_grad()
def run() -> list[dict[str, Any]]:
    """One row for each token count. Times are in microseconds."""
    block = _block()
    rows = [{"Tokens": f"{n_tokens:,}", **measure(block, n_tokens)} for n_tokens in TOKENS]
    # Wall times drift with the host, so only their ratio is shown.
    return [{name: value for name, value in row.items() if not name.endswith(", wall")} for row in rows]


if __name__ == "__main__":
    run_in_processes([functools.partial(warm_up, _block, n_tokens) for n_tokens in TOKENS])
    print(report.table({"rows": run(), "machine": machine()}))
