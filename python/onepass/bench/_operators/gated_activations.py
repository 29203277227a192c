"""bias_gate_gelu, and gated SiLU with `up=`. Shapes are those of the two halves together."""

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

_ONNX_GELU = [
    """biased = Add(x, bias) gate, up = Split<axis=-1, num_outputs=2>(biased)
    active = Gelu<approximate="tanh">(gate) out0 = Mul(active, up)""",
    """gate, up = Split<axis=-1, num_outputs=2>(x)
    gate_bias, up_bias = Split<axis=-1, num_outputs=2>(bias)
    active = com.microsoft.FastGelu(gate, gate_bias)
    biased = Add(up, up_bias) out0 = Mul(active, biased)""",
]
_ONNX_SILU = [
    "active = com.microsoft.QuickGelu<alpha=1.0>(gate) out0 = Mul(active, up)",
    "factor = Sigmoid(gate) active = Mul(gate, factor) out0 = Mul(active, up)",
]


def _numpy_gelu(x: Values, bias: Values) -> Any:
    gate, up = np.split(x + bias, 2, -1)
    return 0.5 * gate * (1 + np.tanh(0.7978845608 * (gate + 0.044715 * gate * gate * gate))) * up


def _torch_gelu(torch: Any) -> list[Function]:
    def builtin(x: Any, bias: Any) -> Any:
        gate, up = (x + bias).chunk(2, -1)
        return torch.nn.functional.gelu(gate, approximate="tanh") * up

    def by_sigmoid(x: Any, bias: Any) -> Any:
        gate, up = (x + bias).chunk(2, -1)
        return gate * torch.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * up

    return [builtin, by_sigmoid]


def _gelu(random: Random, shape: Shape) -> Problem:
    x, bias = random.normal(*shape), random.normal(shape[-1], deviation=0.1)

    def check(y: Values) -> None:
        rows = checked_rows(shape)
        gate, up = np.split(reference.wide(x[rows]) + reference.wide(bias), 2, -1)
        reference.check(y[rows], reference.gated(gate, up, "gelu_tanh"))

    return Problem(
        {"x": x},
        {"bias": bias},
        onepass.bias_gate_gelu,
        check,
        _numpy_gelu,
        _torch_gelu,
        _ONNX_GELU,
    )


def _silu(random: Random, shape: Shape) -> Problem:
    gate, up = (random.normal(*shape[:-1], shape[-1] // 2) for _ in range(2))
    rows = checked_rows(shape)
    return Problem(
        inputs={"gate": gate, "up": up},
        weights={},
        ours=lambda gate, up: onepass.gated_activation(gate, activation="silu", up=up),
        check=lambda y: reference.check(y[rows], reference.gated(gate[rows], up[rows], "silu")),
        numpy=lambda gate, up: gate / (1 + np.exp(-gate)) * up,
        torch=lambda torch: [lambda gate, up: torch.nn.functional.silu(gate) * up],
        onnx=_ONNX_SILU,
    )


_SHAPES = [(1, 22016), (512, 8192), (4096, 2560)]

BENCHMARKS = [
    Benchmark("bias_gate_gelu", _gelu, _SHAPES, float_goals(3, 5)),
    Benchmark("gated silu", _silu, _SHAPES, float_goals(2, 2)),
    Benchmark("bias_gate_gelu, short", _gelu, [(8, 256)], float_goals(3, 3), quick=False),
]

SWEEPS = [
    Benchmark("bias_gate_gelu", _gelu, row_grid(multiple=2), swept("float16")),
    Benchmark("gated silu", _silu, row_grid(multiple=2), swept("float32")),
]
