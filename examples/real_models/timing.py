"""Runs a stock model and a fused one in turn, and times the operators that differ."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

import onepass.torch

ROUNDS = 5


class Stopwatch:
    """Adds up the time spent in the functions that it wraps."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.running = False

    def __call__(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self.running, start = True, time.perf_counter()
        result = function(*args, **options)
        self.seconds += time.perf_counter() - start
        self.running = False
        return result


@contextmanager
def timed(model: Any, names: Sequence[str], times: list[float]) -> Iterator[None]:
    """Appends the time spent in the named modules, less their matrix products and convolutions."""
    blocks, products = Stopwatch(), Stopwatch()

    def in_product(forward: Any) -> Any:
        return lambda *args: products(forward, *args) if blocks.running else forward(*args)

    def in_block(forward: Any) -> Any:
        return lambda *args: blocks(forward, *args)

    with ExitStack() as patches:
        for kind in (torch.nn.Linear, torch.nn.Conv1d):
            patches.enter_context(mock.patch.object(kind, "forward", in_product(kind.forward)))
        for module in map(model.get_submodule, names):
            patches.enter_context(mock.patch.object(module, "forward", in_block(module.forward)))
        yield
    times.append(blocks.seconds - products.seconds)


def compare(stock: Any, run: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Fuses a copy, prints the median times of both, and returns their results."""
    ours = copy.deepcopy(stock)
    report = onepass.torch.fuse(ours)
    print("  " + str(report).replace("\n", "\n  "))
    fused = [entry.name for entry in report.fused]
    outermost = [name for name in fused if name.rpartition(".")[0] not in fused]
    results = run(stock), run(ours)
    inside: tuple[list[float], ...] = ([], [])
    whole: tuple[list[float], ...] = ([], [])
    for _ in range(ROUNDS):
        for index, model in enumerate((stock, ours)):
            with timed(model, outermost, inside[index]):
                run(model)
            (total := Stopwatch())(run, model)
            whole[index].append(total.seconds)
    for label, times in (("in these operators", inside), ("whole model", whole)):
        before, after = (1e3 * statistics.median(samples) for samples in times)
        print(
            f"  {label:19} stock {before:7.2f} ms, onepass {after:7.2f} ms ({before / after:.2f}x)"
        )
    return results


def load(kind: Any, name: str) -> Any:
    return kind.from_pretrained(name, dtype=torch.float32).eval()
