"""silero-vad's LSTM cell, streamed one chunk of speech at a time."""

import importlib.util
import statistics
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import onepass
from speech import RATE
from timing import Stopwatch

CHUNK = 512
Stream = Callable[[Sequence[Any]], list[Any]]


def data_file(name: str) -> Path:
    # Found without importing the package, which would set PyTorch to one thread.
    package = importlib.util.find_spec("silero_vad")
    if package is None or package.origin is None:
        raise SystemExit("this model comes with its package: pip install silero-vad")
    return Path(package.origin).parent / "data" / name


def load_model() -> Any:
    load = getattr(torch.jit, "load", None) or torch.jit._serialization.load
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        return load(data_file("silero_vad.jit"))._model


def features(model: Any, speech: Any) -> list[Any]:
    """The cell's input for each chunk, with a second of silence at each end."""
    samples = torch.nn.functional.pad(torch.as_tensor(speech).float(), (RATE, RATE))
    chunks = samples.unfold(0, model.context_size_samples + CHUNK, CHUNK)
    return list(model.encoder(model.run_extractors(chunks))[:, None, :, 0])


def stock_stream(cell: Any) -> Stream:
    def stream(steps: Sequence[Any]) -> list[Any]:
        state, outputs = None, []
        for x in steps:
            state = cell(x, state)
            outputs.append(state[0])
        return outputs

    return stream


def our_stream(cell: Any, quantize: str | None) -> Stream:
    bias = cell.bias_ih + cell.bias_hh
    layer = onepass.LSTM(cell.weight_ih, cell.weight_hh, bias, quantize=quantize)

    def stream(steps: Sequence[Any]) -> list[Any]:
        h, c, outputs = None, None, []
        for x in steps:
            _, h, c = layer(x, None, h, c)
            outputs.append(h)
        return outputs

    return stream


def run(speech: Any) -> bool:
    model = load_model()
    steps, cell = features(model, speech), model.decoder.rnn
    print(f"silero-vad: an LSTM cell, on {len(steps)} chunks of {1000 * CHUNK // RATE} ms")
    with_time_axis = [x[None] for x in steps]
    sides = {
        "stock": (stock_stream(cell), steps),
        "float32": (our_stream(cell, None), with_time_axis),
        "int8": (our_stream(cell, "int8"), with_time_axis),
    }
    times: dict[str, list[float]] = {name: [] for name in sides}
    speaking = {}
    for _ in range(15):
        for name, (stream, inputs) in sides.items():
            clock = Stopwatch()
            states = torch.cat(clock(stream, inputs)).reshape(len(steps), -1, 1)
            times[name].append(clock.seconds / len(steps))
            speaking[name] = model.decoder.decoder(states).flatten()
    stock, before = speaking.pop("stock"), statistics.median(times["stock"])
    print(f"  stock    {1e6 * before:5.1f} us a step; {int((stock > 0.5).sum())} chunks are speech")
    for name, ours in speaking.items():
        after = statistics.median(times[name])
        print(
            f"  {name:8} {1e6 * after:5.1f} us a step ({before / after:.2f}x); probabilities differ"
            f" by at most {float((ours - stock).abs().max()):.1e},"
            f" decisions in {int(((ours > 0.5) != (stock > 0.5)).sum())} chunks"
        )
    return bool((speaking["float32"] - stock).abs().max() < 1e-4)
