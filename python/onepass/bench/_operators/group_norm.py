"""group_norm with 32 groups, in both layouts, with and without SiLU."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import onepass
from onepass import _reference as reference
from onepass._reference import Values
from onepass.bench._case import Benchmark, Function, Problem, Random, Shape, float_goals, swept

_GROUPS = 32

# The standard node, and the form that exporters write. Both take and give [N, C, H, W].
_ONNX_NORMS = (
    f"y = GroupNormalization<num_groups={_GROUPS}, epsilon=1e-5>(planes, gamma, beta)",
    f"""by_group = Constant<value_ints=[0, {_GROUPS}, -1]>() grouped = Reshape(planes, by_group)
    one = Constant<value_floats={[1.0] * _GROUPS}>()
    ones = CastLike(one, gamma) zeros = Sub(ones, ones)
    unit = InstanceNormalization<epsilon=1e-5>(grouped, ones, zeros)
    sizes = Shape(planes) restored = Reshape(unit, sizes) axes = Constant<value_ints=[1, 2]>()
    weight = Unsqueeze(gamma, axes) offset = Unsqueeze(beta, axes)
    scaled = Mul(restored, weight) y = Add(scaled, offset)""",
)


def _onnx(norm: str, *, last: bool, silu: bool) -> str:
    """ONNX has no strides: a channels-last tensor is one of shape [N, H, W, C]."""
    first = "planes = Transpose<perm=[0, 3, 1, 2]>(x)" if last else "planes = Identity(x)"
    active = "z = com.microsoft.QuickGelu<alpha=1.0>(y)" if silu else "z = Identity(y)"
    final = "out0 = Transpose<perm=[0, 2, 3, 1]>(z)" if last else "out0 = Identity(z)"
    return f"{first} {norm} {active} {final}"


def _problem(random: Random, shape: Shape, *, last: bool, silu: bool) -> Problem:
    samples, channels, *pixels = shape
    x = (
        np.moveaxis(random.normal(samples, *pixels, channels), -1, 1)
        if last
        else random.normal(*shape)
    )
    gamma, beta = (
        random.normal(channels, mean=1, deviation=0.1),
        random.normal(channels, deviation=0.1),
    )
    activation = "silu" if silu else None

    def numpy(x: Values, gamma: Values, beta: Values) -> Any:
        grouped = x.reshape(samples, _GROUPS, -1)
        grouped = grouped - grouped.mean(-1, keepdims=True)
        grouped /= np.sqrt((grouped * grouped).mean(-1, keepdims=True) + 1e-5)
        y = grouped.reshape(shape) * gamma[:, None, None] + beta[:, None, None]
        return y / (1 + np.exp(-y)) if silu else y

    def torch_forms(torch: Any) -> list[Function]:
        def form(x: Any, gamma: Any, beta: Any) -> Any:
            y = torch.group_norm(x, _GROUPS, gamma, beta, 1e-5)
            return torch.nn.functional.silu(y, inplace=True) if silu else y

        return [form]

    return Problem(
        inputs={"x": x},
        weights={"gamma": gamma, "beta": beta},
        ours=lambda x, gamma, beta: onepass.group_norm(
            x, _GROUPS, gamma, beta, activation=activation
        ),
        check=lambda y: reference.check(
            y, reference.group_norm(x, _GROUPS, gamma, beta, activation=activation)
        ),
        numpy=numpy,
        torch=torch_forms,
        onnx=[_onnx(norm, last=last, silu=silu) for norm in _ONNX_NORMS],
    )


def _benchmark(*, last: bool, silu: bool) -> Benchmark:
    return Benchmark(
        f"group_norm{' + silu' * silu}, channels-{'last' if last else 'first'}",
        partial(_problem, last=last, silu=silu),
        [(8, 256, 14, 14), (2, 320, 64, 64), (1, 128, 256, 256)],
        float_goals(2.5, 2.5) if silu else float_goals(1.4, 2.2),
        quick=silu,
        onednn=f"group_norm{'_silu' * silu}{'_last' * last}",
        axes={"channels": 1, "side": 2},
    )


BENCHMARKS = [_benchmark(last=last, silu=silu) for silu in (False, True) for last in (False, True)]

_GRID = [
    (2, channels, side, side)
    for channels in (32, 96, 512, 1920)
    for side in (2, 7, 24, 81)
    if channels * side * side < 2**22
]

SWEEPS = [
    replace(_benchmark(last=last, silu=False), shapes=_GRID, goals=swept("float32"))
    for last in (False, True)
]
