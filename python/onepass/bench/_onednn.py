"""oneDNN as a peer. It is called from C++, and so are we: bench/onednn times both."""

import json
import subprocess
from pathlib import Path

from onepass.bench._case import Case


def times(
    program: Path, case: Case, threads: int, rounds: int, duration: float
) -> dict[str, list[float]]:
    """Seconds a call in each round, under "ours" and "onednn"."""
    benchmark, shape, dtype = case
    arguments = [benchmark.onednn, "x".join(map(str, shape)), dtype, threads, rounds, duration]
    command = [program.absolute(), *map(str, arguments), "--benchmark_format=json"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise AssertionError(done.stderr.strip() or f"{program} ended with {done.returncode}")
    samples: dict[str, list[float]] = {"ours": [], "onednn": []}
    for run in json.loads(done.stdout)["benchmarks"]:
        samples[run["name"].partition("/")[0]].append(run["real_time"] * 1e-6)
    return samples
