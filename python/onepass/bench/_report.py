"""Results as tables."""

import itertools
from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table

from onepass.bench._busy import PROGRAMS, Scaling
from onepass.bench._runner import Result, Summary, speed_up_over, summarize


def microseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f}" if seconds < 1e-4 else f"{seconds * 1e6:.0f}"


def new_table(title: str, labels: Sequence[str], figures: Sequence[str]) -> Table:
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
            tables[result.benchmark] = new_table(
                f"{result.benchmark} (microseconds)",
                ["shape", "type"],
                ["threads", "roofline", "ours", *peers, "speed-up", "quartiles"],
            )
        times = [result.floor, result.ours, *map(result.peers.get, peers)]
        tables[result.benchmark].add_row(
            "x".join(map(str, result.shape)),
            result.dtype,
            str(result.threads),
            *map(microseconds, times),
            f"{result.ratio:.2f}",
            "{:.2f}-{:.2f}".format(*result.quartiles),
            style="red" if result.ratio < 1 else None,
        )
    return list(tables.values())


def _summary_cells(row: Summary) -> list[str]:
    return [
        row.benchmark,
        row.types,
        f"{row.mean:.2f}",
        f"{min(row.ratios):.2f}",
        f"{row.target:g}",
    ]


def summary_table(results: Sequence[Result]) -> Table:
    """The geometric mean of each benchmark."""
    table = new_table(speed_up_over(results), ["operator", "type"], ["mean", "least", "goal"])
    for row in summarize(results):
        table.add_row(*_summary_cells(row))
    return table


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int) -> str:
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _best_peer(result: Result) -> str:
    text = f"{result.best_peer} {microseconds(result.peers[result.best_peer])}"
    if result.best_peer == "onednn":
        text += f" for our {microseconds(result.ours_in_cpp)} in C++"
    return text


def _speed_up(result: Result) -> str:
    return "**{:.2f}** ({:.2f}-{:.2f})".format(result.ratio, *result.quartiles)


def markdown(results: Sequence[Result], title: str) -> str:
    """The summary and every case, as a page of the manual."""
    summary = (
        [*_summary_cells(r), "" if r.mean >= r.target and min(r.ratios) >= 1 else "missed"]
        for r in summarize(results)
    )
    page = f"# Benchmark results\n\nWritten by `onepass bench --markdown`. {title}.\n"
    page += "Times are in microseconds; a speed-up is followed by its quartiles.\n\n"
    page += f"## {speed_up_over(results)}\n\n"
    page += markdown_table(["Operator", "Type", "Mean", "Least", "Goal", ""], summary, 2)
    for name, group in itertools.groupby(results, lambda result: result.benchmark):
        cases: dict[tuple[str, str], list[str]] = {}
        threads: dict[int, None] = {}
        for r in group:
            threads[r.threads] = None
            cases.setdefault(("x".join(map(str, r.shape)), r.dtype), []).extend(
                [
                    microseconds(r.ours),
                    microseconds(r.floor),
                    _best_peer(r),
                    _speed_up(r),
                ]
            )
        header = ["Shape", "Type"]
        for count in threads:
            header += [f"{count} thread{'s' * (count > 1)}", "Roofline", "Best peer", "Speed-up"]
        rows = ([*case, *figures] for case, figures in cases.items())
        page += f"\n## {name}\n\n{markdown_table(header, rows, 2)}"
    return page


def sweep_markdown(results: Sequence[Result], title: str) -> str:
    """The summary of a sweep and the cases under their goal, as a page of the manual."""
    summary = ([*_summary_cells(row)[:-1], str(len(row.ratios))] for row in summarize(results))
    misses = [
        [
            r.benchmark,
            r.dtype,
            "x".join(map(str, r.shape)),
            str(r.threads),
            *map(microseconds, (r.ours, r.floor)),
            _best_peer(r),
            _speed_up(r),
        ]
        for r in results
        if r.ratio < r.target
    ]
    page = f"# Sweep\n\nWritten by `onepass bench --sweep --markdown`. {title}.\n\n"
    page += f"## {speed_up_over(results)}\n\n"
    page += markdown_table(["Operator", "Type", "Mean", "Least", "Cases"], summary, 2)
    page += f"\n## Under {results[0].target}: {len(misses)} of {len(results)} cases\n"
    if misses:
        header = [
            "Operator",
            "Type",
            "Shape",
            "Threads",
            "Ours",
            "Roofline",
            "Best peer",
            "Speed-up",
        ]
        page += "\nTimes are in microseconds; a speed-up is followed by its quartiles.\n\n"
        page += markdown_table(header, misses, 3)
    return page


def busy_tables(results: Sequence[Scaling]) -> tuple[Table, str]:
    """For the terminal, and as Markdown."""
    labels = ["Operator", "Shape", "Type"]
    figures = [
        "1 thread, microseconds",
        *(f"{count} busy" if count else "Idle" for count in PROGRAMS),
    ]
    rows = [
        [r.benchmark, "x".join(map(str, r.shape)), r.dtype, microseconds(r.alone[0])]
        + [f"{ratio:.2f}" for ratio in r.ratios]
        for r in results
    ]
    table = new_table(f"The speed of {results[0].threads} threads over one", labels, figures)
    for row in rows:
        table.add_row(*row)
    return table, markdown_table(labels + figures, rows, len(labels))
