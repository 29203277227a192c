"""The results of whole models, as a picture of speed against error."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onepass._report import printable
from onepass.bench._charts import new_figure
from onepass.bench._models.contenders import ALL_OURS
from onepass.bench._models.contest import Result

_ACROSS = 4
_EXACT = 1e-9


def _speed_up(result: Result, name: str) -> float | None:
    """Over the float model, as a geometric mean over its cases and the thread counts."""
    stock = next(iter(result.errors))
    columns = [times for by_threads in result.times.values() for times in by_threads.values()]
    if not (columns := [times for times in columns if name in times]):
        return None
    return statistics.geometric_mean(
        statistics.median(times[stock]) / statistics.median(times[name]) for times in columns
    )


def _panel(axes: Any, result: Result) -> None:
    inexact = [error for error in result.errors.values() if error > _EXACT] or [1.0]
    for name, error in result.errors.items():
        if error > _EXACT and (speed_up := _speed_up(result, name)):
            colour = "#d62728" if name in ALL_OURS else "#4c78a8"
            axes.plot(error, speed_up, "o", color=colour)
            axes.annotate(name, (error, speed_up), (5, 3), textcoords="offset points", fontsize=7)
    axes.axhline(1, color="#222222", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(min(inexact) / 3, max(inexact) * 30)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.set_title(printable(result.model).split("/", 1)[-1], fontsize=8, parse_math=False)
    axes.set_xlabel(f"error: {result.metric}", fontsize=7)
    axes.set_ylabel("speed-up over float32", fontsize=7)
    axes.tick_params(which="both", labelsize=7)


def draw(results: Sequence[Result], machine: str, path: Path) -> None:
    across = min(_ACROSS, len(results))
    down = -(-len(results) // across)
    title = f"Models in int8: higher is faster, and further left is more accurate. {machine}"
    figure = new_figure(max(8, 2.8 * across), 0.4 + 2.4 * down, title)
    for index, result in enumerate(results, 1):
        _panel(figure.add_subplot(down, across, index), result)
    figure.savefig(path, dpi=100)
