"""`onepass fuse`, and what it shares with `onepass quantize`."""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onepass import _files
from onepass._report import Report, printable

_HOW_TO_LOAD = (
    "Its session needs our library: InferenceSession(path, onepass.onnx.session_options())."
)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, help="an ONNX model")
    add("output", type=Path, help="where to write the new one")
    add("--check", action="store_true", help="run both, and print their difference and times")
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


def read_arrays(path: Path) -> dict[str, Any]:
    """In this machine's byte order, which is all that ONNX Runtime reads."""
    with path.open("rb") as file:
        try:
            arrays = dict(np.load(file).items())
            return {k: a.astype(a.dtype.newbyteorder("="), copy=False) for k, a in arrays.items()}
        except Exception as error:  # Each layer of the format has errors of its own.
            raise ValueError(f"{path} is not an .npz file of arrays, or is damaged") from error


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
    if options.check and options.output.exists() and options.output.samefile(options.input):
        raise ValueError("--check needs the original, so the output must be another file")


def rewrite(
    options: argparse.Namespace, label: str, change: Callable[[Any], Report], *read: Path | None
) -> int:
    """Reads the model, has `change` edit it, and writes it. `read` are other files to keep."""
    from onepass.onnx._model import storage
    from onepass.onnx._runtime import check

    source, target = options.input, options.output
    _check_arguments(options)
    given = read_arrays(options.inputs) if options.inputs else {}
    stored = storage.load(source)
    data_files = stored.data_files()
    for file in filter(None, (*data_files, options.inputs, *read)):
        if target.exists() and file.exists() and target.samefile(file):
            raise ValueError(f"cannot write {target}: it holds weights or inputs that were given")
    report = change(stored)
    is_ours = any(node.domain == "ai.onepass" for node in stored.nodes())

    def approve(draft: Path) -> None:
        report.notes += check.prove_loadable(draft, source, is_replacing=target.exists())

    size = storage.save(stored, target, approve, split=bool(data_files))
    print(report)
    print(printable(f"Wrote {target}.{f' {_HOW_TO_LOAD}' * is_ours}"), flush=True)
    if not options.check:
        return 0
    sizes = sum(file.stat().st_size for file in (source, *data_files)), size
    return check.run(source, target, label, given, sizes, options.tolerance, report)


def _run(options: argparse.Namespace) -> int:
    require_onnx("fuse")
    from onepass.onnx._fuse.fuse import fuse_in_place

    return rewrite(
        options,
        "fused",
        lambda stored: fuse_in_place(stored, options.quantize, options.skip_padding),
    )
