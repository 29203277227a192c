"""`onepass bench`."""

import argparse
import dataclasses
import importlib.util
import json
import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

import onepass
from onepass import _files, _machine, _timing
from onepass.bench import _busy, _charts, _report, _sweep
from onepass.bench._case import Case, Shape, all_benchmarks
from onepass.bench._peers import PEERS
from onepass.bench._runner import Method, Result, run_case


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _shape(text: str) -> Shape:
    return tuple(map(positive, text.split("x")))


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments."""
    add = parser.add_argument
    add(
        "operators",
        nargs="*",
        metavar="operator",
        help="names or patterns such as '*norm' (default: all)",
    )
    add("--quick", action="store_true", help="small cases, few rounds and no torch.compile")
    add("--sweep", action="store_true", help="a grid of shapes for each operator, as heat maps")
    add("--busy", action="store_true", help="all threads over one, beside 0 to 3 busy programs")
    add("--shape", type=_shape, action="append", help="such as 64x1024, instead of the listed ones")
    add("--dtype", action="append", help="only this type")
    add("--threads", type=positive, action="append", help="default: 1 and all")
    add("--peer", choices=list(PEERS), action="append", help="default: all that are installed")
    add("--onednn", type=Path, metavar="PROGRAM", help="add oneDNN, through bench/onednn's program")
    add("--rounds", type=positive, help="default: 9, or 3 with --quick")
    add(
        "--stock-allocator",
        action="store_true",
        help="leave page faults on fresh outputs in the times",
    )
    add("--json", type=Path, metavar="FILE", help="write the results as JSON")
    add("--markdown", type=Path, metavar="FILE", help="write the results as Markdown tables")
    add("--plot", type=Path, metavar="FILE", help="draw the results as .png, .svg or .pdf")
    parser.set_defaults(run=_run)


def _cases(options: argparse.Namespace) -> list[Case]:
    benchmarks = list(all_benchmarks(sweep=options.sweep))
    for pattern in options.operators:
        if not any(fnmatchcase(benchmark.name, pattern) for benchmark in benchmarks):
            raise ValueError(
                f"no operator matches {pattern!r}; there are: "
                + "; ".join(b.name for b in benchmarks)
            )
    if options.operators:
        benchmarks = [
            b for b in benchmarks if any(fnmatchcase(b.name, p) for p in options.operators)
        ]
    elif options.quick:
        benchmarks = [b for b in benchmarks if b.quick]
    cases = [
        (benchmark, shape, dtype)
        for benchmark in benchmarks
        for shape in options.shape
        or benchmark.shapes[: 1 if options.quick or options.busy else None]
        for dtype in benchmark.goals
        if not options.dtype or dtype in options.dtype
    ]
    if not cases:
        raise ValueError(f"none of these operators runs in {' or '.join(options.dtype)}")
    for benchmark, shape, _ in cases:
        if len(shape) != len(benchmark.shapes[0]):
            raise ValueError(
                f"{benchmark.name} takes a --shape like {'x'.join(map(str, benchmark.shapes[0]))}"
            )
    return cases


def _method(options: argparse.Namespace) -> Method:
    for name in options.peer or []:
        if not PEERS[name].installed():
            raise ValueError(f"the peer {name} needs {' and '.join(PEERS[name].packages)}")
    installed = [
        name
        for name, peer in PEERS.items()
        if peer.installed() and not (options.quick and name == "compile")
    ]
    if options.sweep and len(installed) > 1:
        installed.remove("numpy")
    if options.onednn and not shutil.which(options.onednn.absolute()):
        raise ValueError(f"--onednn takes a program, but {options.onednn} is none")
    return Method(
        peers=options.peer or installed,
        threads=options.threads or sorted({1, onepass.get_num_threads()}),
        rounds=options.rounds or (3 if options.quick else 9),
        duration=0.005 if options.quick else 0.01 if options.sweep else 0.02,
        onednn=options.onednn,
    )


def check_outputs(options: argparse.Namespace) -> None:
    paths = [path for path in (options.json, options.markdown, options.plot) if path]
    for path in paths:
        _files.check_writable(path)
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("--json, --markdown and --plot must name different files")
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {options.plot}")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install 'onepass[plot]'")


def sparing_old_files(options: argparse.Namespace) -> argparse.Namespace:
    """The options for results that are not complete, which only go to new files."""
    paths = {name: getattr(options, name) for name in ("json", "markdown", "plot")}
    spared = {name: None for name, path in paths.items() if path and path.exists()}
    return argparse.Namespace(**vars(options) | spared)


def _swept(cases: Sequence[Case], method: Method, run: _sweep.Run) -> Iterator[list[Result]]:
    panels: dict[tuple[str, str], list[Case]] = {}
    for case in cases:
        panels.setdefault((case[0].name, case[2]), []).append(case)
    for panel in panels.values():
        yield from _sweep.run_panel(panel, method, run)


def _measure(
    cases: Sequence[Case], method: Method, *, sweep: bool
) -> tuple[list[Result], list[str]]:
    """The results, and why the other cases have none."""
    console = Console(stderr=True)
    failures: list[str] = []

    def run(case: Case, method: Method) -> list[Result]:
        progress.update(task, description=case[0].name, refresh=True)
        try:
            return run_case(case, method)
        except AssertionError as error:
            failures.append(str(error))
            return []

    runs = _swept(cases, method, run) if sweep else (run(case, method) for case in cases)
    results: list[Result] = []
    # Redrawn only between cases, so that no thread of its own runs during the timing.
    with Progress(console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task(cases[0][0].name, total=len(cases))
        for more in runs:
            results += more
            progress.advance(task)
    return results, failures


def _print(*parts: object) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 120
    console.print(*parts)


def _write(path: Path, text: str) -> None:
    with _files.replacing(path) as temporary:
        temporary.write_text(text)


def _run_busy(options: argparse.Namespace, cases: Sequence[Case], method: Method) -> None:
    if options.sweep or options.plot or options.onednn:
        raise ValueError("--busy does not go with --sweep, --plot or --onednn")
    if max(method.threads) == 1:
        raise ValueError("--busy compares several threads with one: give --threads 2 or more")
    results = _busy.measure(cases, max(method.threads), method.rounds)
    machine = _machine.describe()
    table, page = _report.busy_tables(results)
    _print(table, f"{machine['processor']}, {machine['target']}")
    if options.json:
        document = {"machine": machine, "results": list(map(dataclasses.asdict, results))}
        _write(options.json, json.dumps(document, indent=1, default=str) + "\n")
    if options.markdown:
        _write(options.markdown, page)


def _run(options: argparse.Namespace) -> None:
    cases, method = _cases(options), _method(options)
    check_outputs(options)
    if not options.stock_allocator:
        _timing.keep_freed_memory()
    if options.busy:
        _run_busy(options, cases, method)
        return
    results, failures = _measure(cases, method, sweep=options.sweep)
    wanted = sparing_old_files(options) if failures else options
    if results:
        _publish(wanted, cases, method, results, failures)
    if failures:
        spared = (
            [] if wanted == options else ["The files of an earlier run were left as they were."]
        )
        raise AssertionError("\n".join([*failures, *spared]))


def _publish(
    options: argparse.Namespace,
    cases: Sequence[Case],
    method: Method,
    results: Sequence[Result],
    failures: Sequence[str],
) -> None:
    machine = _machine.describe()
    peers = [*method.peers, *["onednn"] * bool(method.onednn)]
    title = f"{machine['processor']}, {machine['target']}; peers: {', '.join(peers)}"
    if failures:
        title += f"; left out for a failed check: {len(failures)}"
    listed = [r for r in results if r.ratio < 1] if options.sweep else results
    _print(*_report.case_tables(listed), _report.summary_table(results), title)
    if options.json:
        document = {
            "machine": machine,
            "method": dataclasses.asdict(method) | {"stock_allocator": options.stock_allocator},
            "results": [dataclasses.asdict(result) for result in results],
            "failures": failures,
        }
        _write(options.json, json.dumps(document, indent=1, default=str) + "\n")
    if options.markdown:
        page = _report.sweep_markdown if options.sweep else _report.markdown
        _write(options.markdown, page(results, title))
    if options.plot:
        with _files.replacing(options.plot) as path:
            if options.sweep:
                _charts.heat_maps(results, {b.name: b.axes for b, _, _ in cases}, title, path)
            else:
                _charts.bars(results, title, path)
