"""Time the expert layer against its speed targets on a Hopper GPU, and print each target with its ratio.

Times are in microseconds. Each row is printed as soon as it is measured.
"""

import argparse
import contextlib
import itertools
import json
import operator
import statistics
from pathlib import Path

import torch

from . import report
from .comparing import MODULES, OURS, Entry, Heat, run_heats
from .contender import VARIATIONS, formats_of
from .formats import FORMATS, fits
from .goals import REAL, SETTINGS, SHARDS, TARGETS
from .layers import DEEPSEEK_V4, LAYERS, MIXTRAL
from .parallel import N_WORKERS, Workers
from .peers import bundle

NAMED_LAYERS = {layer.name: layer for layer in (*REAL, *LAYERS, MIXTRAL, DEEPSEEK_V4, *SHARDS)}
LABELS = ("Target", "Format", "Variation", "Layer", "Tokens")


def plan(target, peers, formats=(), layers=(), tokens=(), variations=(), without=()):
    """Each heat with its rows, which are `(format, variation, ours, the entries beside it)`.

    Ours and the `peers` are timed, but not at the settings named in `without`.
    """
    variations = [name for name in target.variations if name in variations] or target.variations
    heats = {}
    for format in formats or target.formats:
        for layer in layers or target.layers(format):
            for n_tokens in tokens or target.tokens:
                rows = []
                for variation in variations:
                    ours = Entry(OURS, format, (variation,) if variation else ())
                    beside = target.beside(ours, layer, n_tokens)
                    if all(fits(entry.format, layer) for entry in (ours, *beside)):
                        rows.append((format, variation, ours, beside))
                entries = [it for *_, ours, beside in rows for it in (ours, *beside) if it.who in (OURS, *peers)]
                entries = [it for it in entries if set(it.options).isdisjoint(without)]
                if rows:
                    heats[Heat(layer, n_tokens, target.trains, tuple(dict.fromkeys(entries)))] = rows
    return heats


def figures(ours, beside, times):
    """A row's times and its ratio, and the peers that it lacks."""
    row = {"Ours": times.get(ours)}
    if own := [times.get(entry) for entry in beside if entry.who == OURS]:
        row["Beside"] = statistics.mean(own) if all(own) else None
        return row | {"Time ratio": row["Ours"] and row["Beside"] and row["Ours"] / row["Beside"]}
    for who in dict.fromkeys(entry.who for entry in beside):
        row[who] = min((times[entry] for entry in beside if entry.who == who and entry in times), default=None)
    fastest = min((times[entry] for entry in beside if entry in times), default=None)
    lacking = [" ".join(map(str, (it.who, *it.options))) if row[it.who] else it.who for it in beside if it not in times]
    row["Speed-up"] = row["Ours"] and fastest and fastest / row["Ours"]
    return row | {"Without": ", ".join(dict.fromkeys(lacking)) if fastest else ""}


def measure(plans, workers):
    """`plans` has each target's `plan` by its name. All are compiled at once, which keeps the cores busy."""
    named = [(name, heat, rows) for name, heats in plans.items() for heat, rows in heats.items()]
    results = run_heats([heat for _, heat, _ in named], workers)
    for (name, heat, rows), (times, bit_us) in zip(named, results, strict=True):
        for format, variation, ours, beside in rows:
            row = dict(zip(LABELS, (name, format, variation, heat.layer.name, heat.n_tokens), strict=True))
            up, down = (FORMATS[its].bits for its in formats_of(format, variation))
            bits = ((1 if variation == "relu2" else 2) * up + down) / 3
            yield row | {"Read": None if heat.trains else bit_us and bits * bit_us} | figures(ours, beside, times)


def verdict(rows, targets=TARGETS):
    """On the rows of one target and format. A target is met only by all its rows, beside all its peers."""
    labels, target = {name: rows[0][name] for name in LABELS[:2]}, targets[rows[0]["Target"]]
    column = "Time ratio" if target.most else "Speed-up"
    if not (timed := [row for row in rows if row[column]]):
        return labels | dict.fromkeys(("Ratio", "Goal", "Mean", "Worst", "Worst at", "Rows")) | {"Verdict": "no ratio"}

    def margin(row):
        if not target.most:
            return row[column] / (target.least or 1)
        return (target.most_at_one_token if row["Tokens"] == 1 and target.most_at_one_token else target.most) / row[
            column
        ]

    mean, worst = statistics.geometric_mean(row[column] for row in timed), min(timed, key=margin)
    goals = {
        "mean {}": target.mean,
        "none below {}": target.least,
        "none above {}": target.most,
        "{} at one token": target.most_at_one_token,
    }
    is_met = mean >= (target.mean or 0) and (margin(worst) >= 1 or not (target.least or target.most))
    layers = [layer.name for layer in target.layers(labels["Format"])]
    wanted = set(itertools.product(target.variations, layers, target.tokens))
    lacking = dict.fromkeys(name for row in timed if row.get("Without") for name in row["Without"].split(", "))
    is_whole = len(timed) == len(rows) and wanted <= set(map(operator.itemgetter(*LABELS[2:]), timed)) and not lacking
    word = ("met" if is_met else "missed") + ("" if is_whole else " on these rows") if any(goals.values()) else ""
    return labels | {
        "Ratio": column.lower(),
        "Goal": ", ".join(text.format(value) for text, value in goals.items() if value),
        "Mean": mean,
        "Worst": worst[column],
        "Worst at": ", ".join(filter(None, (worst["Variation"], worst["Layer"], f"{worst['Tokens']:,}"))),
        "Rows": f"{len(timed)} of {max(len(wanted), len(rows))}" + "".join(f", some without {who}" for who in lacking),
        "Verdict": word,
    }


def verdicts(rows, targets=TARGETS):
    groups = {}
    for row in rows:
        groups.setdefault((row["Target"], row["Format"]), []).append(row)
    return [verdict(group, targets) for group in groups.values()]


def summary(rows):
    return {"rows": verdicts(rows), "machine": _machines(rows)}


def _machines(rows):
    return "; ".join(dict.fromkeys(row["Machine"] for row in rows))


def _tables(rows):
    """For the manual, by their markers: the summary, and two targets row by row."""
    tables = {"targets": summary(rows)}
    for marker, name in {"quantized": "quantized", "quantized_training": "training"}.items():
        if own := [row for row in rows if row["Target"] == name]:
            columns = [it for it in dict.fromkeys(it for row in own for it in row) if any(row.get(it) for row in own)]
            columns.sort(key=lambda column: column in ("Speed-up", "Without"))
            cells = [{it: row.get(it) for it in columns if it not in ("Target", "Machine")} for row in own]
            tables[marker] = {"rows": [it | {"Tokens": f"{it['Tokens']:,}"} for it in cells], "machine": _machines(own)}
    return tables


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(TARGETS)}; all by default")
    for name, choices in {"formats": FORMATS, "layers": NAMED_LAYERS, "variations": (*VARIATIONS, "LoRA")}.items():
        text = f"in place of a target's own: any of {', '.join(choices)}"
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=(), metavar="NAME", help=text)
    parser.add_argument("--tokens", nargs="+", type=int, default=(), metavar="N", help="in place of a target's own")
    parser.add_argument("--peers", type=Path, metavar="DIR", help="what benchmarks.peers.pack wrote; else ours alone")
    left_out = (*MODULES, *SETTINGS)
    parser.add_argument("--without", nargs="+", choices=left_out, default=(), metavar="NAME", help=", ".join(left_out))
    parser.add_argument("--jobs", type=int, default=N_WORKERS, help="the processes that compile; each holds one layer")
    parser.add_argument("--patience", type=float, default=120, help="the seconds after which a contender is ended")
    parser.add_argument("--json", type=Path, help="also append each row to this file, as a line")
    parser.add_argument("--from-json", type=Path, nargs="+", help="measure nothing, and take the latest rows of these")
    parser.add_argument("--docs", action="store_true", help="put the tables into docs/")
    return parser


def _run(arguments):
    peers = [who for who in MODULES if arguments.peers and who not in arguments.without]
    layers, machine, rows = [NAMED_LAYERS[name] for name in arguments.layers], report.machine(), []
    chosen = arguments.formats, layers, arguments.tokens, arguments.variations, arguments.without
    plans = {name: plan(TARGETS[name], peers, *chosen) for name in arguments.targets or TARGETS}
    with contextlib.closing(Workers(arguments.jobs, arguments.patience)) as workers:
        for row in measure(plans, workers):
            report.print_row(row)
            rows.append(row | {"Machine": machine})
            if arguments.json:
                with arguments.json.open("a") as file:
                    print(json.dumps(rows[-1]), file=file)
    return rows


def main():
    parser = _parser()
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"unknown target: {', '.join(sorted(unknown))}")
    if min(arguments.jobs, arguments.patience, *arguments.tokens) <= 0:
        parser.error("--jobs, --patience and --tokens: expected positive numbers")
    if arguments.peers and not bundle.found_in(arguments.peers):
        parser.error(f"--peers: expected a folder that benchmarks.peers.pack wrote, got {arguments.peers}")
    if arguments.from_json:
        rows = [json.loads(line) for path in arguments.from_json for line in path.read_text().splitlines()]
        latest = {tuple(row[name] for name in LABELS): row for row in rows}
        rows = [row for row in latest.values() if row["Target"] in (arguments.targets or TARGETS)]
    elif not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    else:
        if arguments.peers:
            bundle.install(arguments.peers)
        rows = _run(arguments)
    if not rows:
        parser.error("no row was chosen: a format must fit the layer's widths")
    print(f"\n{report.table(summary(rows))}")
    if arguments.docs:
        report.update_manual(_tables(rows))
    return 0 if all(row["Ours"] for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
