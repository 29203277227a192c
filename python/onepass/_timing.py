"""Timing calls so that they do not disturb each other."""

import ctypes
import gc
import itertools
import math
import platform
import statistics
import time
from collections.abc import Callable, Collection, Mapping

Call = Callable[[], object]

_LONG_CALL = 0.05
"""Seconds after which a call has long since warmed the caches and the threads by itself."""


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, so that page faults do not hide the kernels."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def wait_until_idle() -> None:
    """Sleeps until the last contender's threads have stopped spinning."""
    for _ in range(250):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _repeat(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in itertools.repeat(None, count):
        call()
    return (time.perf_counter() - start) / count


def seconds_per_call(call: Call, duration: float) -> float:
    """Warms up the caches and the threads, then times calls for about `duration` seconds."""
    wait_until_idle()
    gc.disable()
    try:
        count = 1
        while (estimate := _repeat(call, count)) * count < duration / 8:
            count *= 2
        if estimate > _LONG_CALL:
            return estimate
        return _repeat(call, max(1, round(duration / estimate)))
    finally:
        gc.enable()


def interleave(
    calls: Mapping[str, Call], rounds: int, duration: float, rivals: Collection[str] = ()
) -> dict[str, list[float]]:
    """Times every call once a round, each round starting with another.

    One of `rivals` drops out once it has taken 2.5 times as long as the fastest of them, or 1.5
    times as long in each of three rounds.
    """
    names = list(calls)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(seconds_per_call(calls[name], duration))
        best = min((statistics.median(times[name]) for name in rivals), default=math.inf)
        limit = best * (2.5 if index < 2 else 1.5)
        names = [name for name in names if name not in rivals or min(times[name]) < limit]
    return times
