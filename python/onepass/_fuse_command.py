"""`onepass fuse`."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from onepass import _files


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments."""
    add = parser.add_argument
    add("input", type=Path, help="an ONNX model")
    add("output", type=Path, help="where to write the fused one")
    add("--quantize", choices=["int8"], help="for LSTM and GRU nodes")
    add("--check", action="store_true", help="run both, and print their difference and times")
    add("--inputs", type=Path, metavar="FILE", help="an .npz file for --check (default: made up)")
    parser.set_defaults(run=_run)


def _read_inputs(path: Path) -> dict[str, Any]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an .npz file of arrays") from error


def _run(options: argparse.Namespace) -> None:
    try:
        from onepass.onnx import _check, _fuse, _storage
    except ModuleNotFoundError as error:
        raise ValueError(f"fuse needs {error.name}: pip install 'onepass[onnx]'") from error

    source, target = options.input, options.output
    _files.check_writable(target)
    if options.inputs and not options.check:
        raise ValueError("--inputs is for --check")
    if options.check and target.exists() and target.samefile(source):
        raise ValueError("--check needs the original, so the output must be another file")
    given = _read_inputs(options.inputs) if options.inputs else {}
    model = _storage.load(source)
    report = _fuse.fuse_in_place(model, options.quantize)
    _storage.save(model, target)
    print(report, flush=True)
    if options.check:
        result = _check.compare(source, target, given)
        for name, difference in result.differences.items():
            print(name, difference)
        before, after = 1e3 * result.before, 1e3 * result.after
        print(f"original {before:.3f} ms, fused {after:.3f} ms ({result.ratio:.2f}x)")
