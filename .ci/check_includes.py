"""Checks that the C++ includes go down the layers of docs/architecture.md, and form no circle."""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

_BELOW_CPU = {"onepass", "base", "runtime"}

MAY_INCLUDE = {
    "onepass": set(),
    "base": {"onepass"},
    "runtime": {"onepass", "base"},
    "schema": {"onepass", "base"},
    "cpu/simd": _BELOW_CPU,
    "cpu/rows": _BELOW_CPU | {"cpu/simd"},
    "cpu/gemm": _BELOW_CPU | {"cpu/simd", "schema"},
    "bindings/python": _BELOW_CPU
    | {"schema", "cpu/roofline", "cpu/program", "cpu/cache", "cpu/linear"},
    "bindings/onnxruntime": _BELOW_CPU | {"schema"},
    "bindings/mindspore": _BELOW_CPU | {"schema"},
}


def _is_allowed(folder: str, other: str) -> bool:
    if folder == other:
        return True
    if folder in MAY_INCLUDE:
        return other in MAY_INCLUDE[folder]
    # An operator's folder, which may also build on another operator.
    return folder.startswith("cpu/") and (other in {*_BELOW_CPU, "schema"} or other[:4] == "cpu/")


def _includes(root: Path) -> Iterator[tuple[str, str]]:
    for top in (root / "include", root / "src"):
        for path in sorted([*top.rglob("*.h"), *top.rglob("*.cc")]):
            for header in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
                if not header.startswith("hwy/"):
                    yield path.relative_to(top).as_posix(), header


def faults(root: Path) -> Iterator[str]:
    files: dict[str, set[str]] = defaultdict(set)
    folders: dict[str, set[str]] = defaultdict(set)
    for file, header in _includes(root):
        folder, other = file.rpartition("/")[0], header.rpartition("/")[0]
        if not _is_allowed(folder, other):
            yield f"{file} must not include {header}"
        files[file].add(header)
        folders[folder] |= {other} - {folder}
    for graph in (files, folders):
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield f"a circle of includes: {' <- '.join(error.args[1])}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).parents[1])) or None)
