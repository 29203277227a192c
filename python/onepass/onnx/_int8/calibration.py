"""Runs the float model on sample inputs, to see the rows that each layer reads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from rich.console import Console
from rich.progress import track

from onepass._suitability import KEPT_ROWS, Floats, Observed
from onepass.onnx._model import storage
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.view import View, is_standard, subgraphs
from onepass.onnx._runtime.inputs import Input, conform, declared, required
from onepass.onnx._runtime.sessions import RuntimeRefusal, open_session, quiet_options, refusals

_BLOCK = 2 + KEPT_ROWS
"""A probe's rows: the channels' absolute maxima, their means, and some rows as they are."""
_FLOAT = onnx.TensorProto.FLOAT


class _Probes:
    """Adds outputs to a view's model. Each is `[blocks * _BLOCK, K]`."""

    def __init__(self, view: View) -> None:
        self.view, self.name = view, Editor(view).name
        self.parents = {g: node for graph in view.graphs for node in graph for g in subgraphs(node)}

    def node(self, graph: ir.Graph, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """An input is a name or an array."""
        names = [
            given
            if isinstance(given, str)
            else self.node(graph, "Constant", value=onnx.numpy_helper.from_array(given))
            for given in inputs
        ]
        node = onnx.helper.make_node(op_type, names, [self.name("probe")], **attributes)
        self.view.graphs[graph].node.append(node)
        return str(node.output[0])

    def expose(self, graph: ir.Graph, name: str) -> None:
        self.view.graphs[graph].output.append(
            onnx.helper.make_tensor_value_info(name, _FLOAT, None)
        )

    def add(self, graph: ir.Graph, value: str, width: int) -> str | None:
        """Returns the output's name, unless the value cannot be brought out of its subgraph."""
        owners: list[Any] = []
        while (owner := self.parents.get(owners[-1].graph if owners else graph)) is not None:
            owners.append(owner)
        loops = [node for node in owners if not is_standard(node, "If")]
        if len(loops) > 1 or not all(is_standard(node, "Loop") for node in loops):
            return None
        floats = self.node(graph, "Cast", value, to=_FLOAT)
        rows = self.node(graph, "Reshape", floats, np.array([-1, width]))
        count = self.node(graph, "Gather", self.node(graph, "Shape", rows), np.array(0))
        zero = np.zeros((1, width), np.float32)
        rows = self.node(graph, "Concat", rows, zero, axis=0)  # There may be no rows.
        sizes = self.node(graph, "Abs", rows)
        axes, options = ([np.array([0])], {}) if self.view.opset >= 18 else ([], {"axes": [0]})
        # A maximum may hide a NaN, but a mean does not.
        parts = [self.node(graph, k, sizes, *axes, **options) for k in ("ReduceMax", "ReduceMean")]
        steps = self.node(graph, "Mul", count, np.arange(KEPT_ROWS))
        some = self.node(graph, "Gather", rows, self.node(graph, "Div", steps, np.array(KEPT_ROWS)))
        name = self.node(graph, "Concat", *parts, some, axis=0)
        zeros = np.zeros((_BLOCK, width), np.float32)
        for owner in owners:
            for branch in subgraphs(owner):
                self.expose(branch, name if branch is graph else self.node(branch, "Abs", zeros))
            graph, name = owner.graph, self.name("probe")
            self.view.protos[owner].output.append(name)
            name = self.node(graph, "Reshape", name, np.array([-1, width]))
        self.expose(graph, name)
        return name


def _feed(sample: object, inputs: Mapping[str, Input]) -> dict[str, Any]:
    names = required(inputs)
    if isinstance(sample, tuple):
        if len(sample) != len(names):
            raise ValueError(f"it has {len(sample)} arrays, for the inputs {', '.join(names)}")
        sample = dict(zip(names, sample, strict=True))
    if not isinstance(sample, Mapping):
        raise TypeError(
            f"quantize: calibration must hold dicts or tuples, got {type(sample).__name__}"
        )
    if missing := [name for name in names if name not in sample and inputs[name].dtype is not None]:
        raise ValueError(f"it lacks {', '.join(map(repr, missing))}")
    return {
        name: conform(name, np.asarray(sample[name]), wanted)
        if wanted.dtype is not None
        else sample[name]
        for name, wanted in inputs.items()
        if name in sample
    }


def observe(
    constants: Constants,
    widths: Mapping[tuple[ir.Graph, ir.Value], int],
    samples: Iterable[Any],
    judging: Mapping[ir.Value, Observed] | None = None,
    whole: Sequence[tuple[ir.Value, Callable[[Floats], None]]] = (),
) -> dict[ir.Value, Observed]:
    """For those of the values that can be watched. `judging` takes all samples but the first.

    `whole` has values of the main graph, each with a function that gets all of it.
    """
    probes = _Probes(View(constants.view.stored.copy()))
    copies = dict(zip(constants.view.graphs, probes.view.graphs, strict=True))
    outputs = {
        name: value
        for (graph, value), width in widths.items()
        if (name := probes.add(copies[graph], value.name or "", width))
    }
    main = probes.view.graph
    casts = [probes.node(main, "Cast", value.name, to=_FLOAT) for value, _ in whole]
    for cast in casts:
        probes.expose(main, cast)
    watched = set(outputs.values())
    seen = {value: Observed(width) for (_, value), width in widths.items() if value in watched}
    options = quiet_options(1 if judging else 0)
    if judging:  # Its bits then ignore the threads, and the fusions that skipped padding prevents.
        options.graph_optimization_level = type(options.graph_optimization_level).ORT_DISABLE_ALL
    with storage.temporary(probes.view.stored) as path:
        try:
            session = open_session(path, options, folds=constants.runtime_allowance >= 0)
        except RuntimeRefusal as error:
            raise ValueError(f"quantize: calibration cannot load the model: {error}") from error
        inputs, count = declared(constants.view.stored.proto), 0
        console = Console(stderr=True)
        shown = track(samples, "Calibrating", console=console, disable=not console.is_terminal)
        for count, sample in enumerate(shown, 1):
            try:
                feed = _feed(sample, inputs)
                with refusals():
                    results = session.run([*outputs, *casts], feed)
                for (value, take), x in zip(whole, results[len(outputs) :], strict=False):
                    if not np.isfinite(x).all():
                        raise ValueError(f"{value.name} is not finite")
                    take(x)
                for value, rows in zip(outputs.values(), results, strict=False):
                    if not np.isfinite(rows).all():
                        raise ValueError(f"{value.name} is not finite")
                    blocks = rows.reshape(-1, _BLOCK, rows.shape[1])
                    some = blocks[:, 2:][blocks[:, 2:].any(-1)]
                    (judging if judging and count > 1 else seen)[value].add(
                        blocks[:, 0].max(0, initial=0), some
                    )
            except ValueError as error:
                raise ValueError(
                    f"quantize: calibration input {count} is unusable: {error}"
                ) from error
    if not count:
        raise ValueError("quantize: calibration has no inputs")
    if seen and not any(each.maxima.any() for each in seen.values()):
        raise ValueError("quantize: calibration gave the layers no rows, or nothing but zeros")
    return seen
