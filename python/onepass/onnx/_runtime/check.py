"""Runs two model files on the same inputs, and compares their results and times."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime

from onepass import _timing
from onepass._report import Report, printable, size_in_words
from onepass.onnx._model import storage, zeros
from onepass.onnx._runtime.differences import Difference, arrays_of, difference
from onepass.onnx._runtime.inputs import Feed, batches
from onepass.onnx._runtime.padding import real_positions
from onepass.onnx._runtime.rounding import ROUNDING, shake, unround
from onepass.onnx._runtime.sessions import RuntimeRefusal, open_session, quiet_options, refusals
from onepass.onnx._runtime.trials import Maker, Trial

PASSED, FAILED, UNDECIDED = 0, 1, 3
"""Exit statuses. 2 is for a wrong command line."""
_RANDOM = ("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial")
_TOLERANCES = {"float32": 1e-4, "16 bits": 1e-2, "int8": 1e-1}
_ROW_FACTOR = 5
"""How many times the tolerance one row may have."""
_GIVEN = "the given inputs"


def _session(model: Path | storage.Stored, *, optimize: bool = True) -> Any:
    """With its random nodes seeded, each by the name of its result."""
    options, stored = quiet_options(0), storage.load(model) if isinstance(model, Path) else model
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    nodes = [node for node in stored.nodes() if node.op_type.startswith(_RANDOM)]
    if isinstance(model, Path) and not nodes:
        return open_session(model, options)
    for seed, node in enumerate(sorted(nodes, key=lambda node: node.output[0]), 1):
        if not any(attribute.name == "seed" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", float(seed)))
    with storage.temporary(stored) as seeded:
        return open_session(seeded, options)


def _results(session: Any, feed: Feed) -> list[Any]:
    with refusals():
        return list(session.run(None, feed))


class NeedsInputs(ValueError):
    def __init__(self, names: Sequence[str], cause: str) -> None:
        super().__init__(
            f"the comparison needs real inputs for {', '.join(names)} (--inputs FILE.npz): {cause}"
        )


def first_run(original: Any, maker: Maker, given: Feed) -> tuple[Feed, list[Any]]:
    """The inputs, with those that are not `given` made up, and that session's results."""
    try:
        feed = maker.completed(given)
        return feed, _results(original, feed)
    except RuntimeRefusal as error:
        if maker.made_up:
            cause = f"the original fails on made-up ones: {error}"
            raise NeedsInputs(maker.made_up, cause) from error
        raise ValueError(f"the original model does not run on these inputs: {error}") from error


class Finding(NamedTuple):
    """One output on one of the inputs."""

    output: str
    trial: str
    found: Difference
    allowed: float
    allowed_in_a_row: float
    own: float
    """How much the original's result is in doubt itself."""

    @property
    def share(self) -> float:
        """Of what is allowed. Beyond 1 it fails."""
        pairs = (self.found.relative, self.allowed), (self.found.worst_row, self.allowed_in_a_row)
        return max(error / most if most else math.inf if error else 0 for error, most in pairs)

    def __str__(self) -> str:
        return (
            f"{self.output} {self.found.words}, on {self.trial}. Relative error "
            f"{self.found.relative:.1e} (allowed {self.allowed:.1e}; the original's own "
            f"{self.own:.1e}), and {self.found.worst_row:.1e} in its worst row (allowed "
            f"{self.allowed_in_a_row:.1e})"
        )


def _usual_tolerance(stored: storage.Stored, is_int8: bool) -> float:
    types = {tensor.data_type for tensor in stored.tensors()}
    types |= {info.type.tensor_type.elem_type for info in stored.proto.graph.input}
    types |= {a.i for node in stored.nodes() for a in node.attribute if a.name == "to"}
    # The smallest change before a quantizer can change a quantized value, and so all that follows.
    if is_int8 or any("Quantize" in node.op_type for node in stored.nodes()):
        return _TOLERANCES["int8"]
    is_narrow = types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
    return _TOLERANCES["16 bits" if is_narrow else "float32"]


def _is_finite(results: list[Any]) -> bool:
    return all(np.isfinite(a).all() for a in arrays_of(results) if a.dtype.kind == "f")


class Comparison:
    """Of a changed model with its original. `tolerance` overrides the usual one."""

    def __init__(
        self, original: Path, changed: Path, tolerance: float | None, is_int8: bool
    ) -> None:
        self.original, self.changed = original, changed
        self.tolerance, self.is_int8 = tolerance, is_int8
        self.usual = _usual_tolerance(storage.load(original), is_int8)
        self.before = _session(original)
        self.names = [output.name for output in self.before.get_outputs()]
        self.peers = [(4.0, _session(original, optimize=False))]
        """Other ways to run the original, with the multiple of their distance that is allowed."""
        if unround(exact := storage.load(original)):
            self.peers.append((1.5, _session(exact)))
        try:
            self.after = _session(changed)
        except RuntimeRefusal as error:
            raise ValueError(f"the new model does not load: {error}") from error
        self.promises_zeros = bool(zeros.promises(storage.load(changed).proto))
        self.findings: list[Finding] = []

    def _promised(self, feed: Feed, expected: list[Any]) -> list[Any]:
        """The original's results, with zeros where the changed model promises them."""
        real = real_positions(self.changed, [feed])[0] if self.promises_zeros else {}
        return [
            np.where(real[name], result, np.zeros((), result.dtype)) if name in real else result
            for name, result in zip(self.names, expected, strict=True)
        ]

    def _doubts(self, feed: Feed, *, is_large: bool) -> Iterator[tuple[float, list[Any]]]:
        """Results that are as right as the original's."""
        runs = [(factor, session, feed) for factor, session in self.peers]
        if (
            is_large and self.is_int8
        ):  # They saturate a softmax or a gate, which any error can flip.
            noise = np.random.default_rng(0).standard_normal
            shaken = {
                name: np.asarray(a + ROUNDING * a.std(dtype=float) * noise(a.shape), a.dtype)
                for name, a in feed.items()
                if a.dtype.kind == "f" and a.size
            }
            runs.append((4.0, self.before, feed | shaken))
        for factor, session, inputs in runs:
            with contextlib.suppress(RuntimeRefusal):  # Then it allows for nothing.
                yield factor, _results(session, inputs)

    def add(self, trial: str, feed: Feed, expected: list[Any], *, is_large: bool = False) -> None:
        try:
            found = list(
                map(difference, self._promised(feed, expected), _results(self.after, feed))
            )
        except RuntimeRefusal as error:
            found = [Difference(math.inf, math.inf, f"is not computed ({error})")] * len(expected)
        doubts = [
            (factor, list(map(difference, expected, results)))
            for factor, results in self._doubts(feed, is_large=is_large)
        ]
        findings = list(self._judged(trial, found, doubts))
        # On nonsense, a deep model can magnify any rounding. That takes a session to find out.
        may_magnify = self.is_int8 and self.tolerance is None and trial != _GIVEN
        if may_magnify and any(1 < finding.share < math.inf for finding in findings):
            with contextlib.suppress(RuntimeRefusal):
                own = map(difference, expected, _results(self._shaken, feed))
                doubts.append(
                    (2.0, [d._replace(relative=min(d.relative, self.usual)) for d in own])
                )
                findings = list(self._judged(trial, found, doubts))
        self.findings += findings

    @cached_property
    def _shaken(self) -> Any:
        shake(stored := storage.load(self.original))
        return _session(stored)

    def _judged(
        self, trial: str, found: list[Difference], doubts: list[tuple[float, list[Difference]]]
    ) -> Iterator[Finding]:
        for index, name in enumerate(self.names):
            own = [(f, each[index]) for f, each in doubts if each[index].worst_row < math.inf]
            allowed, in_a_row = self.usual, _ROW_FACTOR * self.usual
            allowed += max((f * d.relative for f, d in own), default=0)
            in_a_row += max((f * d.worst_row for f, d in own), default=0)
            if self.tolerance is not None:
                allowed, in_a_row = self.tolerance, _ROW_FACTOR * self.tolerance
            doubt = max((d.relative for _, d in own), default=0)
            yield Finding(name, trial, found[index], allowed, in_a_row, doubt)

    def attempt(self, maker: Maker, trial: Trial) -> str:
        """Returns why the original cannot take part in the trial, if it cannot."""
        cause = ""
        for form in trial.forms:
            try:
                expected = _results(self.before, feed := maker.feed(form))
            except RuntimeRefusal as error:
                cause = str(error)
                continue
            if form.scale == 1 or _is_finite(expected):
                self.add(trial.label, feed, expected, is_large=form.scale > 1)
                return ""
            cause = "its results are not finite"
        return cause


def _in_words(times: Sequence[float]) -> str:
    low, middle, high = (1e3 * f(times) for f in (min, statistics.median, max))
    return f"{middle:.4g} ms ({low:.4g} to {high:.4g})"


def _print_times(comparison: Comparison, feed: Feed, label: str) -> None:
    sessions = comparison.before, comparison.after
    calls = {str(k): partial(session.run, None, feed) for k, session in enumerate(sessions)}
    old, new = _timing.interleave(calls, 9, 0.1).values()
    ratio = statistics.median(old) / statistics.median(new)
    print(f"Median time: original {_in_words(old)}, {label} {_in_words(new)}: {ratio:.2f}x")


def _doubt(findings: Sequence[Finding], maker: Maker, *, is_changed: bool) -> str:
    """Why findings that are all within the tolerance still prove nothing, if they do not."""
    names = dict.fromkeys(finding.output for finding in findings)
    telling = {finding.output for finding in findings if not finding.found.is_blank}
    if blank := [name for name in names if name not in telling]:
        return f"the original gives nothing but zeros or NaN in {', '.join(blank)}"
    is_guessed = any(maker.roles[name] == "unknown" for name in maker.made_up)
    if is_changed and is_guessed and not any(finding.found.relative for finding in findings):
        return "no bit differs, so the made-up ones may never reach the new nodes"
    return ""


def run(
    original: Path,
    changed: Path,
    label: str,
    given: Feed,
    sizes: tuple[int, int],
    tolerance: float | None,
    report: Report,
) -> tuple[int, str]:
    """Prints a comparison, and returns the exit status and the verdict."""
    is_int8 = bool(report.quantized) or any(entry.detail == "in int8" for entry in report.fused)
    stored = storage.load(original)
    samples = list(batches(given, stored.proto, None)) or [given]
    maker = Maker(stored, samples[0])
    del stored
    comparison, doubts = Comparison(original, changed, tolerance, is_int8), []
    try:
        for sample in samples:
            feed, expected = first_run(comparison.before, maker, sample)
            comparison.add(_GIVEN if given else "a short row", feed, expected)
    except NeedsInputs as error:
        return UNDECIDED, f"Undecided: {error}"
    for trial in maker.trials():
        if cause := comparison.attempt(maker, trial):
            print(printable(f"Not tried: {trial.label}, on which the original fails: {cause}"))
            doubts += [f"{trial.label} could not be tried"] if trial.is_vital and not given else []
    findings = comparison.findings
    print(f"Tried: {', '.join(dict.fromkeys(finding.trial for finding in findings))}.")
    worst = {each.output: each for each in sorted(findings, key=lambda finding: finding.share)}
    print("\n".join(printable(worst[name]) for name in comparison.names))
    print(f"Size: original {size_in_words(sizes[0])}, {label} {size_in_words(sizes[1])}")
    if failed := [name for name in comparison.names if not worst[name].share <= 1]:
        made_up = ", ".join(maker.made_up)
        hint = f" The inputs {made_up} were made up." if made_up else ""
        return FAILED, f"Failed: {', '.join(failed)} beyond the tolerance.{hint}"
    _print_times(comparison, feed, label)
    doubts.append(_doubt(findings, maker, is_changed=is_int8 or bool(report.fused)))
    if doubts[0]:
        return UNDECIDED, f"Undecided: {NeedsInputs(maker.made_up or [*given], doubts[0])}"
    return PASSED, f"Passed{', on made-up inputs' if maker.made_up else ''}."
