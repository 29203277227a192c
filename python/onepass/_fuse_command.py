"""`onepass fuse`, and what it shares with `onepass quantize`."""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from onepass import _files
from onepass._report import Report, printable

if TYPE_CHECKING:
    from onepass.onnx._model.storage import Stored

_HOW_TO_LOAD = (
    "Its session needs our library: InferenceSession(path, onepass.onnx.session_options())."
)


def add_shared_arguments(parser: argparse.ArgumentParser, given: str = "an ONNX model") -> None:
    add = parser.add_argument
    add("input", type=Path, help=given)
    add("output", type=Path, help="where to write the new one")
    add("--check", action="store_true", help="run both, and write nothing if they differ")
    add("--inputs", type=Path, metavar="FILE", help="an .npz file for --check (default: made up)")
    add("--tolerance", type=float, metavar="ERROR", help="the relative error that --check allows")


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments."""
    add_shared_arguments(parser)
    parser.add_argument("--quantize", choices=["int8"], help="for LSTM and GRU nodes")
    parser.add_argument(
        "--skip-padding", action="store_true", help="run an encoder on its real tokens alone"
    )
    parser.set_defaults(run=_run)


def require_onnx(command: str) -> None:
    for name in ("onnx", "onnx_ir", "onnxruntime"):
        if importlib.util.find_spec(name) is None:
            raise ValueError(f"{command} needs {name}: pip install 'onepass[onnx]'")


def _check_arguments(options: argparse.Namespace) -> None:
    _files.check_writable(options.output)
    for name in ("inputs", "tolerance"):
        if getattr(options, name) is not None and not options.check:
            raise ValueError(f"--{name} is for --check")
    if options.tolerance is not None and not options.tolerance >= 0:
        raise ValueError(f"--tolerance must be 0 or more, got {options.tolerance}")
    if (
        options.output.exists()
        and options.input.exists()
        and options.output.samefile(options.input)
    ):
        raise ValueError(f"cannot write {options.output}: it is the original; name another file")
    if options.check and options.input.is_fifo():
        raise ValueError(f"--check reads {options.input} again, so it must be a file")


class _Rejected(Exception):
    """The check has spoken against the draft."""


def rewrite(
    options: argparse.Namespace,
    label: str,
    change: Callable[["Stored"], Report],
    *read: Path | None,
) -> int:
    """Reads the model, has `change` edit it, and writes it. `read` are other files to keep."""
    from onepass.onnx._model import storage
    from onepass.onnx._runtime import check, inputs, loading

    source, target = options.input, options.output
    _check_arguments(options)
    stored = storage.load(source)
    given, notes = inputs.read(options.inputs, stored.proto) if options.inputs else ({}, [])
    data_files = stored.data_files()
    for file in filter(None, (*data_files, options.inputs, *read)):
        if target.exists() and file.exists() and target.samefile(file):
            raise ValueError(f"cannot write {target}: it holds weights or inputs that were given")
    report = change(stored)
    is_ours = any(node.domain == "ai.onepass" for node in stored.nodes())
    status, verdict = check.PASSED, ""

    def approve(draft: Path) -> None:
        nonlocal status, verdict
        report.notes += notes + loading.prove_loadable(draft, source, is_replacing=target.exists())
        print(report, flush=True)
        if options.check:
            old, new = (source, *data_files), draft.parent.iterdir()
            sizes = sum(f.stat().st_size for f in old), sum(f.stat().st_size for f in new)
            status, verdict = check.run(
                source, draft, label, given, sizes, options.tolerance, report
            )
        if status == check.FAILED or (status == check.UNDECIDED and target.exists()):
            raise _Rejected

    try:
        storage.save(stored, target, approve, split=bool(data_files))
    except _Rejected:
        print(printable(f"{target} was {'left as it was' if target.exists() else 'not written'}."))
    else:
        print(printable(f"Wrote {target}.{f' {_HOW_TO_LOAD}' if is_ours else ''}"))
    if verdict:
        print(printable(verdict))
    return status


def _run(options: argparse.Namespace) -> int:
    require_onnx("fuse")
    from onepass.onnx._fuse.fuse import fuse_in_place

    return rewrite(
        options,
        "fused",
        lambda stored: fuse_in_place(stored, options.quantize, options.skip_padding),
    )
