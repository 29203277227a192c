"""Checks and times the contenders on one model."""

import math
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onepass import _core, _timing
from onepass._report import printable
from onepass.bench._models.contenders import (
    ALL_OURS,
    CALIBRATED,
    MEMORY,
    ONNX,
    OURS,
    PYTORCH,
    Build,
    Runner,
    prefilled,
)
from onepass.bench._models.engines import ENGINES
from onepass.bench._models.workloads import NEW_TOKENS, Case, Workload

PEERS = [name for name in (*PYTORCH, *ONNX, *ENGINES) if name not in ALL_OURS]
_INT4_ERRORS = 10
"""So many times the error that int8 may have."""
_HOPELESS = 5
"""A peer that takes this many times as long as the float model is not run any further."""


@dataclass
class Result:
    model: str
    metric: str
    errors: dict[str, float] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    times: dict[str, dict[int, dict[str, list[float]]]] = field(default_factory=dict)
    """The seconds of each round, by case, threads and contender."""
    absent: dict[str, str] = field(default_factory=dict)
    """The peers that did not finish, each with the reason."""


def _call(runner: Runner, case: Case) -> Callable[[], Any] | None:
    if case.job and runner.module is not None:
        return case.job.in_pytorch(runner.module)
    if case.job:
        return partial(case.job.in_batches, runner.forward)
    return runner.generation(case) if case.generates else partial(runner.forward, case.inputs)


def _reading(model: Any, case: Case, threads: int) -> Callable[[], Any]:
    """The quickest loop over as many bytes as a case's steps read: the weights, and the cache."""
    products = (m for m in model.modules() if not isinstance(m, torch.nn.Embedding))
    weights = [p for module in products for p in module.parameters(recurse=False)]
    chosen = getattr(model.config, "num_experts_per_tok", 1)
    layers = prefilled(model, case)[1].layers
    size = sum(p.nbytes * chosen // len(p) if p.dim() == 3 else p.nbytes for p in weights)
    size += sum(getattr(each, "nbytes", 0) or 2 * each.keys.nbytes for each in layers)
    run = 16  # The loop takes so many bytes at a time for each that it is told of.
    loops = [_core.Roofline(size // (run * count), [run] * count, []) for count in (1, 4)]
    forms = [partial(loop.run, threads, False, ahead) for loop in loops for ahead in (False, True)]
    return partial(min(forms, key=lambda form: _second_call(partial(form, 4))), NEW_TOKENS)


def _second_call(call: Callable[[], Any] | None) -> float:
    if call is None:
        return math.nan
    call()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class _Contest:
    def __init__(self, workload: Workload, folder: Path, peers: Collection[str]) -> None:
        self.workload, self.result = workload, Result(workload.name, workload.metric.name)
        own = ONNX if isinstance(workload.model, Path) else PYTORCH
        self.stock, self.rivals = next(iter(own)), [name for name in own if name in PEERS]
        self.builds: dict[str, Build] = {}
        for name, contender in (own | ENGINES).items():
            if name in (*peers, self.stock, *ALL_OURS):
                (folder / name).mkdir()
                if build := self.attempt(name, partial(contender, workload, folder / name)):
                    self.builds[name] = build

    def attempt(self, name: str, step: Callable[[], Any]) -> Any:
        """A peer that fails leaves the contest, and the table says why."""
        try:
            return step()
        except Exception as error:
            if name in (self.stock, *ALL_OURS):
                raise
            is_missing = isinstance(error, ModuleNotFoundError)
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            self.leave(name, printable(f"{error}" if is_missing else f"it failed with {cause}"))
            return None

    def leave(self, name: str, reason: str) -> None:
        self.result.absent[name] = reason
        self.builds.pop(name, None)

    def check(self, name: str, runner: Runner, exact: Sequence[Any]) -> None:
        metric, samples = self.workload.metric, self.workload.samples
        self.result.sizes[name], errors = runner.size, []
        for expected, inputs in zip(exact, samples, strict=True):
            # One at a time, as an engine's next call may write over its result.
            if (found := runner.forward(inputs)) is None:
                return
            errors.append(metric.errors(expected, found, inputs).ravel())
        error = self.result.errors[name] = float(np.concatenate(errors).mean())
        limit = metric.limit * (_INT4_ERRORS if self.workload.weights == "int4" else 1)
        if name in ALL_OURS and not error <= limit:
            raise AssertionError(f"{name} is wrong on {self.workload.name}: {metric.name} {error}")

    def run(self, threads: int, rounds: int, tell: Callable[[str], None]) -> None:
        torch.set_num_threads(threads)
        cases, runners = self.workload.cases, {}
        is_first = not self.result.errors
        stock = self.builds[self.stock](threads)
        exact = [stock.forward(inputs) for inputs in self.workload.samples if is_first]
        stock_time = _second_call(_call(stock, cases[0]))

        def enter(name: str) -> None:
            runner = stock if name == self.stock else self.builds[name](threads)
            slowdown = _second_call(_call(runner, cases[0])) / stock_time
            if slowdown > _HOPELESS and name in PEERS:
                self.leave(name, f"it takes {slowdown:.0f} times as long as the float model")
                return
            for case in cases[1:] if rounds else ():
                if not (case.job or case.resumes) and (call := _call(runner, case)):
                    call()
            if is_first:
                self.check(name, runner, exact)
            runners[name] = runner

        for name in list(self.builds):
            if is_first or name != CALIBRATED:
                tell(f"preparing {name} on {threads} threads")
                self.attempt(name, partial(enter, name))
        # Calibration changes no work, so it is not timed.
        runners.pop(CALIBRATED, None)
        for case in cases if rounds else ():
            tell(f"timing {case.name} on {threads} threads")
            calls = {name: call for name, own in runners.items() if (call := _call(own, case))}
            for call in calls.values() if case.job or case.resumes else ():
                call()
            if case.resumes:
                calls[MEMORY] = _reading(runners[OURS].module, case, threads)
            times = _timing.interleave(calls, rounds, 0.2, [n for n in self.rivals if n in calls])
            self.result.times.setdefault(case.name, {})[threads] = times


def compete(
    workload: Workload,
    peers: Collection[str],
    threads: Sequence[int],
    rounds: int,
    tell: Callable[[str], None],
) -> Result:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        tell("converting")
        contest = _Contest(workload, Path(folder), peers)
        for count in sorted(threads, reverse=True):
            contest.run(count, rounds, tell)
    return contest.result
