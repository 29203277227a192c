"""The results of whole models, as a picture of the speed-up over each one's strongest peer."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from onepass._report import printable
from onepass.bench._charts import new_figure
from onepass.bench._models.contenders import OURS
from onepass.bench._models.contest import Result
from onepass.bench._models.tables import error_text, over_fastest

_WIN, _LOSS = "#4c78a8", "#d62728"


class Bar(NamedTuple):
    case: str
    speed_up: float
    remark: str


def bars(result: Result) -> Iterator[Bar]:
    """One for each case, on the most threads."""
    model, _, file = printable(result.model).split("/", 1)[-1].partition(":")
    for case, by_threads in result.times.items():
        peer, ratios = over_fastest(by_threads[max(by_threads)])
        remark = f"{median(ratios):.2f} over {peer}"
        if peer in result.errors:
            ours, theirs = (error_text(result.errors[name]) for name in (OURS, peer))
            remark += f" (error {ours} against {theirs})"
        yield Bar(f"{model}{file and ' in ONNX'}: {case}", median(ratios), remark)


def draw(results: Sequence[Result], machine: str, path: Path) -> None:
    rows = [bar for result in results for bar in bars(result)]
    title = f"onepass's speed over the fastest peer in each case. {machine}"
    figure = new_figure(10, 1 + 0.19 * len(rows), title)
    axes = figure.subplots()
    for place, (_, speed_up, remark) in enumerate(rows):
        axes.barh(place, speed_up - 1, left=1, height=0.7, color=_WIN if speed_up >= 1 else _LOSS)
        axes.text(max(speed_up, 1) * 1.02, place, remark, va="center", fontsize=7)
    axes.set_yticks(range(len(rows)), [row.case for row in rows], fontsize=7, parse_math=False)
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.set_xscale("log")
    speed_ups = [1, *(row.speed_up for row in rows)]
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"], fontsize=7)
    axes.set(xlim=(min(speed_ups) / 1.1, max(speed_ups) * 4), ylim=(len(rows) - 0.4, -0.6))
    axes.minorticks_off()
    figure.savefig(path, dpi=100)
