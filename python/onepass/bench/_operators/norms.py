"""layer_norm, rms_norm, add_layer_norm and add_rms_norm."""

from functools import partial
from typing import Any

import numpy as np

import onepass
from onepass import _reference as reference
from onepass._reference import Values
from onepass.bench._case import (
    Benchmark,
    Function,
    Problem,
    Random,
    Shape,
    checked_rows,
    float_goals,
    row_grid,
    swept,
)

_ONNX = {
    "layer_norm": ["out0 = LayerNormalization<epsilon=1e-5>(x1, gamma, beta)"],
    "rms_norm": ["out0 = RMSNormalization<epsilon=1e-6>(x1, gamma)"],
    "add_layer_norm": [
        'out0, "", "", out1 = '
        "com.microsoft.SkipLayerNormalization<epsilon=1e-5>(x1, x2, gamma, beta)",
        "out1 = Add(x1, x2) out0 = LayerNormalization<epsilon=1e-5>(out1, gamma, beta)",
    ],
    "add_rms_norm": [
        'out0, "", "", out1 = '
        "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-6>(x1, x2, gamma)",
        "out1 = Add(x1, x2) out0 = RMSNormalization<epsilon=1e-6>(out1, gamma)",
    ],
}


_ONEDNN = {name: name for name in ("layer_norm", "rms_norm")}


def _numpy_rms_norm(x: Values, gamma: Values, epsilon: float = 1e-6) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gamma


def _numpy_layer_norm(x: Values, gamma: Values, beta: Values) -> Any:
    return _numpy_rms_norm(x - x.mean(-1, keepdims=True), gamma, 1e-5) + beta


def _after_add(norm: Function) -> Function:
    def add_norm(x1: Any, x2: Any, *weights: Any) -> Any:
        x = x1 + x2
        return norm(x, *weights), x

    return add_norm


def _problem(name: str, random: Random, shape: Shape) -> Problem:
    adds, centered = name.startswith("add"), "layer" in name
    width, rows = shape[-1:], checked_rows(shape)
    inputs = {key: random.normal(*shape) for key in ("x1", "x2")[: 1 + adds]}
    weights = {"gamma": random.normal(*width, mean=1, deviation=0.1)}
    if centered:
        weights["beta"] = random.normal(*width, deviation=0.1)

    def check(y: Values, x: Values | None = None) -> None:
        exact = reference.float32_sum(*(array[rows] for array in inputs.values()))
        epsilon = 1e-5 if centered else 1e-6
        reference.check(
            y[rows], reference.norm(exact, *weights.values(), centered=centered, epsilon=epsilon)
        )
        if x is not None:
            reference.check(x[rows], reference.Expected(reference.wide(exact)), "x")

    def complete(layer_norm: Function, rms_norm: Function) -> Function:
        norm = layer_norm if centered else rms_norm
        return _after_add(norm) if adds else norm

    def torch_forms(torch: Any) -> list[Function]:
        return [
            complete(
                lambda x, gamma, beta: torch.layer_norm(x, gamma.shape, gamma, beta, 1e-5),
                lambda x, gamma: torch.rms_norm(x, gamma.shape, gamma, 1e-6),
            )
        ]

    numpy = complete(_numpy_layer_norm, _numpy_rms_norm)
    return Problem(inputs, weights, getattr(onepass, name), check, numpy, torch_forms, _ONNX[name])


BENCHMARKS = [
    Benchmark(
        name,
        partial(_problem, name),
        [(128, 768), (16384, 768), (2048, 4096)],
        float_goals(1.4, 2.2),
        onednn=_ONEDNN.get(name),
    )
    for name in _ONNX
] + [
    Benchmark(
        "layer_norm, short",
        partial(_problem, "layer_norm"),
        [(1, 768)],
        float_goals(1, 1),
        quick=False,
        onednn="layer_norm",
    )
]

SWEEPS = [
    Benchmark(name, partial(_problem, name), row_grid(most), swept(dtype), onednn=_ONEDNN.get(name))
    for name, dtype, most in (
        ("layer_norm", "float32", 2**26),
        ("rms_norm", "bfloat16", 2**24),
        ("add_layer_norm", "float16", 2**24),
        ("add_rms_norm", "float32", 2**24),
    )
]
