"""Quantization with one scale for each row."""

from collections.abc import Sequence
from typing import NamedTuple

from onepass import _core
from onepass._typing import Array, Out


class AddRmsNormDynamicQuantResult(NamedTuple):
    """The outputs of `add_rms_norm_dynamic_quant`. Those that are off are None."""

    y1: Array
    y2: Array
    y3: Array
    y4: Array
    x: Array
    scale1: Array
    scale2: Array


def add_rms_norm_dynamic_quant(
    x1: Array,
    x2: Array | None,
    gamma: Array,
    *,
    smooth_scale1: Array | None = None,
    smooth_scale2: Array | None = None,
    beta: Array | None = None,
    epsilon: float = 1e-6,
    gamma_offset: float = 0.0,
    output_mask: Sequence[bool] | None = None,
    dst_type: str | int = "int8",
    min_scale: float = 0.0,
    out: Out | None = None,
) -> AddRmsNormDynamicQuantResult:
    """Adds, normalizes and quantizes each row, once or twice.

    With `x = x1 + x2` and `y = rms_norm(x, gamma)`, y1 and y2 are the codes of
    `(y + beta) * smooth_scale`, y3 is y as float32 and y4 is y in x1's type. `output_mask` turns
    y1, y2, y3 and y4 on or off; without it y2 is on only when both smoothing vectors are given.
    `dst_type` is as in `dynamic_quant`. No scale is below `min_scale`.
    """
    results = _core.add_rms_norm_dynamic_quant(
        x1,
        x2,
        gamma,
        smooth_scale1,
        smooth_scale2,
        beta,
        epsilon,
        gamma_offset,
        output_mask,
        dst_type,
        min_scale,
        out,
    )
    # A third of the cost of the class's own constructor.
    return tuple.__new__(AddRmsNormDynamicQuantResult, results)


def dynamic_quant(
    x: Array,
    *,
    smooth_scale: Array | None = None,
    dst_type: str | int = "int8",
    out: Out | None = None,
) -> tuple[Array, Array]:
    """Quantizes each row of `x * smooth_scale` by its largest magnitude. Returns `(y, scale)`.

    `dst_type` is "int8", "int4", "float8_e4m3fn", "float8_e5m2", "hifloat8", or its CANN code.
    """
    return _core.dynamic_quant(x, smooth_scale, dst_type, out)


def dequantize(y: Array, scale: Array, *, src_type: str | int | None = None) -> Array:
    """Returns the codes y times their row's scale, as float32.

    A uint8 y needs `src_type`: "int4" or "hifloat8".
    """
    return _core.dequantize(y, scale, src_type)
