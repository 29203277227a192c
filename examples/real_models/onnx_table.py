"""Prints nodes fused, agreement and latency against fully optimized stock ONNX Runtime.

python examples/real_models/onnx_table.py [model ...]
"""

import argparse
import collections
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import onepass.onnx
import silero
import workloads
from onepass import _timing
from onepass.onnx._runtime.sessions import open_session, quiet_options
from speech import speak

Case = tuple[str, Path, dict[str, Any]]


def silero_vad(_: Path) -> Iterator[Case]:
    chunk = speak("Hello there.")[None, 2000:2576].astype(np.float32)
    inputs = {"input": chunk, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    yield "silero-vad, one chunk", silero.data_file("silero_vad.onnx"), inputs
    chunks = np.resize(speak("Hello there."), (100, 576)).astype(np.float32)
    inputs = {"input": chunks} | dict.fromkeys("hc", np.zeros((1, 1, 128), np.float32))
    yield (
        "silero-vad's sequence model, 100 chunks",
        silero.data_file("silero_vad_16k_sequence.onnx"),
        inputs,
    )


def minilm(_: Path) -> Iterator[Case]:
    name = "Xenova/all-MiniLM-L6-v2"
    for batch, length in ((1, 16), (8, 128)):
        ids = workloads.tokens("sentence-transformers/all-MiniLM-L6-v2", batch, length).numpy()
        inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        yield (
            f"{name}, {batch}x{length} tokens",
            Path(hf_hub_download(name, "onnx/model.onnx")),
            inputs,
        )


def kokoro(_: Path) -> Iterator[Case]:
    name, random = "onnx-community/Kokoro-82M-v1.0-ONNX", np.random.default_rng(0)
    inputs = {
        "input_ids": np.pad(random.integers(43, 69, (1, 24)), ((0, 0), (1, 1))),
        "style": 0.1 * random.standard_normal((1, 256), np.float32),
        "speed": np.ones(1, np.float32),
    }
    label = f"{name}, 24 seeded phonemes and a seeded style"
    yield label, Path(hf_hub_download(name, "onnx/model.onnx")), inputs


def exported(workload: workloads.Workload, folder: Path) -> Iterator[Case]:
    path = folder / "exported.onnx"
    torch.onnx.export(workload.model, workload.inputs, path, input_names=["x"], verbose=False)
    yield f"our export of {workload.label}", path, {"x": workload.inputs[0].numpy()}


MODELS: dict[str, Callable[[Path], Iterator[Case]]] = {
    "silero_vad": silero_vad,
    "minilm": minilm,
    "kokoro": kokoro,
    "flan_t5": lambda folder: exported(workloads.flan_t5(encoder=True), folder),
    "vae_decoder": lambda folder: exported(workloads.vae_decoder(), folder),
}


def differences(stock: Path, fused: Path, inputs: dict[str, Any]) -> list[str]:
    """The relative distance from the stock model of the fused one, and of itself unoptimized."""
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected, *others = (
        onnxruntime.InferenceSession(path, options).run(None, inputs)[0]
        for path, options in (
            (stock, None),
            (fused, onepass.onnx.session_options()),
            (stock, plain),
        )
    )
    return [f"{np.linalg.norm(y - expected) / np.linalg.norm(expected):.0e}" for y in others]


def row(case: Case, folder: Path) -> str:
    label, path, inputs = case
    fused, report = onepass.onnx.fuse(path)
    onnx.save(fused, folder / "fused.onnx")
    counts = collections.Counter(entry.kind for entry in report.fused)
    nodes = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
    cells = [label, nodes]
    for threads in (1, onepass.get_num_threads()):
        calls = {
            name: partial(open_session(file, quiet_options(threads)).run, None, inputs)
            for name, file in (("stock", path), ("fused", folder / "fused.onnx"))
        }
        before, after = map(statistics.median, _timing.interleave(calls, 21, 0.1).values())
        cells += [f"{1e3 * before:.4g}", f"**{before / after:.2f}**"]
    return f"| {' | '.join(cells + differences(path, folder / 'fused.onnx', inputs))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="model", help=", ".join(MODELS))
    names = parser.parse_args().models or MODELS
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}")
    print(
        "| Model | Nodes | Stock on 1 thread, ms | Speed-up | On all, ms | Speed-up | Difference |"
        " Unoptimized |"
    )
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for case in MODELS[name](Path(folder)):
                print(row(case, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
