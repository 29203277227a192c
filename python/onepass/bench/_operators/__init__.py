"""One file for each operator. Each lists its rows in BENCHMARKS."""
