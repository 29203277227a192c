"""Quantizes an ONNX file with ONNX Runtime and with onepass, and compares them with the float."""

import logging
import math
import statistics
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onnxruntime.quantization import quantize_dynamic

from onepass import _timing
from onepass._report import Report
from onepass.bench._case import peer_weight_bits
from onepass.onnx._int8.quantize import quantize_in_place
from onepass.onnx._model import storage
from onepass.onnx._runtime import check, loading
from onepass.onnx._runtime.differences import difference
from onepass.onnx._runtime.inputs import Feed
from onepass.onnx._runtime.padding import real_positions
from onepass.onnx._runtime.sessions import RuntimeRefusal, open_session, quiet_options, refusals
from onepass.onnx._runtime.trials import Maker

FLOAT, THEIRS, OURS = "ONNX Runtime, float", "ONNX Runtime, int8", "onepass, int8"
Batches = Mapping[str, Feed]


class Figures(NamedTuple):
    size: int
    error: float
    """The largest relative error of the first output, over the batches and at real tokens."""
    seconds: list[float]
    """For each batch."""


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *storage.load(path).data_files()))


def _quantize_with_onnxruntime(source: Path, target: Path) -> None:
    """With the options that suit it best: a scale for each channel, and float embedding tables."""
    logging.disable(logging.WARNING)
    try:
        with refusals():
            quantize_dynamic(
                source.resolve(),
                target,
                op_types_to_quantize=["MatMul", "LSTM"],
                per_channel=True,
                reduce_range=peer_weight_bits() < 8,
            )
            open_session(target, quiet_options())
    finally:
        logging.disable(logging.NOTSET)


def _quantize(source: Path, folder: Path) -> tuple[dict[str, Path], Report]:
    files = {FLOAT: source, THEIRS: folder / "theirs.onnx", OURS: folder / "ours.onnx"}
    stored = storage.load(source)
    split = bool(stored.data_files())
    report = quantize_in_place(stored, None, (), True)

    def approve(draft: Path) -> None:
        report.notes += loading.prove_loadable(draft, source, is_replacing=False)

    storage.save(stored, files[OURS], approve, split=split)
    try:
        _quantize_with_onnxruntime(source, files[THEIRS])
    except RuntimeRefusal as error:
        report.notes.append(f"ONNX Runtime cannot quantize this model: {error}")
        del files[THEIRS]
    return files, report


def compare(
    source: Path, batches: Batches, threads: int, folder: Path
) -> tuple[dict[str, Figures], Report]:
    """Inputs that a batch lacks are made up. `folder` takes the quantized files."""
    files, report = _quantize(source, folder)
    sessions = {name: open_session(path, quiet_options(threads)) for name, path in files.items()}
    errors = dict.fromkeys(files, 0.0)
    seconds: dict[str, list[float]] = {name: [] for name in files}
    for given in batches.values():
        maker = Maker(storage.load(source), given)
        inputs, expected = check.first_run(sessions[FLOAT], maker, given)
        real = real_positions(files[OURS], [inputs])[0].get(sessions[FLOAT].get_outputs()[0].name)
        calls = {name: partial(session.run, None, inputs) for name, session in sessions.items()}
        for name, call in calls.items():
            with refusals():
                results = expected[0], call()[0]
            found = difference(*(each if real is None else each * real for each in results))
            errors[name] = math.nan if found.is_blank else max(errors[name], found.relative)
        for name, times in _timing.interleave(calls, 5, 0.1).items():
            seconds[name].append(statistics.median(times))
    return {n: Figures(_size(path), errors[n], seconds[n]) for n, path in files.items()}, report
