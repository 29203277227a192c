"""`onepass demo`."""

import argparse
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.table import Table

import onepass
from onepass import _machine, _timing
from onepass._fuse_command import require_onnx
from onepass._report import printable
from onepass.bench._case import all_benchmarks
from onepass.bench._report import microseconds, new_table
from onepass.bench._runner import Method, run_case

_OPERATORS = {
    "add_rms_norm_dynamic_quant": "add + RMSNorm + quantize",
    "layer_norm": "LayerNorm",
    "group_norm + silu, channels-first": "GroupNorm + SiLU",
    "LSTM, batch 1": "LSTM",
    "bias_gate_gelu": "bias + GELU + gate",
}
"""The benchmarks of the five operators."""


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments."""
    add = parser.add_argument
    add("model", nargs="?", type=Path, help="an ONNX file (default: a small random encoder)")
    add("--inputs", type=Path, metavar="FILE", help="an .npz file for it (default: made up)")
    parser.set_defaults(run=_run)


def _speed_up(peers: Iterable[str], ours: str) -> str:
    """From the times as they are printed, so that a reader can check it."""
    return f"{min(map(float, peers)) / float(ours):.2f}x"


def _show_model(console: Console, options: argparse.Namespace, folder: Path) -> None:
    import onnx

    from onepass.bench._demo import encoder, model
    from onepass.onnx._model import storage
    from onepass.onnx._runtime import inputs

    if options.model:
        source, title = options.model, printable(options.model)
        given = inputs.read(options.inputs, storage.load(source).proto)[0] if options.inputs else {}
        batches = {"given inputs" if given else "made-up inputs": given}
    else:
        onnx.save(encoder.build(), source := folder / "encoder.onnx")
        title = f"A random BERT-like encoder of {encoder.LAYERS} layers"
        batches = encoder.batches()
    figures, report = model.compare(source, batches, onepass.get_num_threads(), folder)
    table = new_table("", [""], ["MB", "error", *(f"{name}, ms" for name in batches)])
    times = {}
    for name, (size, error, seconds) in figures.items():
        times[name] = [f"{1e3 * each:.3g}" if each < 1 else f"{1e3 * each:.0f}" for each in seconds]
        percent = "?" if math.isnan(error) else f"{error:.2%}"
        table.add_row(name, f"{size / 1e6:.1f}", percent, *times[name])
    ours = times.pop(model.OURS)
    ratios = map(_speed_up, zip(*times.values(), strict=True), ours)
    table.add_row("over the faster peer", "", "", *ratios, style="bold")
    console.print(f"{title}: {report.int8_share:.0%} of it is now int8.")
    console.print(table)
    console.print("A padded batch is timed with --skip-padding, which gives zeros at its padding.")
    for note in report.notes:
        console.print(printable(note))


def _operators() -> Table:
    method = Method(["onnxruntime"], [onepass.get_num_threads()], rounds=5, duration=0.02)
    benchmarks = {benchmark.name: benchmark for benchmark in all_benchmarks()}
    table = new_table("", ["", "shape"], ["ONNX Runtime", "onepass", "speed-up"])
    for name, label in _OPERATORS.items():
        shape = benchmarks[name].shapes[0]
        (result,) = run_case((benchmarks[name], shape, "float32"), method)
        theirs, ours = map(microseconds, (result.peers["onnxruntime"], result.ours))
        table.add_row(label, "x".join(map(str, shape)), theirs, ours, _speed_up([theirs], ours))
    return table


def _run(options: argparse.Namespace) -> None:
    require_onnx("demo")
    if options.inputs and not options.model:
        raise ValueError("--inputs is for a model of your own")
    _timing.keep_freed_memory()
    console, machine = Console(markup=False, emoji=False, highlight=False), _machine.describe()
    console.print(f"{machine['processor']}, {machine['target']}, {machine['threads']} threads")
    with tempfile.TemporaryDirectory() as folder:
        _show_model(console, options, Path(folder))
    console.print("The five operators in float32, in microseconds.")
    console.print(_operators())
