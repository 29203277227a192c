"""QuantizedLinear on rows that are already quantized. A shape is rows x N x K."""

import warnings
from typing import Any

import numpy as np

import onepass
from onepass import _reference as reference
from onepass._reference import Values
from onepass.bench._case import (
    Benchmark,
    Function,
    Problem,
    Products,
    Random,
    Shape,
    per_channel_int8,
    swept,
)

# ONNX Runtime's fastest kernels want unsigned quantized values. The second graph gives it those.
_SCALE = """last = Constant<value_ints=[1]>() column = Unsqueeze(scale, last)
    out0 = Mul(product, column)"""
_ONE = "one = Constant<value_float=1.0>()"
_ONNX = [
    f"{_ONE} product = com.microsoft.MatMulIntegerToFloat(y, W, one, W_scale) {_SCALE}",
    f"""{_ONE} high = Constant<value=int8 {{-128}}>() flipped = BitwiseXor(y, high)
    quantized = Cast<to=2>(flipped) zero = Constant<value=uint8 {{128}}>()
    product = com.microsoft.MatMulIntegerToFloat(quantized, W, one, W_scale, zero) {_SCALE}""",
]


def _problem(random: Random, shape: Shape) -> Problem:
    rows, columns, depth = shape
    y, scale = onepass.dynamic_quant(random.normal(rows, depth))
    weight = random.normal(columns, depth, deviation=depth**-0.5)
    quantized, weight_scale = onepass.dynamic_quant(weight)
    restored = (quantized * weight_scale[:, None]).T
    onnx_quantized, onnx_scale = per_channel_int8(weight.T, 0)

    def check(result: Values) -> None:
        exact = reference.wide(y) @ reference.wide(quantized).T * weight_scale * scale[:, None]
        reference.check(result, reference.Expected(exact, 2e-7 * np.abs(exact)))

    def integer_form(torch: Any) -> list[Function]:
        matrix, factors = torch.from_numpy(quantized).t(), torch.from_numpy(weight_scale)
        return [lambda y, scale: torch._int_mm(y, matrix) * factors * scale[:, None]]

    def torch_forms(torch: Any) -> list[Function]:
        factors, zeros = torch.from_numpy(weight_scale), torch.zeros(columns, dtype=torch.int64)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Quantized tensors are deprecated.
            stored = torch._make_per_channel_quantized_tensor(
                torch.from_numpy(quantized), factors.double(), zeros, 0
            )
        packed = torch.ops.quantized.linear_prepack(stored, None)
        # FBGEMM's fast kernel takes floats, and rounds them to 7 bits so that nothing saturates.
        floats = torch.from_numpy(y * scale[:, None])
        fbgemm = torch.ops.quantized.linear_dynamic
        return [*integer_form(torch), lambda _y, _scale: fbgemm(floats, packed, True)]

    return Problem(
        inputs={"y": y, "scale": scale},
        weights={},
        ours=onepass.QuantizedLinear(weight),
        check=check,
        numpy=lambda y, scale: (y * scale[:, None]) @ restored,
        torch=torch_forms,
        onnx=_ONNX,
        onnx_weights={"W": onnx_quantized, "W_scale": onnx_scale},
        compiled=integer_form,
        products=Products(rows * columns * depth, True, columns * depth, 1),
    )


BENCHMARKS = [
    Benchmark(
        "QuantizedLinear",
        _problem,
        [(rows, *weight) for weight in ((1536, 576), (4096, 4096)) for rows in (32, 1, 512)],
        {"int8": 1.4},
    )
]

SWEEPS = [
    Benchmark(
        "QuantizedLinear",
        _problem,
        [(rows, side, side) for rows in (1, 3, 16, 128) for side in (32, 100, 512, 2048)],
        swept("int8"),
    )
]
