"""add_rms_norm_dynamic_quant, giving x and the results of one branch or both."""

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

_ONE_BRANCH = (True, False, False, False)
_TWO_BRANCHES = (True, True, False, False)

_ONNX_NORMS = (
    'y, "", "", out0 = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-6>(x1, x2, gamma)',
    "out0 = Add(x1, x2) y = RMSNormalization<epsilon=1e-6>(out0, gamma)",
)
_ONNX_CONSTANTS = "last = Constant<value_ints=[-1]>() limit = Constant<value_float=127.0>()"
# Names that end in # get the branch's number.
_ONNX_ABSMAXES = (
    "size# = Abs(v#) absmax# = ReduceMax<keepdims=0>(size#, last)",
    """high# = ReduceMax<keepdims=0>(v#, last) low# = ReduceMin<keepdims=0>(v#, last)
    size# = Neg(low#) absmax# = Max(high#, size#)""",
)


def _onnx_branch(absmax: str, number: int, *, smooth: bool) -> str:
    quantized, scale = f"out{2 * number - 1}", f"out{2 * number}"
    source = (
        "smoothed# = Mul(y, smooth#) v# = Cast<to=1>(smoothed#)" if smooth else "v# = Cast<to=1>(y)"
    )
    text = f"""{source} {absmax} {scale} = Div(absmax#, limit)
    {quantized} = QuantizeLinear<axis=0, output_dtype=3>(v#, {scale})"""
    return text.replace("#", str(number))


def _ours(x1: Any, x2: Any, gamma: Any, dst_type: str = "int8") -> Any:
    result = onepass.add_rms_norm_dynamic_quant(
        x1, x2, gamma, output_mask=_ONE_BRANCH, dst_type=dst_type
    )
    return result.x, result.y1, result.scale1


def _ours_twice(x1: Any, x2: Any, gamma: Any, first: Any, second: Any) -> Any:
    result = onepass.add_rms_norm_dynamic_quant(
        x1, x2, gamma, smooth_scale1=first, smooth_scale2=second, output_mask=_TWO_BRANCHES
    )
    return result.x, result.y1, result.scale1, result.y2, result.scale2


def _numpy(x1: Values, x2: Values, gamma: Values, *smooth: Values) -> list[Values]:
    x = x1 + x2
    y = x * gamma / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    outputs = [x]
    for v in [y * factor for factor in smooth] or [y]:
        scale = np.abs(v).max(-1) / 127
        outputs += [np.rint(v / scale[:, None]), scale]
    return outputs


def _torch(torch: Any) -> list[Function]:
    def quantize(v: Any) -> Any:
        scale = v.abs().amax(-1) / 127
        return (v * (1 / scale)[:, None]).round().to(torch.int8), scale

    def form(x1: Any, x2: Any, gamma: Any, *smooth: Any) -> Any:
        x = x1 + x2
        y = torch.rms_norm(x, gamma.shape, gamma, 1e-6).float()
        if not smooth:
            return x, *quantize(y)
        return x, *quantize(y * smooth[0]), *quantize(y * smooth[1])

    return [form]


def _problem(
    random: Random, shape: Shape, dst_type: str = "int8", *, both: bool = False
) -> Problem:
    x1, x2, rows = random.normal(*shape), random.normal(*shape), checked_rows(shape)
    names = ["gamma", "smooth1", "smooth2"] if both else ["gamma"]
    weights = {name: random.normal(shape[-1], mean=1, deviation=0.1) for name in names}

    def check(x: Values, *branches: Values) -> None:
        exact = reference.float32_sum(x1[rows], x2[rows])
        reference.check(x[rows], reference.Expected(reference.wide(exact)), "x")
        y = reference.norm(exact, weights["gamma"], centered=False, epsilon=1e-6).value
        for index, (quantized, scale) in enumerate(zip(branches[::2], branches[1::2], strict=True)):
            values = onepass.dequantize(
                quantized[rows], np.ones_like(scale[rows]), src_type=dst_type
            )
            smooth = weights.get(f"smooth{index + 1}")
            reference.check_quantized(values, scale[rows], y, dst_type, smooth=smooth)

    graphs = [
        " ".join(
            [
                norm,
                _ONNX_CONSTANTS,
                *(_onnx_branch(absmax, n, smooth=both) for n in range(1, 2 + both)),
            ]
        )
        for norm in _ONNX_NORMS
        for absmax in _ONNX_ABSMAXES
    ]
    ours: Function = _ours_twice if both else _ours
    # The peers' other quantized formats are slow or missing, so they always produce int8.
    is_int8 = dst_type == "int8"
    return Problem(
        inputs={"x1": x1, "x2": x2},
        weights=weights,
        ours=ours if is_int8 else partial(ours, dst_type=dst_type),
        check=check,
        numpy=_numpy,
        torch=_torch,
        onnx=graphs,
        stand_in=None if is_int8 else _ours,
    )


_NAME = "add_rms_norm_dynamic_quant"

BENCHMARKS = [
    Benchmark(_NAME, _problem, [(32, 4096), (512, 4096), (4096, 4096)], float_goals(2.5, 4)),
    Benchmark(f"{_NAME}, short", _problem, [(1, 4096)], float_goals(3, 3), quick=False),
]

SWEEPS = [
    Benchmark("quant to int8", _problem, row_grid(2**26), swept("float16")),
    Benchmark(
        "quant to int8 twice", partial(_problem, both=True), row_grid(2**23), swept("float32")
    ),
] + [
    Benchmark(
        f"quant to {dst_type}",
        partial(_problem, dst_type=dst_type),
        row_grid(2**22, 2 if dst_type == "int4" else 1),
        swept("bfloat16"),
    )
    for dst_type in ("int4", "float8_e4m3fn", "float8_e5m2", "hifloat8")
]
