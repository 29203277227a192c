"""Checks and times one case."""

import importlib
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import onepass
from onepass import _core, _timing
from onepass._reference import wide
from onepass.bench import _onednn
from onepass.bench._case import Case, Problem, Random, Shape, label
from onepass.bench._peers import PEERS, Call, Setting, as_arrays, to_torch


@dataclass(frozen=True)
class Method:
    """How to measure."""

    peers: Sequence[str]
    threads: Sequence[int]
    rounds: int
    duration: float
    onednn: Path | None = None
    """The program that times us against oneDNN."""
    any_shape: bool = False
    """A brief look: torch.compile keeps one kernel for all shapes, and no roofline is timed."""


@dataclass(frozen=True)
class Result:
    """One case at one thread count. Times are medians, in seconds."""

    benchmark: str
    shape: Shape
    dtype: str
    threads: int
    target: float
    ours: float
    floor: float | None
    """The roofline's best time. This name and `target` are keys of the JSON file."""
    peers: dict[str, float]
    best_peer: str
    ratio: float
    """The median over rounds of the best peer's time over ours."""
    quartiles: tuple[float, float]
    ours_in_cpp: float | None = None
    """What oneDNN's time is compared with."""


def check_peer(name: str, call: Call, setting: Setting) -> None:
    """A loose comparison, which only shows that the peer computes the same things."""
    products = setting.problem.products
    # PyTorch's int8 layers round a whole batch to 7 bits with one scale.
    share = 0.2 if products and products.int8 else 0.05
    for theirs, ours in zip(as_arrays(call()), setting.outputs, strict=True):
        if theirs.shape != ours.shape or theirs.dtype != ours.dtype:
            raise AssertionError(
                f"{name} gives {theirs.dtype}{theirs.shape}, not {ours.dtype}{ours.shape}"
            )
        sample = wide(ours.flat[:65536])
        if not np.abs(wide(theirs.flat[:65536]) - sample).max() <= share * np.abs(sample).max():
            raise AssertionError(f"{name} computes something else")


def _fastest(calls: Iterable[Call], duration: float) -> Call | None:
    forms = {str(index): call for index, call in enumerate(calls)}
    if len(forms) < 2:
        return next(iter(forms.values()), None)
    times = _timing.interleave(forms, 3, duration / 2, forms)
    return forms[min(forms, key=lambda name: min(times[name]))]


def _rooflines(setting: Setting, duration: float) -> Iterator[Call]:
    """Loops that move the same bytes in several ways, or do the same products."""
    counts, either = {1, setting.threads}, (False, True)
    if products := setting.problem.products:
        run = 16  # The loop takes so many bytes at a time for each that it is told of.
        weights = [
            _core.Roofline(products.weight_bytes // (run * streams), [run] * streams, [])
            for streams in (1, 4)
        ]
        for threads in counts:
            reads = (
                partial(loop.run, threads, False, prefetch, products.passes)
                for loop, prefetch in itertools.product(weights, either)
            )
            limits: tuple[Call, Call | None] = (
                partial(_core.spend_multiply_adds, threads, products.multiply_adds, products.int8),
                _fastest(reads, duration),
            )
            yield max(filter(None, limits), key=lambda call: _timing.seconds_per_call(call, 0.01))
        return
    arrays = (setting.problem.inputs.values(), setting.outputs)
    elements = max(array.size for array in setting.outputs)
    roofline = _core.Roofline(
        elements, *([a.nbytes // elements for a in group] for group in arrays)
    )
    for threads, stream, prefetch in itertools.product(counts, either, either):
        yield partial(roofline.run, threads, stream, prefetch, 1)


def _bound(setting: Setting, duration: float, roofline: float, ours: float) -> float | None:
    """A loop slower than the kernel bounds nothing. If it was disturbed, more tries mend that."""
    retries = (call for _ in range(3) for call in _rooflines(setting, duration))
    times = itertools.chain([roofline], (_timing.seconds_per_call(c, duration) for c in retries))
    return next((time for time in times if time <= ours), None)


def _contenders(setting: Setting, method: Method) -> dict[str, Call]:
    forms = {} if method.any_shape else {"roofline": list(_rooflines(setting, method.duration))}
    for name in method.peers:
        forms[name] = list(PEERS[name].forms(setting))
        for call in forms[name]:
            check_peer(name, call, setting)
    best = {name: _fastest(calls, method.duration) for name, calls in forms.items()}
    return {name: call for name, call in best.items() if call is not None}


def run_case(case: Case, method: Method) -> list[Result]:
    """Gives a result for each thread count."""
    benchmark, shape, dtype = case
    problem = benchmark.problem(Random(dtype), shape)
    arguments = [*problem.inputs.values(), *problem.weights.values()]
    try:
        if not any("torch" in PEERS[name].packages for name in method.peers):
            return list(_measure(case, problem, arguments, method))
        # With gradients on, PyTorch's recurrent layers keep what a backward pass would need.
        with importlib.import_module("torch").no_grad():
            return list(_measure(case, problem, [to_torch(array) for array in arguments], method))
    except AssertionError as error:
        raise AssertionError(f"{label(case)}: {error}") from error
    finally:
        onepass.set_num_threads(None)


def _compare(times: Mapping[str, list[float]], peer: str) -> list[float]:
    """The median and the quartiles of the peer's time over ours, round by round."""
    ratios = [theirs / ours for theirs, ours in zip(times[peer], times["ours"], strict=False)]
    return [float(value) for value in np.percentile(ratios, [50, 25, 75])]


def _measure(
    case: Case, problem: Problem, arguments: Sequence[Any], method: Method
) -> Iterator[Result]:
    benchmark, shape, dtype = case
    ours = partial(problem.ours, *arguments)
    outputs = as_arrays(ours())
    problem.check(*outputs)
    wanted = as_arrays(problem.stand_in(*arguments)) if problem.stand_in else outputs
    for threads in method.threads:
        onepass.set_num_threads(threads)
        if not isinstance(arguments[0], np.ndarray):
            importlib.import_module("torch").set_num_threads(threads)
        if any(a.tobytes() != b.tobytes() for a, b in zip(as_arrays(ours()), outputs, strict=True)):
            raise AssertionError(f"the result changes at {threads} threads")
        setting = Setting(problem, arguments, wanted, threads, method.any_shape)
        calls = _contenders(setting, method) | {"ours": ours}
        rivals = [name for name in method.peers if name in calls]
        if not rivals:
            raise AssertionError(f"{' and '.join(method.peers)} cannot run it: add a peer")
        times = _timing.interleave(calls, method.rounds, method.duration, rivals)
        medians = {name: statistics.median(samples) for name, samples in times.items()}
        floor = None
        if "roofline" in times:
            floor = _bound(setting, method.duration, min(times["roofline"]), medians["ours"])
        peers = {name: medians[name] for name in rivals}
        best = min(peers, key=peers.__getitem__)
        comparisons, ours_in_cpp = {best: _compare(times, best)}, None
        if method.onednn and benchmark.onednn:
            _timing.wait_until_idle()
            times = _onednn.times(method.onednn, case, threads, method.rounds, method.duration)
            ours_in_cpp, peers["onednn"] = (statistics.median(times[n]) for n in ("ours", "onednn"))
            comparisons["onednn"] = _compare(times, "onednn")
        best = min(comparisons, key=comparisons.__getitem__)
        ratio, low, high = comparisons[best]
        yield Result(
            benchmark.name,
            shape,
            dtype,
            threads,
            benchmark.goals[dtype],
            medians["ours"],
            floor,
            peers,
            best,
            ratio,
            (low, high),
            ours_in_cpp,
        )


@dataclass(frozen=True)
class Summary:
    """One benchmark and one class of types, over its shapes and thread counts."""

    benchmark: str
    types: str
    ratios: list[float]
    target: float

    @property
    def mean(self) -> float:
        """The geometric mean."""
        return statistics.geometric_mean(self.ratios)


def speed_up_over(results: Sequence[Result]) -> str:
    """A heading. NumPy has none of these operators, so alone it is no peer."""
    if all(result.peers.keys() == {"numpy"} for result in results):
        return "Speed-up over NumPy (install PyTorch or ONNX Runtime for a real peer)"
    return "Speed-up over the fastest peer"


def summarize(results: Sequence[Result]) -> list[Summary]:
    """Geometric means, with float16 and bfloat16 together."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        types = "16-bit" if result.dtype.endswith("16") else result.dtype
        groups.setdefault((result.benchmark, types), []).append(result)
    return [
        Summary(*key, [r.ratio for r in group], group[0].target) for key, group in groups.items()
    ]
