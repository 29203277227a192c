"""Runs a stock model and a rewired one in turn, and times the operators that differ."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

ROUNDS = 5


class Stopwatch:
    """Adds up the time spent in the functions that it wraps."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **options)
        self.seconds += time.perf_counter() - start
        return result


class Side(NamedTuple):
    """One model, with the clock of its operators."""

    model: Any
    clock: Stopwatch


def compare(stock: Side, ours: Side, run: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Runs both models in turn, prints the median times, and returns their results."""
    results = run(stock.model), run(ours.model)
    inside: tuple[list[float], ...] = ([], [])
    whole: tuple[list[float], ...] = ([], [])
    for _ in range(ROUNDS):
        for index, side in enumerate((stock, ours)):
            side.clock.seconds, total = 0.0, Stopwatch()
            total(run, side.model)
            inside[index].append(side.clock.seconds)
            whole[index].append(total.seconds)
    for label, times in (("in these operators", inside), ("whole model", whole)):
        before, after = (1e3 * statistics.median(samples) for samples in times)
        print(
            f"  {label:19} stock {before:7.2f} ms, onepass {after:7.2f} ms ({before / after:.2f}x)"
        )
    return results


def load(kind: Any, name: str) -> Side:
    return Side(kind.from_pretrained(name, dtype=torch.float32).eval(), Stopwatch())
