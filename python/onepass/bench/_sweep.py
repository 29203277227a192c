"""Many shapes, each timed briefly, and those that come close timed again in full."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from onepass.bench import _peers
from onepass.bench._case import Case
from onepass.bench._runner import Method, Result

Run = Callable[[Case, Method], list[Result]]


def _is_close(result: Result) -> bool:
    """Whether noise, or a peer compiled for this very shape, could turn the result."""
    return result.ratio < 1.05 or result.peers.get("compile", math.inf) < 1.3 * result.ours


def _rivals(result: Result) -> list[str]:
    """The Python peers that took under twice as long as the fastest of them."""
    times = {name: time for name, time in result.peers.items() if name != "onednn"}
    return [name for name, time in times.items() if time < 2 * min(times.values())]


def run_panel(cases: Sequence[Case], method: Method, run_case: Run) -> Iterator[list[Result]]:
    """Yields each case's results. The cases are the shapes of one benchmark in one type."""
    brief = dataclasses.replace(method, rounds=3, duration=method.duration / 4, any_shape=True)
    if "compile" in method.peers:
        _peers.forget_compiled()
    close = []
    # The first shape decides whether torch.compile uses threads, so it is the largest.
    for case in sorted(cases, key=lambda case: -math.prod(case[1])):
        results = run_case(case, brief)
        if again := [result for result in results if _is_close(result)]:
            close.append((case, results, again))
        else:
            yield results
    for case, results, again in close:
        rivals = [name for name in method.peers if any(name in _rivals(r) for r in again)]
        full = dataclasses.replace(method, peers=rivals, threads=[r.threads for r in again])
        yield [result for result in results if result not in again] + run_case(case, full)
