"""Results as pictures."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onepass.bench._runner import Result, speed_up_over, summarize

_MAPS_ACROSS = 4


def new_figure(width: float, height: float, title: str) -> Any:
    module = importlib.import_module("matplotlib.figure")
    figure = module.Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title, fontsize=10)
    return figure


def bars(results: Sequence[Result], title: str, path: Path) -> None:
    """Draws a bar for each geometric mean and a dot for each case."""
    rows = summarize(results)
    figure = new_figure(9, 1.4 + 0.27 * len(rows), title)
    axes = figure.subplots()
    for index, row in enumerate(rows):
        colour = {"float32": "#4c78a8", "int8": "#54a24b"}.get(row.types, "#f58518")
        axes.barh(index, row.mean - 1, left=1, color=colour, height=0.7)
        axes.plot(row.ratios, [index] * len(row.ratios), ".", color="#222222", markersize=3)
    axes.set_yticks(range(len(rows)), [f"{r.benchmark}, {r.types}: {r.mean:.1f}x" for r in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="#222222", linewidth=1)
    axes.set_xlabel(f"{speed_up_over(results)} (bar: geometric mean; dot: one case)")
    figure.savefig(path, dpi=110)


def _heat_map(axes: Any, results: Sequence[Result], names: Mapping[str, int]) -> None:
    down, across = (sorted({r.shape[place] for r in results}) for place in names.values())
    ratios = np.full((len(down), len(across)), np.nan)
    for result in results:
        row, column = (result.shape[place] for place in names.values())
        y, x = down.index(row), across.index(column)
        ratios[y, x] = result.ratio
        text = f"{result.ratio:.{2 if result.ratio < 1.1 else 1}f}"
        axes.text(x, y, text, ha="center", va="center", fontsize=7)
    # Losses are red and gains blue; neither gets too dark for its figure.
    colours = importlib.import_module("matplotlib.colors").TwoSlopeNorm(0, -1, 4)
    axes.imshow(np.log2(ratios).clip(-0.7, 2.6), cmap="RdBu", norm=colours, aspect="auto")
    axes.set_yticks(range(len(down)), down, fontsize=6)
    axes.set_xticks(range(len(across)), across, fontsize=6)
    for set_label, name in zip((axes.set_ylabel, axes.set_xlabel), names, strict=True):
        set_label(name, fontsize=7, labelpad=1)


def heat_maps(
    results: Sequence[Result], names: Mapping[str, Mapping[str, int]], title: str, path: Path
) -> None:
    """Draws a map for each benchmark, type and thread count. `names` has each benchmark's axes."""
    panels: dict[tuple[str, str, int], list[Result]] = {}
    for result in sorted(results, key=lambda result: result.threads):
        panels.setdefault((result.benchmark, result.dtype, result.threads), []).append(result)
    order = list(dict.fromkeys((result.benchmark, result.dtype) for result in results))
    across = min(_MAPS_ACROSS, len(panels))
    down = -(-len(panels) // across)
    figure = new_figure(
        max(8, 3.6 * across), 0.5 + 1.7 * down, f"{speed_up_over(results)}. {title}"
    )
    for index, key in enumerate(sorted(panels, key=lambda key: order.index(key[:2]))):
        name, dtype, threads = key
        axes = figure.add_subplot(down, across, index + 1)
        axes.set_title(f"{name}, {dtype}, {threads} thread{'s' * (threads > 1)}", fontsize=8)
        _heat_map(axes, panels[key], names[name])
    figure.savefig(path, dpi=100)
