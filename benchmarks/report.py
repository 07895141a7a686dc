"""Results as Markdown tables and one chart, and their place in the manual."""

import importlib.metadata
import math
import re
import statistics
from pathlib import Path

import torch

DOCS = Path(__file__).parents[1] / "docs"


def machine():
    versions = {name: importlib.metadata.version(name.lower()) for name in ("torch", "Triton", "transformers")}
    return f"{torch.cuda.get_device_name()}, " + ", ".join(f"{name} {version}" for name, version in versions.items())


def _cell(value):
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def print_row(row):
    """At once, so that a run that is cut short leaves its figures."""
    print("; ".join(f"{name}: {_cell(value)}" for name, value in row.items() if _cell(value)), flush=True)


def mean_row(rows, columns, **labels):
    """The geometric means of these columns, where every row has a figure."""
    known = [column for column in columns if all(row.get(column) for row in rows)]
    return labels | {column: statistics.geometric_mean(row[column] for row in rows) for column in known}


def table(result):
    """`result` has the `rows`, and the `machine` that they were measured on."""
    names = list(dict.fromkeys(name for row in result["rows"] for name in row))
    lines = [names, ["---"] * len(names), *([_cell(row.get(name)) for name in names] for row in result["rows"])]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\nMeasured on {result['machine']}."


def draw_chart(result, path):
    """Each contender's share of the roofline, for each layer and token count."""
    from matplotlib.figure import Figure

    rows = [row for row in result["rows"] if "real" not in row["Tokens"] and "Roofline" in row]
    layers = list(dict.fromkeys(row["Layer"] for row in rows))
    bars = {"Ours": ("safe_ragged", "#1b6ca8"), "Upstream": ("triton_kernels", "#e09f3e")}
    bars |= {"SonicMoE": ("SonicMoE", "#9e2a2b"), "transformers": ("transformers, compiled", "#9a9a9a")}
    figure = Figure(figsize=(12, 3.3), layout="constrained")
    for axes, layer in zip(figure.subplots(1, len(layers), sharey=True), layers, strict=True):
        own = [row for row in rows if row["Layer"] == layer]
        for shift, (column, (label, colour)) in enumerate(bars.items()):
            shares = [100 * row["Roofline"] / (row[column] or math.inf) for row in own]
            axes.bar([i + 0.21 * (shift - 1.5) for i in range(len(own))], shares, 0.21, color=colour, label=label)
        axes.set(title=layer, xlabel="tokens", xticks=range(len(own)), xticklabels=[row["Tokens"] for row in own])
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("% of the roofline (higher is faster)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"Expert layer, forward, bfloat16, {result['machine'].split(',')[0]}")
    figure.savefig(path, dpi=110)


def update_manual(results):
    """Put each table between its markers in docs/benchmarks.md."""
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for name, result in results.items():
        start, end = f"<!-- table: {name} -->", "<!-- end -->"
        text, found = re.subn(f"{start}.*?{end}", f"{start}\n{table(result)}\n{end}", text, flags=re.DOTALL)
        if not found:
            raise ValueError(f"{page} has no marker {start}")
    page.write_text(text)
    if "experts" in results:
        draw_chart(results["experts"], DOCS / "experts.png")
