"""Trains a bidirectional LSTM twice from one seed, stock and fused, and plots loss against time.

It learns to fill in hidden letters in sentences of mixed lengths. `torchrun --nproc-per-node 2`
runs it on two processes.
"""

import argparse
import os
import re
import time
from pathlib import Path
from pydoc_data import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, distributed, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import onepass.torch

HIDDEN, BATCH = 0, 32


class Filler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, 32), nn.Linear(256, 256)
        self.lstm = nn.LSTM(32, 128, bidirectional=True)

    def forward(self, text: PackedSequence) -> Any:
        states, _ = self.lstm(PackedSequence(self.embedding(text.data), *text[1:]))
        return self.head(states.data)


def sentences(path: Path | None) -> list[Tensor]:
    """As bytes. Without a file they come from Python's reference manual."""
    text = path.read_text(encoding="utf-8-sig") if path else " ".join(topics.topics.values())
    parts = (part.encode() for part in re.split(r"(?<=[.!?]) ", " ".join(text.split())))
    found = [torch.tensor(list(part)) for part in parts if 20 <= len(part) <= 160]
    if not found:
        raise SystemExit(f"{path} has no sentence of 20 to 160 bytes")
    return found


def train(data: list[Tensor], steps: int, *, fused: bool) -> tuple[list[float], list[float]]:
    """Returns the seconds and the loss at each step."""
    torch.manual_seed(0)
    model: nn.Module = Filler()
    if fused:
        onepass.torch.fuse(model)
    if distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(distributed.get_rank())
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    start, seconds, losses = time.perf_counter(), [], []
    for _ in range(steps):
        batch = [data[index] for index in torch.randint(len(data), (BATCH,)).tolist()]
        text = pack_sequence(batch, enforce_sorted=False)
        is_hidden = torch.rand(len(text.data)) < 0.15
        logits = model(PackedSequence(text.data.masked_fill(is_hidden, HIDDEN), *text[1:]))
        loss = nn.functional.cross_entropy(logits[is_hidden], text.data[is_hidden])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return seconds, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    data = sentences(options.text)
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    runs = {name: train(data, options.steps, fused=name == "fused") for name in ("stock", "fused")}
    if distributed.is_initialized():
        distributed.destroy_process_group()
    if os.environ.get("RANK", "0") != "0":
        return
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, (seconds, losses) in runs.items():
        axes.plot(seconds, losses, label=name)
        print(f"{name}: {seconds[-1]:.1f} s, loss from {losses[0]:.4f} to {losses[-1]:.4f}")
    gaps = [abs(a - b) for a, b in zip(*(losses[:20] for _, losses in runs.values()), strict=True)]
    print(f"In the first {len(gaps)} steps, the losses differ by at most {max(gaps):.1e}.")
    axes.set(xlabel="seconds", ylabel="loss")
    axes.legend()
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
