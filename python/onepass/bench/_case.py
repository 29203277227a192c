"""What a file in `_operators` declares."""

import importlib
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onepass import _core
from onepass._reference import Values

Shape = tuple[int, ...]
Function = Callable[..., Any]


class Random:
    """Seeded inputs of one type. For int8 they are float32, and the problem quantizes them."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self._generator = np.random.default_rng(0)

    def normal(self, *shape: int, mean: float = 0.0, deviation: float = 1.0) -> Values:
        """Normally distributed values."""
        values = self._generator.standard_normal(shape, dtype=np.float32) * deviation + mean
        return values.astype("float32" if self.dtype == "int8" else self.dtype)

    def uniform(self, low: float, high: float, *shape: int) -> Values:
        """Uniformly distributed values, as float32."""
        return self._generator.uniform(low, high, shape).astype(np.float32)


class Products(NamedTuple):
    """What bounds a problem made of matrix products."""

    multiply_adds: int
    int8: bool
    weight_bytes: int
    passes: int
    """How often the weights must be read."""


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
    onnx_weights: Mapping[str, Values] = field(default_factory=dict)
    """More constants, for contenders that do not take their weights at each call."""
    onnx_shapes: Mapping[str, Shape] = field(default_factory=dict)
    """Outputs that a graph gives with other axes, but in the same memory order."""
    compiled: Callable[[Any], Sequence[Function]] | None = None
    """The forms to compile, where they are not those of `torch`."""
    products: Products | None = None
    stand_in: Function | None = None
    """A like call of ours, whose outputs the peers produce because they lack these."""


@dataclass(frozen=True)
class Benchmark:
    """One row of the results."""

    name: str
    problem: Callable[[Random, Shape], Problem]
    shapes: Sequence[Shape]
    """The first is the one that `--quick` runs."""
    goals: Mapping[str, float]
    """The speed-up to reach, by type."""
    quick: bool = True
    onednn: str | None = None
    """The operator's name in bench/onednn."""
    axes: Mapping[str, int] = field(default_factory=lambda: {"rows": 0, "width": 1})
    """What a heat map shows downwards and across, and their places in a shape."""


Case = tuple[Benchmark, Shape, str]
"""A benchmark, a shape and a type."""


def label(case: Case) -> str:
    """How messages name a case."""
    benchmark, shape, dtype = case
    return f"{benchmark.name} {'x'.join(map(str, shape))} {dtype}"


def float_goals(float32: float, half: float) -> dict[str, float]:
    """Goals for the three float types."""
    return {"float32": float32, "float16": half, "bfloat16": half}


def peer_weight_bits() -> int:
    """8, or 7 on x86 without VNNI, where ONNX Runtime's sums of 8 saturate. Both cost the same."""
    return 8 if {"avx_vnni", "avx512_vnni", "neon"} & {*_core.supported_instruction_sets()} else 7


def per_channel_int8(weights: Values, axis: int) -> tuple[Values, Values]:
    """Symmetric quantized values for ONNX Runtime, and a scale for each line along `axis`."""
    scale = np.abs(weights).max(axis, keepdims=True) / np.float32(2 ** (peer_weight_bits() - 1) - 1)
    return np.rint(weights / scale).astype(np.int8), scale.squeeze(axis)


def swept(*dtypes: str) -> dict[str, float]:
    """The goal of every swept case."""
    return dict.fromkeys(dtypes, 0.95)


def row_grid(most: int = 2**24, multiple: int = 1) -> list[Shape]:
    """The swept rows and widths, up to so many elements."""
    widths = [-(-w // multiple) * multiple for w in (16, 35, 128, 511, 2048, 12289, 131072, 2**20)]
    return [(n, width) for n in (1, 7, 64, 1024, 2**16) for width in widths if n * width <= most]


def checked_rows(shape: Shape) -> slice:
    """All rows, or evenly spaced ones with a few million elements."""
    step = max(1, math.prod(shape) >> 21)
    return slice((shape[0] - 1) % step, None, step)


def all_benchmarks(*, sweep: bool = False) -> Iterator[Benchmark]:
    """The BENCHMARKS, or the SWEEPS, of every module in `_operators`."""
    package = importlib.import_module("onepass.bench._operators")
    for module in pkgutil.iter_modules(package.__path__):
        operator = importlib.import_module(f"{package.__name__}.{module.name}")
        yield from operator.SWEEPS if sweep else operator.BENCHMARKS
