"""The results of whole models, as Markdown."""

import statistics
from collections.abc import Collection, Iterator, Sequence

from onepass._report import printable
from onepass.bench._models.contenders import ALL_OURS, MEMORY, OURS
from onepass.bench._models.contest import Result
from onepass.bench._models.engines import ENGINES
from onepass.bench._report import markdown_table


def over_fastest(
    times: dict[str, list[float]], left_out: Collection[str] = ()
) -> tuple[str, list[float]]:
    """The fastest peer, and its time over ours in each round."""
    peers = (name for name in times if name not in (*ALL_OURS, MEMORY, *left_out))
    peer = min(peers, key=lambda name: statistics.median(times[name]))
    return peer, [theirs / ours for theirs, ours in zip(times[peer], times[OURS], strict=False)]


def error_text(error: float) -> str:
    return f"{error:.2g}" if error > 1e-9 else "0"


def _speed_up(times: dict[str, list[float]], left_out: Collection[str]) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    _, ratios = over_fastest(times, left_out)
    low, _, high = statistics.quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3
    return f"**{statistics.median(ratios):.2f}** ({low:.2f}-{high:.2f})"


def _share(times: dict[str, list[float]]) -> str:
    ratios = [read / ours for read, ours in zip(times.get(MEMORY, ()), times[OURS], strict=False)]
    return f"{statistics.median(ratios):.0%}" if ratios else ""


def _rows(result: Result, columns: Sequence[dict[str, list[float]]]) -> Iterator[list[str]]:
    for name, size in result.sizes.items():
        error = result.errors.get(name)
        times = [f"{1e3 * statistics.median(c[name]):.1f}" if name in c else "" for c in columns]
        yield [
            name,
            "" if error is None else error_text(error),
            f"{size / 1e6:.0f}",
            *times,
        ]
    if columns:
        yield ["Speed-up in the framework", "", "", *(_speed_up(c, ENGINES) for c in columns)]
    if columns and result.sizes.keys() & ENGINES.keys():
        yield ["Speed-up over all", "", "", *(_speed_up(c, ()) for c in columns)]
    if any(MEMORY in c for c in columns):
        yield ["Our share of the bandwidth", "", "", *map(_share, columns)]


def markdown(result: Result) -> str:
    columns = {
        f"{case} on {threads}, ms": times
        for case, by_threads in result.times.items()
        for threads, times in sorted(by_threads.items())
    }
    header = ["", result.metric, "MB", *columns]
    table = markdown_table(header, _rows(result, [*columns.values()]), 1).rstrip()
    absent = [f"{name} is left out: {reason}." for name, reason in result.absent.items()]
    return "\n\n".join([f"### {printable(result.model)}", table, *absent])
