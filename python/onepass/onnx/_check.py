"""Runs two model files on the same inputs, and compares their results and times."""

import statistics
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime

from onepass.bench import _timing
from onepass.onnx._sessions import session_options

_RANDOM = ("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial")


class Comparison(NamedTuple):
    differences: dict[str, str]
    """In words, by output."""
    before: float
    after: float
    ratio: float
    """The median over rounds of the time before over the time after."""


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _session(path: Path, threads: int) -> Any:
    """With its random nodes seeded, each by the name of its result."""
    model = onnx.load(path, "protobuf", load_external_data=False)
    nodes = (node for node in _nodes(model.graph) if node.op_type.startswith(_RANDOM))
    for seed, node in enumerate(sorted(nodes, key=lambda node: node.output[0]), 1):
        if not any(attribute.name == "seed" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", float(seed)))
    options = session_options()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    folder = str(path.absolute().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _invented(description: Any) -> Any:
    """Random floats, or ones. A size that is not fixed is 1 on the first axis and else 16."""
    name = description.type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype({"float": "float32", "double": "float64"}.get(name, name))
    sizes = enumerate(description.shape)
    shape = [size if isinstance(size, int) else 16 if axis else 1 for axis, size in sizes]
    noise = np.random.default_rng(0).standard_normal(shape)
    return np.asarray(noise, dtype) if "float" in dtype.name else np.ones(shape, dtype)


def _difference(expected: Any, found: Any) -> str:
    if not isinstance(expected, np.ndarray) or expected.dtype.kind in "OSU":
        return "is not an array of numbers"
    if expected.shape != found.shape:
        return f"has shape {list(found.shape)}, not {list(expected.shape)}"
    a, b = expected.astype(np.float64), found.astype(np.float64)
    is_equal = (a == b) | (np.isnan(a) & np.isnan(b))
    gap = np.abs(a[~is_equal] - b[~is_equal]).max(initial=0)
    largest = np.abs(a[np.isfinite(a)]).max(initial=0)
    return f"differs by at most {gap:.1e}, of values up to {largest:.2g}"


def compare(
    original: Path, fused: Path, given: Mapping[str, Any], threads: int = 0, rounds: int = 9
) -> Comparison:
    """Inputs that are not `given` are made up."""
    calls, results = {}, []
    for label, path in (("original", original), ("fused", fused)):
        try:
            session = _session(path, threads)
            made_up = {i.name: _invented(i) for i in session.get_inputs() if i.name not in given}
            calls[label] = partial(session.run, None, {**made_up, **given})
            results.append(calls[label]())
        except Exception as error:
            hint = "" if given else " on made-up inputs (--inputs gives real ones)"
            cause = " ".join(str(error).split())
            raise ValueError(f"the {label} model does not run{hint}: {cause}") from error
    before, after = _timing.interleave(calls, rounds, 0.1).values()
    outputs = zip(session.get_outputs(), *results, strict=True)
    return Comparison(
        {output.name: _difference(a, b) for output, a, b in outputs},
        statistics.median(before),
        statistics.median(after),
        statistics.median(a / b for a, b in zip(before, after, strict=True)),
    )
