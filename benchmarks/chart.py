#!/usr/bin/env python3
"""Draws the scorecard's chart and rewrites its tables in the docs, from the lines that `scorecard.py --json` appends.

The last line for a case and a contender wins. A case needs a line for Spotweld, and to be drawn also one for a peer.
The families get a table of their own, and need the contenders eager, compile, spotweld and both.
The rest of the field gets tables of its own too, and is not drawn.
Equal input gives equal output, byte for byte, under one version of matplotlib.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from cases import FAMILIES
from field import ALL, FIELD
from scorecard import CONTENDERS, OWN, beyond_limits

Row = dict[str, float]
Rows = dict[str, Row]  # of one case, by contender

ROOT = Path(__file__).resolve().parents[1]
STYLES = {  # name and colour, in the order of the bars and the columns
    "eager": ("Eager", "#c4c8ce"),
    "compile": ("torch.compile", "#5b7fa6"),
    "autotune": ("max-autotune", "#2f4b6b"),
    "cudnn": ("cuDNN, fused", "#7fb3a0"),
    "spotweld": ("Spotweld", "#d9580d"),
}


def read(path: Path) -> tuple[dict[str, Rows], str]:
    """Returns the cases in the scorecard's order, and the GPU's name."""
    lines = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    latest = {(line.pop("case"), line.pop("contender")): line for line in lines}
    gpus = {line.pop("gpu") for line in latest.values()}
    if len(gpus) != 1:
        raise ValueError(f"expected the results of one GPU, got {sorted(gpus)}")
    cases: dict[str, Rows] = {name: {} for name in ALL}
    for (case, contender), row in latest.items():
        if case not in cases or contender not in CONTENDERS:
            raise ValueError(f"unknown case or contender: {case}, {contender}")
        cases[case][contender] = row
    return {name: rows for name, rows in cases.items() if "spotweld" in rows}, gpus.pop()


def contenders(cases: Iterable[Rows]) -> list[str]:
    present = {name for rows in cases for name in rows}
    return [name for name in STYLES if name in present]


def best_peer(rows: Rows, key: str) -> float | None:
    return min((row[key] for name, row in rows.items() if name not in OWN), default=None)


def digits(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def speedup(rows: Rows) -> str:
    peer = best_peer(rows, "graph_ms")
    return "" if peer is None else f"{peer / rows['spotweld']['graph_ms']:.2f}x"


def verdict(rows: Rows) -> str:
    if "eager" not in rows:
        return "not compared"
    beyond = any(beyond_limits(rows[name], rows["eager"]) for name in OWN if name in rows)
    return "**beyond**" if beyond else "within"


def draw(cases: dict[str, Rows], gpu: str) -> Figure:
    """The cases' times span orders of magnitude, so each is drawn on the scale of its fastest peer."""
    peers = {case: peer for case, rows in cases.items() if (peer := best_peer(rows, "graph_ms"))}
    if not peers:
        raise ValueError("no case has results for both Spotweld and a peer")
    lines = sum(len(cases[case]) + 1 for case in peers)
    figure = Figure(figsize=(8, 1.3 + 0.15 * lines), layout="constrained")
    axes = figure.subplots()
    top, ticks = 0, []
    for case, peer in peers.items():
        rows = cases[case]
        for y, name in enumerate(contenders([rows]), top):
            time, is_own = rows[name]["graph_ms"], name == "spotweld"
            label = f"{digits(time)} ms"
            if is_own:
                label += f", {speedup(rows)}" + (", errors beyond the limits" if "beyond" in verdict(rows) else "")
            bars = axes.barh(y, time / peer, height=0.9, color=STYLES[name][1])
            backing = {"facecolor": "white", "linewidth": 0, "pad": 0.3}
            axes.bar_label(bars, [label], padding=3, size=8, weight="bold" if is_own else "normal", bbox=backing)
        ticks.append(top + (len(rows) - 1) / 2)
        top += len(rows) + 1
    axes.axvline(1, color="#555555", linewidth=0.7, linestyle=":", zorder=0)
    axes.set_yticks(ticks, list(peers))
    axes.set_ylim(top - 1, -1)
    axes.margins(x=0.2)
    axes.tick_params(left=False, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Time of a step, relative to the fastest peer (shorter is better)\n{gpu}", size=9)
    keys = [Patch(label=STYLES[name][0], color=STYLES[name][1]) for name in contenders(cases[case] for case in peers)]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    return figure


def table(head: list[str], body: list[list[str]]) -> str:
    """A last column whose cells are all alike becomes a sentence."""
    if len(body) > 1 and len(head) > 1 and len({cells[-1] for cells in body}) == 1:
        others = table(head[:-1], [cells[:-1] for cells in body])
        return f'{others}\n\nIn every row, "{head[-1]}" is {body[0][-1]}.'
    rule = "|" + "---|" * len(head)
    first, *rest = ("| " + " | ".join(cells) + " |" for cells in [head, *body])
    return "\n".join([first, rule, *rest])


def tables(cases: dict[str, Rows]) -> str:
    names = contenders(cases.values())
    times, details = [], []
    for case, rows in cases.items():
        own = rows["spotweld"]
        each = [digits(rows[name]["graph_ms"]) if name in rows else "" for name in names]
        times.append([f"`{case}`", "x".join(map(str, ALL[case].shape)), *each, speedup(rows), verdict(rows)])
        pairs = [digits(value) for key in ("loop_ms", "peak_gib") for value in (best_peer(rows, key), own[key])]
        details.append([f"`{case}`", *pairs, f"{own['own_share']:.1%}"])
    times_head = ["Case", "Input", *(f"{STYLES[name][0]}, ms" for name in names), "Speed-up", "Errors"]
    details_head = [
        "Case",
        "From Python: best peer, ms",
        "Spotweld, ms",
        "Peak memory: best peer, GiB",
        "Spotweld, GiB",
        "GPU time in Spotweld's kernels",
    ]
    return f"{table(times_head, times)}\n\n{table(details_head, details)}"


def family_tables(families: dict[str, Rows]) -> str:
    def times(key: str, last: str, cell: Callable[[Rows], str]) -> str:
        head = ["Family", "Eager, ms", "torch.compile, ms", "Spotweld, ms", "Both, ms"]
        head += ["Spotweld over eager", "Spotweld over torch.compile", "Both over torch.compile", last]
        body = []
        for family, rows in families.items():
            eager, compiled, own, both = each = [rows[name][key] for name in ("eager", "compile", *OWN)]
            ratios = [f"{ratio:.2f}x" for ratio in (eager / own, compiled / own, compiled / both)]
            body.append([f"`{family}`", *map(digits, each), *ratios, cell(rows)])
        return table(head, body)

    share = times("loop_ms", "GPU time in Spotweld's kernels", lambda rows: f"{rows['spotweld']['own_share']:.0%}")
    return f"{times('graph_ms', 'Errors', verdict)}\n\n{share}"


def between_markers(page: str, name: str, text: str) -> str:
    begin, end = f"<!-- {name}:begin -->", f"<!-- {name}:end -->"
    before, _, rest = page.partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"the page needs {begin} and then {end}")
    return f"{before}{begin}\n\n{text}\n\n{end}{after}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/h100.jsonl")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs/scorecard.svg", help="an .svg or .png file")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/benchmarks.md")
    args = parser.parse_args()
    try:
        cases, gpu = read(args.results)
        families = {name: cases.pop(name) for name in FAMILIES if name in cases}
        field = {name: cases.pop(name) for name in FIELD if name in cases}
        page = between_markers(args.page.read_text(), "scorecard", tables(cases))
        if families:
            page = between_markers(page, "families", family_tables(families))
        if field:
            page = between_markers(page, "field", tables(field))
        with matplotlib.rc_context({"svg.hashsalt": "spotweld"}):
            draw(cases, gpu).savefig(args.chart, metadata={"Date": None})
        args.page.write_text(page)
    except KeyError as error:
        parser.exit(1, f"error: {args.results} lacks {error} for a case\n")
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
