"""Prints whole-model latency and agreement in PyTorch: stock against fused, eager and compiled.

python examples/real_models/torch_table.py [--eager] [model ...]
"""

import argparse
import copy
import statistics
from functools import partial
from typing import Any

import torch
import transformers

import onepass.torch
import workloads
from onepass import _timing

MODELS = ["flan_t5", "minilm", "smollm2", "wav2vec2", "vae_decoder", "ragged_lstm"]


def row(label: str, mode: str, stock: Any, fused: Any, inputs: Any) -> str:
    calls = {"stock": partial(stock, *inputs), "fused": partial(fused, *inputs)}
    expected, found = (call() for call in calls.values())
    before, after = _timing.interleave(calls, 31, 0.05).values()
    low, ratio, high = statistics.quantiles(a / b for a, b in zip(before, after, strict=True))
    error = float((found - expected).abs().max() / expected.abs().max())
    times = " | ".join(f"{1e3 * statistics.median(samples):.0f}" for samples in (before, after))
    return f"| {label} | {mode} | {times} | **{ratio:.2f}** ({low:.2f}-{high:.2f}) | {error:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="model", help=", ".join(MODELS))
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _timing.keep_freed_memory()
    print("| Model | Mode | Stock, ms | Fused, ms | Speed-up | Difference |")
    for name in options.models or MODELS:
        label, stock, inputs = getattr(workloads, name)()
        fused = copy.deepcopy(stock)
        onepass.torch.fuse(fused)
        print(row(label, "eager", stock, fused, inputs), flush=True)
        if not options.eager:
            torch.compiler.reset()
            # As in a process without onepass, the stock model's LSTM stays outside the graph.
            untraced: Any = torch._dynamo.config.patch(allow_rnn=False)
            alone = untraced(partial(torch.compile(stock)))
            print(
                row("", "compiled", alone, torch.compile(fused, backend="onepass"), inputs),
                flush=True,
            )


if __name__ == "__main__":
    with torch.no_grad():
        main()
