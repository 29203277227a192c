"""Loads two model files, runs them on the same inputs, and compares their results and times."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime

from onepass import _timing
from onepass._report import Report, printable, size_in_words
from onepass.onnx._model import storage
from onepass.onnx._runtime.padding import real_positions
from onepass.onnx._runtime.sessions import RuntimeRefusal, open_session, quiet_options, refusals

FAILED, UNDECIDED = 1, 3
"""Exit statuses. 2 is for a wrong command line."""
_RANDOM = ("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial")
_TOLERANCES = {"float32": 1e-4, "16 bits": 1e-2, "int8": 1e-1}
_LARGEST_MADE_UP = 2**26


def _refusal(path: Path) -> str:
    options = quiet_options()
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        open_session(path, options, folds=False)
    except RuntimeRefusal as error:
        return str(error).replace(f"Load model from {path} failed:", "")
    return ""


def prove_loadable(draft: Path, original: Path, *, is_replacing: bool) -> list[str]:
    """Raises ValueError unless ONNX Runtime loads the draft. Returns notes for the report.

    Nothing can be proved of a model with another library's nodes, so that only gets a new file.
    """
    if not (cause := _refusal(draft)):
        return []
    if not (before := _refusal(original)):
        raise ValueError(f"nothing was written, as ONNX Runtime cannot load the result: {cause}")
    stored = storage.load(original)
    known = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "ai.onepass"}
    known |= {function.domain for function in stored.proto.functions}
    foreign = sorted({node.domain for node in stored.nodes()} - known)
    if not (foreign and "is not a registered function/op" in cause):
        raise ValueError(f"nothing was written, as ONNX Runtime cannot load {original}: {before}")
    doubt = f"the model needs a library for {', '.join(foreign)}, so it could not be loaded"
    if is_replacing:
        raise ValueError(f"{doubt} to prove it: write it to a file that does not exist yet")
    return [f"Unproved: {doubt}."]


def _session(path: Path, threads: int, *, optimize: bool = True) -> Any:
    """With its random nodes seeded, each by the name of its result."""
    options, stored = quiet_options(threads), storage.load(path)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if not (nodes := [node for node in stored.nodes() if node.op_type.startswith(_RANDOM)]):
        return open_session(path, options)
    for seed, node in enumerate(sorted(nodes, key=lambda node: node.output[0]), 1):
        if not any(attribute.name == "seed" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", float(seed)))
    with storage.temporary(stored) as seeded:
        return open_session(seeded, options)


def _invented(description: Any) -> Any:
    """Random floats, or ones. A size that is not fixed is 1 on the first axis and else 16."""
    name = description.type.removeprefix("tensor(").removesuffix(")")
    sizes = enumerate(description.shape)
    shape = [size if isinstance(size, int) else 16 if axis else 1 for axis, size in sizes]
    if "(" in name or name == "string" or math.prod(shape) > _LARGEST_MADE_UP:
        raise RuntimeRefusal(f"nothing can be made up for {description.name}")
    dtype = np.dtype({"float": "float32", "double": "float64"}.get(name, name))
    noise = np.random.default_rng(0).standard_normal(shape)
    return np.asarray(noise, dtype) if "float" in dtype.name else np.ones(shape, dtype)


def _arrays(result: Any) -> Iterator[Any]:
    """Those of a tensor, a sequence or a map."""
    if isinstance(result, dict):
        yield from (np.array(list(part)) for part in (result, result.values()))
    elif isinstance(result, list):
        yield from (array for entry in result for array in _arrays(entry))
    elif result is not None:
        yield np.asarray(result)


class Difference(NamedTuple):
    relative: float
    """The norm of the difference over that of the original."""
    words: str
    is_blank: bool = False
    """The original has no finite number but 0, so that a match proves nothing."""


def difference(expected: Any, found: Any) -> Difference:
    ours, theirs = list(_arrays(found)), list(_arrays(expected))
    if (shapes := [list(a.shape) for a in ours]) != (right := [list(a.shape) for a in theirs]):
        return Difference(math.inf, f"has shapes {shapes}, not {right}")
    pairs = list(zip(theirs, ours, strict=True))
    if any(a.dtype.kind in "OSU" and (a != b).any() for a, b in pairs):
        return Difference(math.inf, "has other strings")
    numeric = [(a.ravel(), b.ravel()) for a, b in pairs if a.dtype.kind not in "OSU"]
    if not numeric:
        return Difference(0.0, "is equal", not any(a.size for a in theirs))
    a, b = (np.concatenate(side).astype(np.float64) for side in zip(*numeric, strict=True))
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    gaps, finite = np.abs(a[differs] - b[differs]), np.abs(a[np.isfinite(a)])
    if not np.isfinite(gaps).all():
        return Difference(math.inf, "differs in which of its values are finite")
    gap, largest = gaps.max(initial=0), finite.max(initial=0)
    words = f"differs by at most {gap:.1e}, of values up to {largest:.2g}"
    if not largest:
        return Difference(math.inf if gap else 0.0, words, is_blank=not gap)
    relative = float(np.linalg.norm(gaps / largest) / np.linalg.norm(finite / largest))
    return Difference(relative, words)


class Comparison(NamedTuple):
    differences: dict[str, Difference]
    """By output."""
    noise: dict[str, Difference]
    """The original's own distance from its run without ONNX Runtime's optimizations."""
    made_up: list[str]
    guessed: list[str]
    """Those of them that are not floats, and so may mean nothing to the model."""
    times: tuple[list[float], list[float]]

    @property
    def before(self) -> float:
        return statistics.median(self.times[0])

    @property
    def ratio(self) -> float:
        return self.before / statistics.median(self.times[1])


class NeedsInputs(ValueError):
    def __init__(self, names: Sequence[str], cause: str) -> None:
        super().__init__(
            f"the comparison needs real inputs for {', '.join(names)} (--inputs FILE.npz): {cause}"
        )


def first_run(original: Any, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The inputs, with those that are not `given` made up, and that session's results."""
    missing = [i for i in original.get_inputs() if i.name not in given]
    try:
        inputs = {i.name: _invented(i) for i in missing} | dict(given)
        with refusals():
            return inputs, original.run(None, inputs)
    except RuntimeRefusal as error:
        if made_up := [i.name for i in missing]:
            raise NeedsInputs(made_up, f"the original fails on made-up ones: {error}") from error
        raise ValueError(f"the original model does not run on these inputs: {error}") from error


def compare(
    original: Path, changed: Path, given: Mapping[str, Any], threads: int = 0, rounds: int = 9
) -> Comparison:
    """Inputs that are not `given` are made up."""
    before = _session(original, threads)
    inputs, expected = first_run(before, given)
    made_up = [name for name in inputs if name not in given]
    names = [output.name for output in before.get_outputs()]
    (real,) = real_positions(changed, [inputs])

    def without_padding(results: list[Any]) -> list[Any]:
        pairs = zip(names, results, strict=True)
        return [np.where(real[name], each, 0) if name in real else each for name, each in pairs]

    expected = without_padding(expected)

    def distances(session: Any) -> dict[str, Difference]:
        with refusals():
            found = without_padding(session.run(None, inputs))
        return dict(zip(names, map(difference, expected, found), strict=True))

    noise = distances(_session(original, threads, optimize=False))
    try:
        differences = distances(after := _session(changed, threads))
    except RuntimeRefusal as error:
        raise ValueError(f"{changed} does not run: {error}") from error
    calls = {str(k): partial(s.run, None, inputs) for k, s in enumerate((before, after))}
    old, new = _timing.interleave(calls, rounds, 0.1).values()
    guessed = [name for name in made_up if inputs[name].dtype.kind != "f"]
    return Comparison(differences, noise, made_up, guessed, (old, new))


def _tolerance(original: Path, is_int8: bool) -> float:
    stored = storage.load(original)
    types = {tensor.data_type for tensor in stored.tensors()}
    types |= {info.type.tensor_type.elem_type for info in stored.proto.graph.input}
    types |= {a.i for node in stored.nodes() for a in node.attribute if a.name == "to"}
    # The smallest change before a quantizer can change a quantized value, and so all that follows.
    if is_int8 or any("Quantize" in node.op_type for node in stored.nodes()):
        return _TOLERANCES["int8"]
    is_narrow = types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
    return _TOLERANCES["16 bits" if is_narrow else "float32"]


def _in_words(times: Sequence[float]) -> str:
    low, middle, high = (1e3 * f(times) for f in (min, statistics.median, max))
    return f"{middle:.4g} ms ({low:.4g} to {high:.4g})"


def run(
    original: Path,
    changed: Path,
    label: str,
    given: Mapping[str, Any],
    sizes: tuple[int, int],
    tolerance: float | None,
    report: Report,
) -> int:
    """Prints a comparison and its verdict, and returns the exit status."""
    try:
        result = compare(original, changed, given)
    except NeedsInputs as error:
        print(printable(f"Undecided: {error}"))
        return UNDECIDED
    is_int8 = bool(report.quantized) or any(entry.detail == "in int8" for entry in report.fused)
    is_changed = is_int8 or bool(report.fused)
    failed, usual = [], _tolerance(original, is_int8)
    for name, (relative, words, _) in result.differences.items():
        noise = result.noise[name].relative
        allowed = (
            max(usual, 4 * noise if noise < math.inf else 0) if tolerance is None else tolerance
        )
        failed += [name] * (relative > allowed)
        figures = f"{relative:.1e} (allowed {allowed:.1e}; the original unoptimized {noise:.1e})"
        print(printable(f"{name} {words}. Relative error {figures}"))
    print(f"Size: original {size_in_words(sizes[0])}, {label} {size_in_words(sizes[1])}")
    before, after = map(_in_words, result.times)
    print(f"Median time: original {before}, {label} {after}: {result.ratio:.2f}x")
    blank = [name for name, each in result.differences.items() if each.is_blank]
    if failed:
        hint = f" The inputs {', '.join(result.made_up)} were made up." if result.made_up else ""
        print(printable(f"Failed: {', '.join(failed)} beyond the tolerance.{hint}"))
        return FAILED
    if blank and (result.made_up or len(blank) == len(result.differences)):
        cause = f"the original gives nothing but zeros or NaN in {', '.join(blank)}"
        print(printable(f"Undecided: {NeedsInputs(result.made_up or [*given], cause)}"))
        return UNDECIDED
    if is_changed and result.guessed and not any(d.relative for d in result.differences.values()):
        cause = "no bit differs, so the made-up ones may never reach the new nodes"
        print(printable(f"Undecided: {NeedsInputs(result.made_up, cause)}"))
        return UNDECIDED
    print(printable(f"Passed{', on made-up inputs' if result.made_up else ''}."))
    return 0
