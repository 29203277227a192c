"""add_rms_norm_dynamic_quant, giving y1, x and scale1."""

from typing import Any

import numpy as np

import onepass
from onepass import _reference as reference
from onepass._reference import Values
from onepass.bench._case import Benchmark, Function, Problem, Random, Shape, float_targets

_MASK = (True, False, False, False)

_ONNX_NORMS = (
    'y, "", "", out1 = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-6>(x1, x2, gamma)',
    "out1 = Add(x1, x2) y = RMSNormalization<epsilon=1e-6>(out1, gamma)",
)
_ONNX_PEAKS = (
    "size = Abs(v) peak = ReduceMax<keepdims=0>(size, last)",
    """high = ReduceMax<keepdims=0>(v, last) low = ReduceMin<keepdims=0>(v, last)
    size = Neg(low) peak = Max(high, size)""",
)
_ONNX = """{norm}
    v = Cast<to=1>(y) last = Constant<value_ints=[-1]>() {peak}
    limit = Constant<value_float=127.0>() out2 = Div(peak, limit)
    out0 = QuantizeLinear<axis=0, output_dtype=3>(v, out2)"""


def _ours(x1: Any, x2: Any, gamma: Any) -> Any:
    result = onepass.add_rms_norm_dynamic_quant(x1, x2, gamma, output_mask=_MASK)
    return result.y1, result.x, result.scale1


def _numpy(x1: Values, x2: Values, gamma: Values) -> tuple[Values, ...]:
    x = x1 + x2
    y = x * gamma / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    scale = np.abs(y).max(-1) / 127
    return np.rint(y / scale[:, None]), x, scale


def _torch(torch: Any) -> list[Function]:
    def quantize(x1: Any, x2: Any, gamma: Any) -> Any:
        x = x1 + x2
        y = torch.rms_norm(x, gamma.shape, gamma, 1e-6).float()
        scale = y.abs().amax(-1) / 127
        return (y * (1 / scale)[:, None]).round().to(torch.int8), x, scale

    return [quantize]


def _problem(random: Random, shape: Shape) -> Problem:
    x1, x2 = random.normal(*shape), random.normal(*shape)
    gamma = random.normal(shape[-1], mean=1, deviation=0.1)

    def check(codes: Values, x: Values, scale: Values) -> None:
        exact = reference.float32_sum(x1, x2)
        reference.check(x, reference.Expected(reference.wide(exact)), "x")
        y = reference.norm(exact, gamma, centered=False, epsilon=1e-6).value
        reference.check_codes(codes, scale, y, "int8")

    graphs = [_ONNX.format(norm=norm, peak=peak) for norm in _ONNX_NORMS for peak in _ONNX_PEAKS]
    return Problem({"x1": x1, "x2": x2}, {"gamma": gamma}, _ours, check, _numpy, _torch, graphs)


BENCHMARKS = [
    Benchmark(
        "add_rms_norm_dynamic_quant",
        _problem,
        [(32, 4096), (512, 4096), (4096, 4096)],
        float_targets(2.5, 4),
    ),
    Benchmark(
        "add_rms_norm_dynamic_quant, short", _problem, [(1, 4096)], float_targets(3, 3), quick=False
    ),
]
