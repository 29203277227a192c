"""Results as tables and as a chart."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from onepass.bench._runner import Result, summarize


def _microseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f}" if seconds < 1e-4 else f"{seconds * 1e6:.0f}"


def _table(title: str, labels: Sequence[str], figures: Sequence[str]) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for label in labels:
        table.add_column(label, overflow="fold")
    for figure in figures:
        table.add_column(figure, justify="right", overflow="fold")
    return table


def case_tables(results: Sequence[Result]) -> list[Table]:
    """Every case, in a table for each benchmark."""
    peers = list(dict.fromkeys(name for result in results for name in result.peers))
    tables: dict[str, Table] = {}
    for result in results:
        if result.benchmark not in tables:
            tables[result.benchmark] = _table(
                f"{result.benchmark} (microseconds)",
                ["shape", "type"],
                ["threads", "floor", "ours", *peers, "speed-up", "quartiles"],
            )
        times = [result.floor, result.ours, *map(result.peers.get, peers)]
        tables[result.benchmark].add_row(
            "x".join(map(str, result.shape)),
            result.dtype,
            str(result.threads),
            *map(_microseconds, times),
            f"{result.ratio:.2f}",
            "{:.2f}-{:.2f}".format(*result.quartiles),
            style="red" if result.ratio < 1 else None,
        )
    return list(tables.values())


def summary_table(results: Sequence[Result]) -> Table:
    """The geometric mean of each benchmark."""
    table = _table(
        "Speed-up over the fastest peer", ["operator", "type"], ["mean", "least", "target"]
    )
    for row in summarize(results):
        table.add_row(
            row.benchmark, row.types, f"{row.mean:.2f}", f"{min(row.ratios):.2f}", f"{row.target:g}"
        )
    return table


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """Draws a bar for each geometric mean and a dot for each case."""
    rows = summarize(results)
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(9, 1.4 + 0.27 * len(rows)), layout="constrained"
    )
    axes = figure.subplots()
    for index, row in enumerate(rows):
        colour = "#4c78a8" if row.types == "float32" else "#f58518"
        axes.barh(index, row.mean - 1, left=1, color=colour, height=0.7)
        axes.plot(row.ratios, [index] * len(row.ratios), ".", color="#222222", markersize=3)
    axes.set_yticks(range(len(rows)), [f"{r.benchmark}, {r.types}: {r.mean:.1f}x" for r in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="#222222", linewidth=1)
    axes.set_xlabel("speed-up over the fastest peer (bar: geometric mean; dot: one case)")
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)
