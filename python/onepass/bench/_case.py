"""What a file in `_operators` declares."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onepass._reference import Values

Shape = tuple[int, ...]
Function = Callable[..., Any]


class Random:
    """Seeded inputs of one type."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self._generator = np.random.default_rng(0)

    def normal(self, *shape: int, mean: float = 0.0, deviation: float = 1.0) -> Values:
        """Normally distributed values."""
        values = self._generator.standard_normal(shape, dtype=np.float32) * deviation + mean
        return values.astype(self.dtype)


@dataclass(frozen=True)
class Problem:
    """One computation, as each contender spells it.

    Each function takes `inputs` and then `weights` by position, and returns an array or a tuple.
    """

    inputs: Mapping[str, Values]
    weights: Mapping[str, Values]
    """Inputs that a peer may treat as constants."""
    ours: Function
    check: Callable[..., None]
    """Takes our outputs, and raises AssertionError if they break the contract."""
    numpy: Function
    """Gets 16-bit arrays widened to float32; the runner rounds its results."""
    torch: Callable[[Any], Sequence[Function]]
    """Takes the torch module, and returns the forms to try, eagerly and compiled."""
    onnx: Sequence[str]
    """Graph bodies to try, in ONNX's text syntax. They define out0, out1 and so on."""


@dataclass(frozen=True)
class Benchmark:
    """One row of the results."""

    name: str
    problem: Callable[[Random, Shape], Problem]
    shapes: Sequence[Shape]
    """The first is the one that `--quick` runs."""
    targets: Mapping[str, float]
    """The speed-up to reach, by type."""
    quick: bool = True


def float_targets(float32: float, half: float) -> dict[str, float]:
    """Targets for the three float types."""
    return {"float32": float32, "float16": half, "bfloat16": half}


def all_benchmarks() -> Iterator[Benchmark]:
    """The BENCHMARKS of every module in `_operators`."""
    package = importlib.import_module("onepass.bench._operators")
    for module in pkgutil.iter_modules(package.__path__):
        yield from importlib.import_module(f"{package.__name__}.{module.name}").BENCHMARKS
