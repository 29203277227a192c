"""LSTM and GRU. A shape is T x B x I x H x D."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from onepass import _reference as reference
from onepass._reference import Values
from onepass.bench._case import Benchmark, Function, Problem, Products, Random, Shape, swept
from onepass.bench._recurrent import Layer, quantize_dynamic


def _check(exact: Sequence[Values], int8: bool, *outputs: Values) -> None:
    for name, actual, expected in zip("yhc", outputs, exact, strict=False):
        slack = 0.03 * np.abs(expected).max() if int8 else 1e-5
        reference.check(actual, reference.Expected(expected, slack), name)


def _torch_layer(torch: Any, module: Any, *, ragged: bool) -> Function:
    def form(x: Any, *states: Any) -> Any:
        steps = len(x)
        if ragged:
            x = torch.nn.utils.rnn.pack_padded_sequence(x, states[0], enforce_sorted=False)
            states = states[1:]
        y, last = module(x, states if len(states) > 1 else states[0])
        if ragged:
            y = torch.nn.utils.rnn.pad_packed_sequence(y, total_length=steps)[0]
        return (y, *last) if len(states) > 1 else (y, last)

    return form


def _torch_cell(cell: Any) -> Function:
    def form(x: Any, h: Any, c: Any = None) -> Any:
        if c is None:
            h = cell(x[0], h[0])[None]
            return h, h
        h, c = cell(x[0], (h[0], c[0]))
        h = h[None]
        return h, h, c[None]

    return form


def _problem(kind: str, random: Random, shape: Shape, *, ragged: bool) -> Problem:
    steps, batch, width, units, directions = shape
    if directions > 2:
        raise ValueError(f"a {kind} has one or two directions, got {directions}")
    layer, int8 = Layer(kind, random, width, units, directions), random.dtype == "int8"
    lengths = random.uniform(-(-steps // 10) if ragged else steps, steps + ragged, batch)
    lengths = np.minimum(lengths, steps).astype(np.int32)
    x = random.normal(steps, batch, width)
    states = {name: random.normal(directions, batch, units, deviation=0.1) for name in layer.states}
    packed = layer.ours("int8" if int8 else None)
    is_step = steps == directions == 1 and not ragged

    def torch_forms(torch: Any) -> list[Function]:
        prepare = quantize_dynamic if int8 else lambda module: module
        forms = [_torch_layer(torch, prepare(layer.module()), ragged=ragged)]
        return [*forms, _torch_cell(prepare(layer.module(cell=True)))] if is_step else forms

    # ONNX's y is [T, D, B, H], which is our memory order unless D and B both exceed 1.
    in_order = 1 in (directions, batch)
    reorder = f"""by_sequence = Transpose<perm=[0, 2, 1, 3]>(y)
        sizes = Constant<value_ints={[steps, batch, -1]}>() out0 = Reshape(by_sequence, sizes)"""
    node = partial(layer.onnx_node, "out0" if in_order else "y", "lengths" if ragged else '""')
    graphs = dict.fromkeys(node(int8=q) + ("" if in_order else reorder) for q in (int8, False))
    size = 1 if int8 else 4
    w, r = (weights.size for weights in layer.weights[:2])
    return Problem(
        inputs={"x": x} | ({"lengths": lengths} if ragged else {}) | states,
        weights={},
        ours=packed if ragged else lambda x, *states: packed(x, None, *states),
        check=partial(_check, layer.loop(reference.wide(x), lengths, [*states.values()]), int8),
        numpy=lambda x, *rest: layer.loop(x, lengths, rest[ragged:]),
        torch=torch_forms,
        onnx=list(graphs),
        onnx_weights=layer.onnx_weights(int8=int8),
        onnx_shapes={"out0": (steps, directions, batch, units)} if in_order else {},
        # torch.compile leaves whole layers, and everything in int8, to the eager kernels.
        compiled=lambda _: [_torch_cell(layer.module(cell=True))] if is_step and not int8 else [],
        products=Products(
            int(lengths.sum()) * (w + r), int8, size * (r + w * (steps == 1)), int(lengths.max())
        ),
    )


_CLASSES: Sequence[tuple[str, float, Sequence[Shape]]] = [
    ("one step", 1.5, [(1, 1, 128, 128, 1)]),
    ("batch 1", 1.3, [(100, 1, 128, 128, 1), (100, 1, 512, 512, 1), (200, 1, 640, 256, 2)]),
    ("full batch", 1.05, [(100, 16, 256, 256, 1), (100, 64, 512, 512, 1)]),
    ("ragged", 1.5, [(100, 64, 512, 512, 1)]),
]

BENCHMARKS = [
    Benchmark(
        f"{kind}, {name}",
        partial(_problem, kind, ragged=name == "ragged"),
        shapes,
        {"float32": goal, "int8": goal},
        quick=name == "batch 1",
        onednn="lstm" if kind == "LSTM" and name != "ragged" else None,
    )
    for kind in ("LSTM", "GRU")
    for name, goal, shapes in _CLASSES
]

# Large layers take fewer steps, to keep a call short.
_GRID = [
    (min(50, max(4, 2**26 // (batch * units**2))), batch, units, units, 1)
    for batch in (1, 3, 8, 32, 128)
    for units in (32, 100, 256, 777, 2048)
]

SWEEPS = [
    Benchmark(
        kind,
        partial(_problem, kind, ragged=False),
        _GRID,
        swept(*dtypes),
        onednn="lstm" if kind == "LSTM" else None,
        axes={"batch": 1, "hidden units": 3},
    )
    for kind, dtypes in (("LSTM", ["float32", "int8"]), ("GRU", ["float32"]))
]
