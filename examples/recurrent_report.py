"""Prints the recurrent layers' int8 error beside the peers', and how a call scales.

pip install '.[peers]'
python examples/recurrent_report.py
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import onepass
from onepass import _timing
from onepass.bench._case import Random, peer_weight_bits
from onepass.bench._operators.recurrent import BENCHMARKS
from onepass.bench._peers import PEERS, Setting, as_arrays, to_torch
from onepass.bench._recurrent import Layer


def int8_errors(kind: str, shape: tuple[int, ...], loudness: float) -> list[str]:
    """The error in y of all sequences but the first, whose input is `loudness` times as large."""
    benchmark = next(b for b in BENCHMARKS if b.name == f"{kind}, full batch")
    problem = benchmark.problem(Random("int8"), shape)
    arrays = list(problem.inputs.values())
    arrays[0][:, 0] *= loudness
    exact = problem.numpy(*(array.astype(np.float64) for array in arrays))[0]
    arguments = [to_torch(array) for array in arrays]
    setting = Setting(problem, arguments, as_arrays(problem.ours(*arguments)), 1)
    peers = ["eager", "onnxruntime"] if kind == "LSTM" else ["eager"]
    results = [setting.outputs, *(next(PEERS[peer].forms(setting))() for peer in peers)]
    errors = [np.abs(as_arrays(result)[0] - exact)[:, 1:] for result in results]
    return [f"{np.sqrt(np.mean(error**2)):.1e}, {error.max():.1e}" for error in errors]


def ratio(first: Callable[[], Any], second: Callable[[], Any]) -> float:
    times = _timing.interleave({"first": first, "second": second}, 9, 0.1)
    return statistics.median(a / b for a, b in zip(times["first"], times["second"], strict=True))


def scaling(shape: Sequence[int]) -> list[str]:
    steps, batch, width, units, directions = shape
    random = Random("float32")
    layer = Layer("LSTM", random, width, units, directions).ours(None)
    long = random.normal(10 * steps, batch, width)
    x = long[:steps]
    cells = [f"{ratio(partial(layer, long), partial(layer, x)):.1f}"]
    return cells + [
        str(onepass.plan(layer, a.shape, "float32").scratch_bytes // 1024) for a in (x, long)
    ]


def main() -> None:
    _timing.keep_freed_memory()
    print("int8 error in y (root mean square, largest)")
    print(f"ONNX Runtime's weights have {peer_weight_bits()} bits on this CPU")
    print("| Layer | TxBxIxHxD | First sequence | onepass | PyTorch | ONNX Runtime |")
    for kind in ("LSTM", "GRU"):
        for loudness in (1, 100):
            errors = int8_errors(kind, (100, 16, 256, 256, 1), loudness)
            print(f"| {kind} | 100x16x256x256x1 | times {loudness} | {' | '.join(errors)} |")
    print("\nfloat32 LSTM")
    print("| TxBxIxHxD | Time at 10T | Scratch KiB | at 10T |")
    for shape in (
        (100, 1, 128, 128, 1),
        (100, 1, 512, 512, 1),
        (200, 1, 640, 256, 2),
        (100, 16, 256, 256, 1),
    ):
        print(f"| {'x'.join(map(str, shape))} | {' | '.join(scaling(shape))} |")


if __name__ == "__main__":
    with torch.no_grad():
        main()
