"""Runs the float model on sample inputs, to see how loud each channel of a layer's rows gets."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from rich.console import Console
from rich.progress import track

from onepass.onnx._model import storage
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.view import View, is_standard, subgraphs
from onepass.onnx._runtime.sessions import RuntimeRefusal, open_session, quiet_options, refusals

_BATCH = 8
_FLOAT = onnx.TensorProto.FLOAT


class _Probes:
    """Adds outputs to a view's model. Each is `[..., K]`, with the maxima among its rows."""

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
        floats = self.node(graph, "Abs", self.node(graph, "Cast", value, to=_FLOAT))
        rows = self.node(graph, "Reshape", floats, np.array([-1, width]))
        zeros = np.zeros((2, width), np.float32)
        rows = self.node(graph, "Concat", rows, zeros, axis=0)  # There may be no rows.
        axes, options = ([np.array([0])], {}) if self.view.opset >= 18 else ([], {"axes": [0]})
        # A maximum may hide a NaN, but a mean does not.
        parts = [self.node(graph, k, rows, *axes, **options) for k in ("ReduceMax", "ReduceMean")]
        name = self.node(graph, "Concat", *parts, axis=0)
        for owner in owners:
            for branch in subgraphs(owner):
                self.expose(branch, name if branch is graph else self.node(branch, "Abs", zeros))
            graph, name = owner.graph, self.name("probe")
            self.view.protos[owner].output.append(name)
            name = self.node(graph, "Reshape", name, np.array([-1, width]))
        self.expose(graph, name)
        return name


def _feed(sample: object, names: list[str]) -> dict[str, Any]:
    if isinstance(sample, tuple):
        if len(sample) != len(names):
            raise ValueError(f"it has {len(sample)} arrays, for the inputs {', '.join(names)}")
        sample = dict(zip(names, sample, strict=True))
    if not isinstance(sample, Mapping):
        raise TypeError(
            f"quantize: calibration must hold dicts or tuples, got {type(sample).__name__}"
        )
    return {name: np.asarray(a) if hasattr(a, "__array__") else a for name, a in sample.items()}


def observe(
    constants: Constants, widths: Mapping[tuple[ir.Graph, ir.Value], int], samples: Iterable[Any]
) -> dict[ir.Value, Any]:
    """The absolute maximum of each channel, for those of the values that can be watched."""
    probes = _Probes(View(constants.view.stored.copy()))
    copies = dict(zip(constants.view.graphs, probes.view.graphs, strict=True))
    outputs = {
        name: value
        for (graph, value), width in widths.items()
        if (name := probes.add(copies[graph], value.name or "", width))
    }
    maxima: dict[ir.Value, Any] = {}
    with storage.temporary(probes.view.stored) as path:
        try:
            session = open_session(path, quiet_options(0), folds=constants.runtime_allowance >= 0)
        except RuntimeRefusal as error:
            raise ValueError(f"quantize: calibration cannot load the model: {error}") from error
        names, count = [given.name for given in session.get_inputs()], 0
        console = Console(stderr=True)
        shown = track(samples, "Calibrating", console=console, disable=not console.is_terminal)
        for count, sample in enumerate(shown, 1):
            try:
                feed = _feed(sample, names)
                with refusals():
                    results = session.run([*outputs], feed)
                for value, rows in zip(outputs.values(), results, strict=False):
                    if not np.isfinite(rows).all():
                        raise ValueError(f"{value.name} is not finite")
                    maxima[value] = np.maximum(maxima.get(value, 0), rows.max(0, initial=0))
            except ValueError as error:
                raise ValueError(
                    f"quantize: calibration input {count} is unusable: {error}"
                ) from error
    if not count:
        raise ValueError("quantize: calibration has no inputs")
    if maxima and not any(map(np.any, maxima.values())):
        raise ValueError("quantize: calibration gave the layers no rows, or nothing but zeros")
    return maxima


def batches(arrays: Mapping[str, Any], model: onnx.ModelProto) -> Iterator[dict[str, Any]]:
    """Cuts the arrays of a file into inputs, along their first axis where they all share it."""
    declared = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
    shapes = [(array.shape, declared.get(name, ())) for name, array in arrays.items()]
    counts = {shape[:1] for shape, _ in shapes}
    count = counts.pop()[0] if len(counts) == 1 and () not in counts else None
    fixed = {max(dims[0].dim_value, 0) if dims else None for _, dims in shapes}
    if count is not None and all(len(shape) == len(dims) + 1 for shape, dims in shapes):
        yield from ({name: a[k, ...] for name, a in arrays.items()} for k in range(count))
    elif count is not None and len(fixed) == 1 and (step := fixed.pop()) is not None:
        for first in range(0, count, step := step or _BATCH):
            yield {name: array[first : first + step] for name, array in arrays.items()}
    else:
        yield dict(arrays)
