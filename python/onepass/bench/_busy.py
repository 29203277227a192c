"""All threads against one, while other programs keep cores busy."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import onepass
from onepass.bench._case import Case, Random, Shape
from onepass.bench._peers import Call, as_arrays

PROGRAMS = range(4)
"""How many busy programs run beside each timing."""

_WINDOW = 0.04
"""Seconds: several of the scheduler's time slices."""
_BUSY_LOOP = "import os\nprint(flush=True)\nwhile os.getppid() == {parent}: sum(range(100_000))"


@dataclass(frozen=True)
class Scaling:
    """One case, beside each count of `PROGRAMS`."""

    benchmark: str
    shape: Shape
    dtype: str
    threads: int
    alone: list[float]
    """Mean seconds on one thread."""
    ratios: list[float]
    """That over the mean on all threads."""


@contextlib.contextmanager
def _busy_program() -> Iterator[None]:
    """It also ends by itself, if this process is killed."""
    command = [sys.executable, "-c", _BUSY_LOOP.format(parent=os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
        try:
            if not (program.stdout and program.stdout.readline()):
                raise OSError("a busy program did not start")
            yield
        finally:
            program.kill()


def _mean_seconds(call: Call, threads: Sequence[int], rounds: int) -> list[float]:
    """A mean counts the rare long stalls, which a median would hide."""
    seconds, calls = [0.0] * len(threads), [0] * len(threads)
    for _ in range(rounds):
        for index, count in enumerate(threads):
            onepass.set_num_threads(count)
            start = time.perf_counter()
            while (elapsed := time.perf_counter() - start) < _WINDOW:
                call()
                calls[index] += 1
            seconds[index] += elapsed
    return [total / count for total, count in zip(seconds, calls, strict=True)]


def measure(cases: Sequence[Case], threads: int, rounds: int) -> list[Scaling]:
    """Checks every case, and times it on an idle machine before any program starts."""
    calls = []
    for benchmark, shape, dtype in cases:
        problem = benchmark.problem(Random(dtype), shape)
        calls.append(partial(problem.ours, *problem.inputs.values(), *problem.weights.values()))
        problem.check(*as_arrays(calls[-1]()))
    results = [Scaling(b.name, shape, dtype, threads, [], []) for b, shape, dtype in cases]
    with contextlib.ExitStack() as stack:
        stack.callback(onepass.set_num_threads, None)
        for programs in PROGRAMS:
            if programs:
                stack.enter_context(_busy_program())
            for call, result in zip(calls, results, strict=True):
                alone, together = _mean_seconds(call, (1, threads), rounds)
                result.alone.append(alone)
                result.ratios.append(alone / together)
    return results
